"""Jobs that ranks start (MPI_Comm_spawn, `me.spawn`). Each lives and ends with its parent."""

import asyncio
import time
from collections.abc import Mapping

from pyrun.mappers.hosts import brief
from pyrun.mappers.mapping import simple_placement, universe_hosts
from pyrun.orted.head.events import Event, EventStream, ForOwner, JobChanged, JobInfo, JobRemoved
from pyrun.orted.head.job.driver import JobDriver, Spawning
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.head.queue import Queue
from pyrun.orted.tree.exchange import Incoming
from pyrun.orted.wireup.fabric import job_key
from pyrun.protocol.errors import DisconnectedError, MappingError, PyrunError, UsageError
from pyrun.protocol.job import STDIN_NONE, App, JobSpec
from pyrun.protocol.notices import Notice
from pyrun.protocol.placement import AppPlacement, Host, HostList, Placement
from pyrun.protocol.services import Spawn, Spawned


class Spawner:
    def __init__(
        self,
        events: EventStream,
        queue: Queue,
        nodes: Nodes,
        drivers: Mapping[int, JobDriver],
        resident: bool,
    ) -> None:
        self._events, self._queue, self._nodes, self._drivers = events, queue, nodes, drivers
        self._resident = resident
        self._told: dict[int, set[str]] = {}  # By submitted job: ignored keys that were named.
        events.subscribe(self._note)

    async def spawn(self, request: Spawn, call: Incoming) -> Spawned:
        _check(request)
        parent, here = self._caller(call)
        if any(request.keys):
            placement = await self._place_by_keys(request, parent, here)
            self._caller(call)  # It may have begun to end meanwhile.
        else:
            placement = self._nodes.names.renamed(_plain_placement(request), here)
        spec = _child_spec(parent, request.apps, placement)
        child = JobInfo(next(self._events.job_numbers), parent.root, parent.id, spec, time.time())
        started: asyncio.Future[JobInfo | PyrunError] = asyncio.get_running_loop().create_future()
        job_map = self._queue.place_now(child.id, placement)
        spawning = Spawning(request.preput, started.set_result)
        self._drivers[parent.root].spawn(child, job_map, spawning)
        if isinstance(outcome := await asyncio.shield(started), PyrunError):
            raise outcome
        return Spawned(outcome.id, outcome.name, job_map)

    def _caller(self, call: Incoming) -> tuple[JobInfo, str]:
        """Its job and its host."""
        parent = self._events.jobs.get(call.job or 0)
        if not (parent and parent.map and self._drivers[parent.root].running):
            raise DisconnectedError("A job that is ending cannot spawn another.")
        return parent, parent.map.host_of(call.rank or 0)

    async def _place_by_keys(self, request: Spawn, parent: JobInfo, here: str) -> Placement:
        from pyrun.orted.head.spawn_keys import IGNORED, read_keys

        told, nodes = self._told.setdefault(parent.root, set()), self._nodes
        for key in sorted(IGNORED.keys() & set().union(*request.keys) - told):
            told.add(key)
            text = f"The info key {key} of MPI_Comm_spawn has no effect. {IGNORED[key]}"
            self._events.emit(ForOwner(parent.root, Notice(text)))
        placement, added = await read_keys(request, parent.spec.apps[0].cwd)
        caller = parent.spec.replace(host=here)
        if request.as_hydra and not self._resident:
            added += universe_hosts(placement)
        if added:
            await self._add(added, caller)
        placement = await nodes.names.looked_up(caller.replace(placement=placement))
        await nodes.until_mappable(placement)
        offered = self._queue.ledger.nodes
        missing = [host.name for host in universe_hosts(placement) if host.name not in offered]
        if missing and not self._resident:
            raise MappingError(
                f"It names {brief(missing)}, but the job has only {brief(offered)}.",
                "Name new hosts with the info key add-host or add-hostfile.",
            )
        return placement

    async def _add(self, hosts: list[Host], caller: JobSpec) -> None:
        once = list({host.name: host for host in hosts}.values())
        listing = Placement([AppPlacement(hosts=HostList.of(once))])
        hosts = universe_hosts(await self._nodes.names.looked_up(caller.replace(placement=listing)))
        if not self._resident:
            await self._nodes.grow(hosts)
        elif new := [host.name for host in hosts if host.name not in self._nodes.up]:
            raise MappingError(
                f"A job cannot add {brief(new)} to a resident universe, which other jobs share.",
                "Run `pyorted serve --join CONTACT` there, or run this job without --universe.",
            )

    def _note(self, event: Event) -> None:
        if isinstance(event, JobRemoved):
            self._told.pop(event.job.id, None)
        elif isinstance(event, JobChanged) and event.job.state == "queued" and not event.job.parent:
            self._nodes.set_grown_aside()  # A job restarts on the hosts that it began with.


def _check(request: Spawn) -> None:
    apps, counts = request.apps, request.counts
    lengths = {len(counts), *(len(each) for each in (request.hosts, request.keys) if each)}
    if not (apps and all(app.argv for app in apps) and lengths == {len(apps)}):
        raise UsageError("Each program to spawn needs a command and a count.")
    if min(counts) < 1:
        raise UsageError(f"Cannot spawn {min(counts)} ranks.", "Ask for at least 1.")


def _plain_placement(request: Spawn) -> Placement:
    counts, hosts = request.counts, request.hosts or [[] for _ in request.apps]
    each = [simple_placement([n], names or None) for n, names in zip(counts, hosts, strict=True)]
    return each[0].replace(apps=[one.apps[0] for one in each])


def _child_spec(parent: JobInfo, apps: list[App], placement: Placement) -> JobSpec:
    spec, first = parent.spec, parent.spec.apps[0]
    if "pmix" not in spec.no_env:  # Or the two could not connect.
        first = first.replace(env=job_key(parent.name, spec.env) | first.env)
    return spec.replace(
        apps=[app.spawned_by(first) for app in apps],
        placement=placement,
        stdin=STDIN_NONE,
        master_addr=None,
        master_port=None,
        preload=[],
        want_returned=False,
        name="",
    )
