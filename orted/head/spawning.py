"""Jobs that ranks start (MPI_Comm_spawn, `me.spawn`). Each lives and ends with its parent."""

import os
import time
from collections.abc import Mapping

from pyrun.mappers.mapping import simple_placement
from pyrun.orted.head.driver import JobDriver, Spawning
from pyrun.orted.head.events import EventStream, JobInfo
from pyrun.orted.head.node_names import NodeNames
from pyrun.orted.head.queue import Queue
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol.errors import DisconnectedError, PyrunError, UsageError
from pyrun.protocol.job import STDIN_NONE, App, JobSpec
from pyrun.protocol.placement import Placement
from pyrun.protocol.services import Spawn, Spawned


def install(
    exchange: Exchange,
    events: EventStream,
    queue: Queue,
    names: NodeNames,
    drivers: Mapping[int, JobDriver],
) -> None:
    def spawn(request: Spawn, call: Incoming) -> None:
        def answer(child: JobInfo | PyrunError) -> None:
            if isinstance(child, PyrunError):
                call.refuse(child)
            elif child.map:
                call.reply(Spawned(child.id, child.name, child.map))

        parent = events.jobs.get(call.job or 0)
        if not (parent and parent.map and drivers[parent.root].running):
            raise DisconnectedError("A job that is ending cannot spawn another.")
        spec, here = _child_spec(parent.spec, request), parent.map.host_of(call.rank or 0)
        child = JobInfo(next(events.job_numbers), parent.root, parent.id, spec, time.time())
        job_map = queue.place_now(child.id, names.renamed(spec.placement, here))
        drivers[parent.root].spawn(child, job_map, Spawning(request.preput, answer))

    exchange.handle(Spawn, spawn)


def _child_spec(parent: JobSpec, request: Spawn) -> JobSpec:
    apps, counts = request.apps, request.counts
    hosts = request.hosts or [[] for _ in apps]
    if not (apps and all(app.argv for app in apps) and len(apps) == len(counts) == len(hosts)):
        raise UsageError("Each program to spawn needs a command and a count.")
    if min(counts) < 1:
        raise UsageError(f"Cannot spawn {min(counts)} ranks.", "Ask for at least 1.")
    each = [simple_placement([n], names or None) for n, names in zip(counts, hosts, strict=True)]
    placement: Placement = each[0].replace(apps=[one.apps[0] for one in each])
    return parent.replace(
        apps=[_inherit(app, parent.apps[0]) for app in apps],
        placement=placement,
        stdin=STDIN_NONE,
        master_addr=None,
        master_port=None,
        preload=[],
        want_returned=False,
        name="",
    )


def _inherit(app: App, parents: App) -> App:
    directory = os.path.join(parents.cwd, app.cwd) if app.cwd else parents.cwd
    return app.replace(cwd=directory, env=parents.env | app.env, inherit=parents.inherit)
