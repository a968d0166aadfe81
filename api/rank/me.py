"""A rank's handle on its job: written once as coroutines, and made blocking at the end."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from pyrun.client.arguments import integer, text
from pyrun.protocol import rank as requests
from pyrun.protocol import values as codec
from pyrun.protocol.errors import LimitError, PyrunError, UsageError, WaitTimeoutError
from pyrun.protocol.local import RANK_SOCKET_VARIABLE
from pyrun.protocol.record import Record
from pyrun.rank.link import Blocking, BlockingRpc, Pending, Rpc, blocking, seconds, value_of
from pyrun.rank.names import AsyncNames

if TYPE_CHECKING:
    from pyrun.protocol.jobmap import JobMap
    from pyrun.protocol.topology import Topology
    from pyrun.rank.registry import AsyncRegistry, Registry


class Peer(Record):
    rank: int
    node: str
    app: int
    cpus: tuple[int, ...] | None  # OS indexes; None if it is not bound.
    gpus: tuple[int, ...]


class Message(Record):
    source: int
    tag: int
    value: Any


class Child(Record):
    """A job that a rank has spawned."""

    job: int
    size: int
    job_segment: str


class Identity:
    """Who a rank is, by the variables that it was started with."""

    def _identify(self, environ: Mapping[str, str]) -> None:
        self.job = int(environ["PYRUN_JOB"])
        self.rank = int(environ["PYRUN_RANK"])
        self.size = int(environ["PYRUN_SIZE"])
        self.local_rank = int(environ["PYRUN_LOCAL_RANK"])
        self.local_size = int(environ["PYRUN_LOCAL_SIZE"])
        self.app = int(environ["PYRUN_APPNUM"])
        self.node = environ["PYRUN_NODE"]

    @property
    def job_segment(self) -> str:
        """The name of the registry's segment that lasts as long as this job."""
        return _segment_of(self.job)

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size} in job {self.job}, on {self.node}>"


