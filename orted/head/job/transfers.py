"""The head's part in a job's files: it relays between the client and the nodes, and keeps the time.

Results are fetched once, after the last attempt, so that each attempt finds what the one before it
wrote. Until then the nodes are not told to forget the job, which keeps a daemon that is to leave.
"""

import math
import signal
import time
from collections.abc import Callable
from functools import partial

from pyrun.orted.head.job.scope import JobScope
from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol import ship, tree
from pyrun.protocol.calls import Reply
from pyrun.protocol.errors import REFUSED, DisconnectedError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.notices import Note, Notice
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure

_LEAST_TIME = 5.0  # Seconds for fetching, however short the grace period.
_SILENCE = 20.0  # Seconds without any answer, after which the hosts that owe one are given up.
_TO_CONCLUDE = 3.0  # Seconds that the client has to say what it got, once the time is up.
_BRIEF = 1.0  # Seconds. Fetching that takes no longer needs no announcing.
_TIME_IS_UP = "the time for copying was over"


class Transfers:
    def __init__(
        self,
        job: int,
        spec: JobSpec,
        scope: JobScope,
        exchange: Exchange,
        tell: Callable[[Record], None],
        send: Callable[[Record], None],
    ) -> None:
        """Made at the job's first launch. `tell` reaches the client, and `send` the nodes."""
        self._job, self._spec, self._scope, self._exchange = job, spec, scope, exchange
        self._tell, self._send = tell, send
        self._time_limit = time.monotonic() + (spec.timeout or math.inf)
        self._launches: dict[int, tuple[str, JobMap]] = {}  # Those that have not ended.
        self._kept: dict[tuple[str, str], None] = {}  # Hosts and their folders.
        self._lost: dict[tuple[str, str], None] = {}  # Hosts, and the last part of that path.
        self._gone: set[str] = set()  # Hosts that were lost, and have had no ranks since.
        self._interrupt: Failure | None = None  # One that came during the fetching.
        self._forget: tree.Forget | None = None
        self._orphaned = False
        self._patience = math.inf
        self._deadline = math.inf
        self._time_is_up = False
        self._asked: dict[int, Callable[[], None]] = {}  # What cancels each open call.
        self._silent: set[str] = set()
        self._hosts: dict[int, str] = {}  # Of those calls.
        self._then: Callable[[list[Note], list[Failure]], None] | None = None  # While it fetches.

    # While the job runs.

    def launched(self, job: int, name: str, job_map: JobMap) -> None:
        self._launches[job] = name, job_map
        if self._gone:
            self._gone.difference_update(job_map.hosts)

    def from_nodes(self, message: tree.Stored | tree.Kept) -> None:
        if isinstance(message, tree.Stored):
            self._tell(ship.Stored(self._job, *message._values()))
        else:
            self._kept[message.host, message.folder] = None

    def lose(self, hosts: list[str]) -> None:
        from pyrun.orted.system.ship import folder_names

        if not self._then:  # During the fetching, the client hears of a loss by its calls.
            self._gone.update(hosts)
        shipping = self._spec.shipping
        if shipping and (shipping.sources or shipping.globs):  # Not for every `pyrun.call`.
            for job, (name, job_map) in self._launches.items():
                for host in hosts:
                    if job_map.index_of(host) is not None:
                        self._lost[host, next(folder_names(name, job, host, shipping))] = None

    def forget(self, message: tree.Forget) -> None:
        """All output of a job has arrived."""
        self._launches.pop(message.job, None)
        if message.job == self._job and self._kept:
            self._forget = message
        else:
            self._send(message)

    def end_attempt(self) -> None:
        if self._forget:
            self._send(self._forget)
        self._forget = None

    # From the client.

    def receive(self, message: Record) -> None:
        match message:
            case ship.Piece(_, job) if job in self._launches:
                self._send(tree.Files(*message._values()[1:]))
            case ship.Ask(_, number, host, request) if self._then:
                self._ask(number, host, request)
            case ship.Fetched(_, notes, problem):
                self._conclude(notes, problem)

    def interrupt(self, number: int) -> None:
        """Somebody who presses Ctrl-C during the copying wants that to stop."""
        impatient = number in (signal.SIGINT, signal.SIGKILL)
        seconds = _LEAST_TIME if number == signal.SIGKILL else self._last_chance
        self._patience = min(self._patience, seconds)
        if self._then:
            self._interrupt = Failure(
                "interrupt", 128 + number, time.time(), self._job, signal=number
            )
            self._end_by(time.monotonic() + (0 if impatient else seconds))

    def orphan(self) -> None:
        self._orphaned = True
        self._give_up()

    # At the end.

    @property
    def _last_chance(self) -> float:
        return max(self._spec.grace, _LEAST_TIME)

    def fetch(self, then: Callable[[list[Note], list[Failure]], None]) -> None:
        """`then` gets what to tell of the results, and a failure if some could not be copied."""
        self._then, now = then, time.monotonic()
        if self._orphaned:
            self._give_up()
        elif not self._reachable():
            self._conclude([], "")
        else:
            self._tell(ship.Fetch(self._job, self._reachable()))
            self._end_by(min(now + self._patience, max(now, self._time_limit) + self._last_chance))

    def _reachable(self) -> list[tuple[str, str]]:
        return [(host, folder) for host, folder in self._kept if host not in self._gone]

    def _tell_of_deadline(self) -> None:
        """A scheduler may kill us before then, and the user is to know where to look."""
        if (left := self._deadline - time.monotonic()) > _BRIEF:
            self._tell(
                Notice(
                    f"Fetching the ranks' files for up to {left:.0f} s more. The rest will stay "
                    f"on the hosts, in $TMPDIR/{ship.FOLDER_PREFIX}*"
                )
            )

    def _end_by(self, when: float) -> None:
        if when < self._deadline:
            self._deadline = when
            self._scope.after("fetch", when - time.monotonic(), self._stop)
            self._scope.after("fetch-notice", _BRIEF, self._tell_of_deadline)

    def _stop(self) -> None:
        self._time_is_up = True
        self._refuse_open_calls(_TIME_IS_UP)
        self._scope.after("fetch", _TO_CONCLUDE, self._give_up)

    def _ask(self, number: int, host: str, request: ship.FolderRequest) -> None:
        if (host, request.folder) not in self._kept:
            self._tell(ship.Answer(self._job, number, None, "that is no folder of the job's"))
        elif host in self._silent:
            self._tell(ship.Answer(self._job, number, None, "the host did not answer"))
        elif self._time_is_up and not isinstance(request, ship.Remove):
            self._tell(ship.Answer(self._job, number, None, _TIME_IS_UP))
        else:
            if not self._asked:
                self._scope.after("silence", _SILENCE, self._end_silence)
            arrive = partial(self._scope.run, self._answered, number)
            self._asked[number] = self._exchange.start(host, request, arrive)
            self._hosts[number] = host

    def _answered(self, number: int, reply: Reply) -> None:
        del self._asked[number], self._hosts[number]
        self._scope.after("silence", _SILENCE, self._end_silence)
        problem = reply.refusal.message if reply.refusal else ""
        if reply.refusal and reply.refusal.kind == DisconnectedError.__name__:
            problem = "the link to the host was lost"
        self._tell(ship.Answer(self._job, number, reply.value, problem))

    def _end_silence(self) -> None:
        self._silent.update(self._hosts.values())
        self._refuse_open_calls("the host did not answer")

    def _refuse_open_calls(self, problem: str) -> None:
        asked, self._asked, self._hosts = self._asked, {}, {}
        for number, cancel in asked.items():
            cancel()
            self._tell(ship.Answer(self._job, number, None, problem))

    def _give_up(self) -> None:
        """The client is gone, or its directory hangs."""
        notes = [Note(ship.unfetched_in(folder), [host]) for host, folder in self._reachable()]
        self._conclude(notes, "The ranks' files could not all be fetched in time." * bool(notes))

    def _conclude(self, notes: list[Note], problem: str) -> None:
        then, self._then = self._then, None
        if not then:
            return
        self._refuse_open_calls(_TIME_IS_UP)
        known = {(host, folder.rpartition("/")[2]) for host, folder in self._kept}
        lost = [
            Note(ship.perhaps_in(name), [host])
            for host, name in self._lost
            if (host, name) not in known
        ]
        # Such a loss is the job's failure already, or one that it has outlived.
        lost += [
            Note(ship.kept_in(path), [host]) for host, path in self._kept if host in self._gone
        ]
        remedy = "Copy them from their hosts, before TMPDIR is cleared there."
        failure = Failure("output", REFUSED, time.time(), self._job, detail=problem, remedy=remedy)
        then([*notes, *lost], [*filter(None, [self._interrupt]), failure] if problem else [])
