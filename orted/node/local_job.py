"""One job's ranks on this node: from their start to the end of their output.

To the job's Branch a part is one more child: it takes the messages that go down the tree, and
sends those that go up. Whatever happens, it sends Started, Ended and OutputEnded, in that order.
"""

import asyncio
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from pyrun.orted.inside import scratch
from pyrun.orted.node.buffering import HIDDEN_OPEN_MPI
from pyrun.orted.node.failures import FailureLog
from pyrun.orted.node.launch import MissingScript, Starter, could_start, explain_unstartable
from pyrun.orted.node.output import OutputReader, Stream
from pyrun.orted.node.shepherds import Shepherd
from pyrun.orted.node.signal_relay import HOLD, SignalRelay
from pyrun.orted.node.stdin import StdinWriter
from pyrun.orted.system.scope import Scope
from pyrun.orted.wireup.collectives import Collectives
from pyrun.orted.wireup.dialects import DIALECTS, Dialect
from pyrun.orted.wireup.pmix.dialect import family_of
from pyrun.protocol import tree
from pyrun.protocol.errors import NOT_FOUND, REFUSED, PyrunError
from pyrun.protocol.jobmap import Seat
from pyrun.protocol.notices import Note
from pyrun.protocol.record import Record
from pyrun.protocol.report import NodeExits, RankExit, merge_failures

if TYPE_CHECKING:
    from pyrun.orted.node.daemon import Daemon
    from pyrun.orted.node.preloading import Preloading

_BATCHES_AHEAD = 2  # One is being spawned while we prepare the next.


class LocalRank:
    def __init__(self, seat: Seat, local_rank: int) -> None:
        self.seat = seat
        self.rank = seat.rank
        self.local_rank = local_rank
        self.pid = 0  # Until the shepherd has told us, which may be after the rank's first words.
        self.started = 0.0
        self.exit: RankExit | None = None
        self.connected = False  # Dialects set this when its MPI library first reaches us.
        self.in_mpi = False  # Dialects set this between init and finalize.
        self.failed = False
        self.foretold = False  # It told of its failure itself, ahead of its exit.
        self.stdout: Stream | None = None
        self.stderr: Stream | None = None