class AsyncRank(Identity, AsyncNames):
    """What `await pyrun.aio.init()` returns. docs/rank-api.md has the rules."""

    def __init__(self, rpc: Rpc, environ: Mapping[str, str]) -> None:
        super().__init__(rpc)
        self._identify(environ)
        self._launched = RANK_SOCKET_VARIABLE in environ
        self._attributes: requests.Attributes | None = None
        self._topology: Topology | None = None
        self._meeting: tuple[str, Pending] | None = None  # One that has not returned yet.
        self._in_meeting = False

    @cached_property
    def registry(self) -> "AsyncRegistry":
        from pyrun.rank.registry import AsyncRegistry

        return AsyncRegistry(self._rpc)

    async def peer(self, rank: int) -> Peer:
        """Where a rank of this job runs."""
        rank, job_map = self._peer(rank), await self._map()
        seat = job_map.seat(rank)
        return Peer(rank, job_map.host_of(rank), seat.app, seat.cpus, seat.gpus)

    async def local_peers(self) -> list[int]:
        """The ranks on this node, this one among them, in the order of their local ranks."""
        return (await self._map()).ranks_on(self.node)

    async def parent(self) -> int | None:
        """The job that spawned this one, if any."""
        return (await self._fetch_attributes()).parent

    async def topology(self) -> "Topology":
        """This node's hardware."""
        if self._topology is None:
            self._topology = await self._rpc.ask(requests.GetTopology())
        return self._topology

    async def locality(self, rank: int) -> str:
        """The smallest thing that holds both us and a peer: a level of the topology, such as
        "core" or "package"; "node" if only that does, or either is unbound; else "remote".
        """
        ours, theirs = await self.peer(self.rank), await self.peer(rank)
        if ours.node != theirs.node:
            return "remote"
        if ours.cpus is None or theirs.cpus is None:
            return "node"
        return (await self.topology()).common_level(ours.cpus, theirs.cpus) or "node"

    async def put(self, key: str, value: Any) -> None:
        """Offers a value to the other ranks, who are sure to see it after the next fence."""
        await self._rpc.ask(requests.Put(text("key", key), _packed(value)))

    async def get(self, rank: int, key: str, *, timeout: float | None = 0) -> Any:
        """What a rank has put. Waits up to `timeout` for it to do so."""
        request = requests.Get(self._peer(rank), text("key", key), seconds(timeout))
        return codec.unpack((await self._rpc.ask(request)).data)

    async def fence(self, *, collect: bool = True, timeout: float | None = None) -> None:
        """A barrier for what was put. Without `collect`, values travel only when asked for."""
        await self._meet(requests.Meet("fence", bool(collect), b""), timeout)

    async def barrier(self, *, timeout: float | None = None) -> None:
        """Returns when every rank of the job has called it."""
        await self._meet(requests.Meet("barrier", False, b""), timeout)

    async def allgather(self, value: Any, *, timeout: float | None = None) -> list[Any]:
        """Every rank's value, in rank order."""
        gathered = await self._meet(requests.Meet("allgather", False, _packed(value)), timeout)
        return list(map(codec.unpack, codec.unpack(gathered.data)))

    async def send(self, rank: int, value: Any, *, tag: int = 0) -> None:
        """Returns once the message waits on the receiver's node."""
        await self._rpc.ask(requests.Send(self._peer(rank), integer("tag", tag), _packed(value)))

    async def recv(
        self, source: int | None = None, *, tag: int | None = None, timeout: float | None = None
    ) -> Message:
        """The oldest message from `source` with `tag`, where None stands for any."""
        request = requests.Receive(
            None if source is None else self._peer(source),
            None if tag is None else integer("tag", tag),
            seconds(timeout),
        )
        pending = await self._rpc.start(request)
        try:
            letter: requests.Letter = value_of(await self._rpc.reply(pending, None))
            self._rpc.tell(requests.Taken(letter.serial))
        finally:
            self._rpc.cancel(pending)
        return Message(letter.source, letter.tag, codec.unpack(letter.data))

    async def spawn(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        np: int = 1,
        hosts: str | Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> Child:
        """Starts a job in this universe, and returns when its ranks have started."""
        from pyrun.rank.spawn import spawn_request

        spawned = await self._rpc.ask(spawn_request(argv, np, hosts, env or {}, cwd))
        return Child(spawned.job, spawned.map.size, _segment_of(spawned.job))

    async def abort(self, status: int = 1, message: str = "") -> NoReturn:
        """Ends the whole job with this status. The report shows the message."""
        request = requests.Abort(integer("status", status, 0, 255), str(message))
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except (AttributeError, OSError, ValueError):  # It is missing, broken or closed.
                pass
        try:
            if not (self._launched and await self._tell_of_abort(request)) and message:
                print(message, file=sys.stderr, flush=True)  # There is no report to show it.
        finally:
            os._exit(request.status)

    async def _tell_of_abort(self, request: requests.Abort) -> bool:
        try:
            await self._rpc.ask(request)
        except PyrunError:
            return False
        return True

    def _peer(self, rank: int) -> int:
        return integer("rank", rank, 0, self.size - 1)

    async def _map(self) -> "JobMap":
        return (await self._fetch_attributes()).map  # type: ignore[return-value]

    async def _fetch_attributes(self) -> requests.Attributes:
        if self._attributes is None:
            self._attributes = await self._rpc.ask(requests.GetAttributes())
        return self._attributes

    async def _meet(self, request: requests.Meet, timeout: float | None) -> Any:
        """A rank cannot leave a meeting: if it stops waiting, its next call waits for the same."""
        timeout, operation = seconds(timeout), request.operation
        if self._in_meeting or (self._meeting and self._meeting[0] != operation):
            raise UsageError(
                f"This rank cannot call {operation}() before its last collective call is over.",
                "Make such calls one at a time, and repeat one that has timed out.",
            )
        self._in_meeting = True
        try:
            if self._meeting is None:
                self._meeting = operation, await self._rpc.start(request)
            reply = await self._rpc.reply(self._meeting[1], timeout)
        finally:
            self._in_meeting = False
        if reply is None:
            raise WaitTimeoutError(
                f"Not all ranks reached the {operation} within {timeout:g} s.",
                f"Call {operation}() again to go on waiting.",
            )
        self._meeting = None
        return value_of(reply)


class Rank(Identity, Blocking[AsyncRank]):
    """What `pyrun.init()` returns. docs/rank-api.md has the rules."""

    def __init__(self, rpc: BlockingRpc, environ: Mapping[str, str]) -> None:
        super().__init__(AsyncRank(rpc, environ))
        self._identify(environ)
        self._rpc = rpc

    @cached_property
    def registry(self) -> "Registry":
        from pyrun.rank.registry import Registry

        return Registry(self._rpc)

    peer = blocking(AsyncRank.peer)
    local_peers = blocking(AsyncRank.local_peers)
    parent = blocking(AsyncRank.parent)
    topology = blocking(AsyncRank.topology)
    locality = blocking(AsyncRank.locality)
    put = blocking(AsyncRank.put)
    get = blocking(AsyncRank.get)
    fence = blocking(AsyncRank.fence)
    barrier = blocking(AsyncRank.barrier)
    allgather = blocking(AsyncRank.allgather)
    send = blocking(AsyncRank.send)
    recv = blocking(AsyncRank.recv)
    publish = blocking(AsyncRank.publish)
    lookup = blocking(AsyncRank.lookup)
    unpublish = blocking(AsyncRank.unpublish)
    names = blocking(AsyncRank.names)
    spawn = blocking(AsyncRank.spawn)
    abort = blocking(AsyncRank.abort)


def _packed(value: Any) -> bytes:
    data = codec.pack(value)
    if len(data) > requests.MAX_VALUE_SIZE:
        raise LimitError(
            f"The value has {len(data):,} bytes, and the limit is {requests.MAX_VALUE_SIZE:,}.",
            "This channel is for coordination: move bulk data by MPI, sockets or files.",
        )
    return data


def _segment_of(job: int) -> str:
    from pyrun.protocol.registry import job_segment

    return job_segment(job)
