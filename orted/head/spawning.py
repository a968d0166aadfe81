"""Jobs that ranks start (MPI_Comm_spawn, `me.spawn`). Each joins its parent's submission."""

import os

from pyrun.mappers.mapping import simple_placement
from pyrun.orted.head.head import Head, Observer
from pyrun.orted.head.job import Job
from pyrun.orted.head.machine import State
from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol.errors import DisconnectedError, UsageError
from pyrun.protocol.job import STDIN_NONE, App, JobSpec
from pyrun.protocol.placement import Placement
from pyrun.protocol.services import Spawn, Spawned


class Spawning(Observer):
    def __init__(self, head: Head) -> None:
        self._head = head

    def spawn(self, request: Spawn, call: Incoming) -> None:
        head = self._head
        parent = head.jobs.get(call.job or 0)
        if not parent or parent.run.machine.state is not State.RUNNING:
            raise DisconnectedError("A job that is ending cannot spawn another.")
        spec = _child_spec(parent.spec, request)
        job = head.new_job(spec, parent.run, parent.id)
        job.preput, job.spawn_call = request.preput, call
        try:
            assert parent.map
            here = parent.map.host_of(call.rank or 0)
            job_map = head.queue.place_now(job.id, head.nodes.renamed(spec.placement, here))
        except BaseException:
            job.spawn_call = None
            head.retire(job)
            raise
        parent.run.launch(job, job_map)

    def job_changed(self, job: Job) -> None:
        if job.spawn_call and job.state not in ("queued", "starting"):
            call, job.spawn_call = job.spawn_call, None
            if job.state == "running" and job.map:
                call.reply(Spawned(job.id, job.name, job.map))
            else:
                call.refuse(DisconnectedError("The job ended before its child had started."))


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


def install(head: Head) -> None:
    spawning = Spawning(head)
    head.observers.append(spawning)
    head.exchange.handle(Spawn, spawning.spawn)