class LocalJob:
    def __init__(
        self, daemon: "Daemon", launch: tree.Launch, up: Callable[[Record], None], scope: Scope
    ) -> None:
        self.scope = scope
        self.daemon = daemon
        self.launch = launch
        self.job = launch.job
        self._key = launch.job, launch.attempt  # What begins each of its messages.
        seats = launch.map.on(daemon.name) if could_start(launch.map.count_on(daemon.name)) else []
        self.ranks = {seat.rank: LocalRank(seat, local) for local, seat in enumerate(seats)}
        self.failure_log = FailureLog(
            self, lambda failure: self._up(tree.Failed(*self._key, failure))
        )
        self.fail = self.failure_log.fail
        self.collectives = Collectives(self._key, self.ranks.keys(), up, self.failure_log.deserted)
        self.stdin = StdinWriter(lambda wanted: self._up(tree.StdinTaken(*self._key, wanted)))
        self.output = OutputReader(
            self._emit,
            lambda: self._up(tree.OutputEnded(*self._key)),
            daemon.window,
            self._printing,
        )
        self.dialects: list[Dialect] = []
        self.stopping = False
        self.ended = False  # No process is left.
        self.shepherd: Shepherd | None = None
        self.preloading: Preloading | None = None
        self._up = up
        self._signals = SignalRelay(self._deliver, daemon.in_step)
        self._notes: list[str] = []
        self._starter: Starter | None = None
        self._warming: asyncio.Future[Shepherd | None] | None = None
        self._batches: Iterator[tuple[tuple[Any, ...], list[int]]] = iter(())
        self._ordered = 0  # Batches that the shepherd has yet to confirm.
        self._started = False

    # For the dialects.

    def abort(self, rank: int, status: int, message: str = "") -> None:
        """A rank asks for the end of the whole job."""
        self.fail("abort", status & 0xFF or int(status != 0), self.ranks[rank], message)

    def say(self, rank: int, text: bytes) -> None:
        """Add whole lines to a rank's stderr."""
        if self.ranks[rank].foretold:
            return  # Open MPI's banner would blame an MPI_Abort that the user never called.
        if not self.ended and (stream := self.ranks[rank].stderr):
            self.output.send(stream, text)

    # For the daemon.

    def start(self) -> None:
        self.daemon.local_jobs[self.job] = self
        try:
            self._starter = Starter(self, self.daemon.context_for(self.launch))
            self._starter.check_scripts()
            self.dialects = [dialect(self) for dialect in DIALECTS]
            settings = self._starter.settings()
            if self.launch.spec.preload:
                from pyrun.orted.node.preloading import Preloading

                self.preloading = Preloading(self, self._starter, settings)
                self._warming = asyncio.ensure_future(self.preloading.shepherd())
                self._warming.add_done_callback(lambda done: self._preloaded(done, settings))
                return
            shepherd = self.daemon.shepherds.lease()
        except Exception as error:
            self._fail_to_start(error)
            self._end()
            return
        self._lead(shepherd, settings)

    def _preloaded(self, done: "asyncio.Future[Shepherd | None]", settings: dict[str, Any]) -> None:
        shepherd = self.preloading = None
        try:
            shepherd = None if done.cancelled() else done.result()
        except Exception as error:
            self._fail_to_start(error)
        if shepherd and not self.stopping:
            self._lead(shepherd, settings)
            return
        if shepherd:
            shepherd.dismiss()
        self._end()

    def _lead(self, shepherd: Shepherd, settings: dict[str, Any]) -> None:
        assert self._starter
        self.shepherd = shepherd
        shepherd.on_message = self._hear
        shepherd.send_with_next(("job", settings))
        self._batches = self._starter.batches()
        self._order_more()

    def send(self, message: Record) -> None:
        match message:
            case tree.Credit(_, _, size):
                self.output.credit(size)
            case tree.Release() | tree.Awaited():
                self.collectives.receive(message)
            case tree.Stdin(_, _, data):
                self.stdin.write(data)
            case tree.SignalRanks(_, _, number):
                self.failure_log.note_signal(number, "through pyrun")
                self._signals.forward(number)
            case tree.StopRanks(_, _, number, spare_helpers):
                self.stop(number, spare_helpers)

    def signal_from_step(self, number: int) -> None:
        """Slurm has sent the daemon a signal that is meant for the ranks."""
        self.failure_log.note_signal(number, "by Slurm")
        self._signals.from_step(number)

    def stop(self, number: int, spare_helpers: bool = False) -> None:
        self.stopping = True
        self.failure_log.note_stop()
        self._batches = iter(())
        if self.shepherd and number == signal.SIGKILL:
            self.shepherd.send(("kill", not spare_helpers))
        elif self.shepherd:
            self.shepherd.send(("stop", 0))
            self._signals.stop(int(number))
        elif self._warming:
            self._warming.cancel()

    def _deliver(self, number: int, stopping: bool) -> None:
        if self.shepherd:
            self.shepherd.send(("stop" if stopping else "signal", number))

    def abandon(self, then: Callable[[], None]) -> None:
        """Also when the daemon has lost its parent, and the ranks may still be running."""
        del self.daemon.local_jobs[self.job]
        self.stop(signal.SIGKILL)
        self.collectives.close()
        self.stdin.close_all()
        self.output.close()
        while self.dialects:
            self.dialects.pop().close()
        then()

    # From the shepherd.

    def _hear(self, message: tuple[Any, ...]) -> None:
        assert self.shepherd and self._starter
        offset = self.daemon.clock_offset
        match message:
            case ("spawned", ranks):
                for rank, pid, when in ranks:
                    self.ranks[rank].pid, self.ranks[rank].started = pid, when + offset
                self._ordered -= 1
                self._order_more()
            case ("exited", exits):
                for number, code, stopped, when, peak in exits:
                    rank = self.ranks[number]
                    done = RankExit(
                        number, rank.pid, code, stopped, rank.started, when + offset, peak
                    )
                    self._exited(rank, done)
            case ("unstartable", rank, what, number):
                self._batches = iter(())
                app = self._starter.apps[self.ranks[rank].seat.app]
                status, cause, remedy = explain_unstartable(app, what, number)
                self.fail("start", status, None, cause, remedy)
            case ("signalled", number):
                self._signals.witnessed(number)
            case ("waiting", ranks, helpers):
                self._up(tree.SlowToEnd(*self._key, self.daemon.name, ranks, helpers))
            case ("empty", reusable, stopped, killed):
                self.daemon.shepherds.release(self.shepherd, reusable)
                self._note_ended(stopped, killed)
                self._end()
            case ("died",):
                self.fail("node", REFUSED, None, "The shepherd of the job's processes was killed.")
                self._end()

    def _order_more(self) -> None:
        assert self.shepherd
        try:
            while self._ordered < _BATCHES_AHEAD and (batch := next(self._batches, None)):
                self.shepherd.send(*batch)
                self._ordered += 1
        except Exception as error:
            self._fail_to_start(error)
            self.stop(signal.SIGTERM)
        if not self._ordered:
            self._report_started()

    def _exited(self, rank: LocalRank, done: RankExit) -> None:
        rank.exit = done
        for dialect in self.dialects:
            dialect.rank_ended(rank)
        self.stdin.close(rank.rank)
        self.failure_log.exited(rank, done)
        self.collectives.rank_ended(rank.rank)

    def _end(self) -> None:
        self.shepherd, self.ended, self._batches = None, True, iter(())
        self.stdin.close_all()
        self._report_started()
        self._clear_scratch()
        failed = self.failure_log.failures or self.stopping
        family = family_of(self) if failed else None
        if family and family.in_use and self._starter and self._starter.buffering:
            self._notes.append(HIDDEN_OPEN_MPI)
        if failed and self.daemon.in_step:
            # If Slurm's SIGTERM ended the ranks, the head must hear of that before it concludes.
            asyncio.get_running_loop().call_later(HOLD, self._report_ended)
        else:
            self._report_ended()

    def _report_ended(self) -> None:
        all_ranks = self.launch.spec.want_ranks
        exits = [
            done.replace(stopped=False) if rank.failed else done
            for rank in self.ranks.values()
            if (done := rank.exit) and (all_ranks or rank.failed or done.stopped)
        ]
        summary = [NodeExits.of(self.job, self.daemon.name, exits)] if exits else []
        notes = [Note(text, [self.daemon.name]) for text in self._notes]
        self._up(tree.Ended(*self._key, merge_failures(self.failure_log.failures), summary, notes))
        self.output.finish()

    def _report_started(self) -> None:
        if not self._started:
            self._started = True
            self._up(tree.Started(*self._key))

    def _fail_to_start(self, error: Exception) -> None:
        if isinstance(error, OSError):
            error = PyrunError(f"Cannot start the ranks: {error.strerror}.")
        elif not isinstance(error, PyrunError):
            traceback.print_exception(error)
            error = PyrunError(f"A bug in pyrun failed the launch: {error!r}.", "Please report it.")
        status = NOT_FOUND if isinstance(error, MissingScript) else REFUSED
        self.fail("start", status, None, error.message, error.remedy)

    def _clear_scratch(self) -> None:
        """The shepherd has done so, unless there was none or it was killed."""
        if self._starter and self._starter.scratch:
            scratch.clear(*self._starter.scratch)
            if os.path.isdir(folder := self._starter.scratch[0]):
                self._notes.append(f"The files that ranks wrote have been kept in {folder}")

    def _note_ended(self, stopped: list[str], killed: list[str]) -> None:
        if not stopped and not killed:
            return
        from pyrun.protocol.phrases import name_commands

        grace = f"the grace period of {self.launch.spec.grace:g} s (--grace)"
        if killed:
            self._notes.append(f"pyrun had to kill {name_commands(killed)} after {grace}.")
        if stopped:
            self._notes.append(
                f"pyrun stopped {name_commands(stopped)}, which the ranks had left running, "
                f"idle or past {grace}."
            )

    def _printing(self) -> None:
        if self.launch.spec.stall_timeout:
            self._up(tree.Printing(*self._key))

    def _emit(self, stream: Stream, data: bytes) -> None:
        self._up(tree.Output(*self._key, stream.rank, stream.number, self.daemon.now(), data))
