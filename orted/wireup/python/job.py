"""One job's use of the rank API on one node.

A request about a rank on another node is relayed there as it is, and served by the same method.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from pyrun.orted.tree.exchange import Incoming
from pyrun.orted.wireup.python.mailbox import Mailbox
from pyrun.orted.wireup.python.meetings import Meetings
from pyrun.orted.wireup.python.relay import relay
from pyrun.orted.wireup.python.store import ValueStore
from pyrun.protocol import rank as requests
from pyrun.protocol.calls import Reply
from pyrun.protocol.errors import DisconnectedError, UsageError

if TYPE_CHECKING:
    from pyrun.orted.wireup.python.interfaces import ServedJob


class JobCalls:
    def __init__(self, local_job: "ServedJob") -> None:
        self._local_job = local_job
        self._map = local_job.launch.map
        self._exchange = local_job.daemon.exchange
        self._stores = {rank: ValueStore(rank) for rank in local_job.ranks}
        self._mailboxes = {rank: Mailbox(rank) for rank in local_job.ranks}
        self._meetings = Meetings(local_job.collectives, self._map.size, len(local_job.ranks))
        self._exited = {rank for rank, local in local_job.ranks.items() if local.exit}
        self._exit_calls: dict[int, list[Incoming]] = {}  # From other daemons, by our rank.
        self._watches: dict[int, Callable[[], None]] = {}  # Ours to them, by their rank.
        self._living = 0  # Every rank below this one is known to have exited.

    def caller(self, call: Incoming) -> int:
        return self._here(call.rank)

    def attributes(self, request: requests.GetAttributes, call: Incoming) -> None:
        call.reply(requests.Attributes(self._map, self._local_job.launch.parent))

    def put(self, request: requests.Put, call: Incoming) -> None:
        self._stores[self.caller(call)].put(request.key, request.data)
        call.reply()

    def get(self, request: requests.Get, call: Incoming) -> None:
        source = request.source
        if source in self._stores:
            self._stores[source].get(request, call, source in self._exited)
        elif request.key in (collected := self._meetings.collected.get(source, {})):
            call.reply(requests.Value(collected[request.key]))
        else:
            relay(self._exchange, self._node_of(source), request, call)

    def meet(self, request: requests.Meet, call: Incoming) -> None:
        rank = self.caller(call)
        self._meetings.enter(rank, self._stores[rank], request, call)

    def send(self, request: requests.Send, call: Incoming) -> None:
        target = request.target
        if target not in self._mailboxes:
            relay(self._exchange, self._node_of(target), request, call)
        elif target in self._exited:
            raise DisconnectedError(f"Rank {target} has exited, and gets no more messages.")
        else:
            self._mailboxes[target].deliver(call.rank or 0, request.tag, request.data)
            call.reply()

    def receive(self, request: requests.Receive, call: Incoming) -> None:
        rank = self.caller(call)
        if request.source is not None:
            self._node_of(request.source)
        if self._mailboxes[rank].receive(request, call):
            self._review(rank, [request.source])

    def taken(self, request: requests.Taken, call: Incoming) -> None:
        self._mailboxes[self.caller(call)].taken(request.serial)

    def abort(self, request: requests.Abort, call: Incoming) -> None:
        self._local_job.abort(self.caller(call), request.status, request.message)
        call.reply()

    def await_exit(self, rank: int, call: Incoming) -> None:
        if self._here(rank) in self._exited:
            call.reply()
        else:
            self._exit_calls.setdefault(rank, []).append(call)

    def rank_ended(self, rank: int) -> None:
        for call in self._exit_calls.pop(rank, ()):
            call.reply()
        self._stores[rank].rank_ended()
        self._learn_of_exit(rank)

    def close(self) -> None:
        for cancel in self._watches.values():
            cancel()
        for calls in self._exit_calls.values():
            for call in calls:
                call.reply()

    def _learn_of_exit(self, rank: int) -> None:
        self._exited.add(rank)
        for receiver, mailbox in self._mailboxes.items():
            if mailbox.is_awaited:
                self._review(receiver, mailbox.sources_awaited())

    def _review(self, receiver: int, sources: Iterable[int | None]) -> None:
        """Fails a rank's waits for senders that have exited, and watches the other senders."""
        mailbox = self._mailboxes[receiver]
        for source in sources:
            sender = self._some_other(receiver) if source is None else source
            if sender is None or sender in self._exited:
                mailbox.give_up_on(source)
            elif sender not in self._mailboxes and sender not in self._watches:
                request = requests.AwaitExit(self._local_job.job, sender)
                on_exit = partial(self._hear_of_exit, sender)
                self._watches[sender] = self._exchange.start(
                    self._node_of(sender), request, on_exit
                )

    def _hear_of_exit(self, rank: int, reply: Reply) -> None:
        del self._watches[rank]  # A refusal says as much: its node or its job is gone.
        self._learn_of_exit(rank)

    def _some_other(self, receiver: int) -> int | None:
        """A rank that may still send: while one lives, a wait for any source has hope."""
        if self._map.size == 1:
            return receiver  # It can only mean another of its own threads or tasks.
        while self._living in self._exited:
            self._living += 1
        others = (rank for rank in range(self._living, self._map.size) if rank != receiver)
        return next((rank for rank in others if rank not in self._exited), None)

    def _here(self, rank: int | None) -> int:
        if rank is None or rank not in self._local_job.ranks:
            raise UsageError(
                f"Job {self._local_job.job} has no rank {rank} on {self._local_job.daemon.name}.",
                "Leave the PYRUN_ variables as pyrun set them.",
            )
        return rank

    def _node_of(self, rank: int) -> str:
        if not 0 <= rank < self._map.size:
            raise UsageError(f"A job of {self._map.size} ranks has no rank {rank}.")
        return self._map.host_of(rank)
