"""One job's ranks on this node: from their start to the end of their output.

To the job's Reduction it is one more child: it takes the messages that go down the tree, and sends
those that go up. All its callbacks and tasks run in the job's scope (isolation.py).
"""

import asyncio
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pyrun.mappers.machine import own_topology
from pyrun.orted.inside import scratch
from pyrun.orted.node.affinity import OUTSIDE_CALLERS_CPUS, confine
from pyrun.orted.node.buffering import HIDDEN_OPEN_MPI
from pyrun.orted.node.environment import NodeContext
from pyrun.orted.node.failures import FailureLog
from pyrun.orted.node.launch import Dialect, LocalRank, Starter, StartError
from pyrun.orted.node.output import OutputReader, Stream
from pyrun.orted.node.services import NodeServices
from pyrun.orted.node.shepherds import ShepherdHandle
from pyrun.orted.node.signal_relay import HOLD, RankSignals
from pyrun.orted.node.stdin import SHARED_BACKLOG, StdinWriter
from pyrun.orted.system.limits import check_descriptors, could_start
from pyrun.orted.system.local_command import LocalCommand
from pyrun.orted.system.programs import Program, explain_unstartable
from pyrun.orted.system.scope import Scope
from pyrun.orted.system.threads import in_thread
from pyrun.orted.wireup.collectives import Collectives
from pyrun.orted.wireup.notices import FailureNotices
from pyrun.orted.wireup.pmi.dialect import PmiDialect
from pyrun.orted.wireup.pmix.dialect import PmixDialect, family_of
from pyrun.orted.wireup.python.dialect import RankApi
from pyrun.orted.wireup.unconnected import UnconnectedWatch
from pyrun.protocol import tree
from pyrun.protocol.errors import REFUSED, LimitError, PyrunError
from pyrun.protocol.job import STDIN_ALL
from pyrun.protocol.notices import Note
from pyrun.protocol.record import Record
from pyrun.protocol.report import FailureKind, NodeExits, RankExit, merge_failures

if TYPE_CHECKING:
    from pyrun.orted.diagnose.consoles.service import Consoles
    from pyrun.orted.diagnose.metering.job import Metering
    from pyrun.orted.node.preloading import Preloading
    from pyrun.orted.node.shipment import Shipment

# Takes a job's output, and gives credit for it by sending the job Credit.
OutputSink = Callable[[tree.Output], None]

_DIALECTS: list[Callable[["LocalJob"], Dialect]] = [
    PmiDialect,
    PmixDialect,
    RankApi,
    FailureNotices,  # After RankApi, whose socket's name it takes.
    UnconnectedWatch,
]
_BATCHES_AHEAD = 2  # One is being spawned while we prepare the next.
# Seconds that a shepherd has to obey "kill". If it is still spawning, it waits for a file server.
_TO_KILL, _TO_KILL_WHILE_SPAWNING = 15.0, 2.0
_TO_LOOK_UP = 1.0  # Seconds that a stop waits for the look-up of the program, which may hang.
_TO_SET_HANDLERS = 1.0  # Seconds that ranks get before a signal that came during --preload.
_TO_CLEAR = 5.0  # Seconds, for the shipped files.


def launched_by_head(
    node: NodeServices["LocalJob"], launch: tree.Launch, up: Callable[[Record], None], scope: Scope
) -> "LocalJob":
    """It runs the command that came with the launch, and its output goes up the tree."""
    return LocalJob(node, launch, LocalCommand.of(launch.spec), up, up, scope)


class LocalJob:
    def __init__(
        self,
        daemon: NodeServices["LocalJob"],
        launch: tree.Launch,
        command: LocalCommand,
        up: Callable[[Record], None],
        sink: OutputSink,
        scope: Scope,
    ) -> None:
        self.daemon = daemon
        self.launch = launch
        self.command = command
        self.scope = scope
        self.job = launch.job
        self.dialects: list[Dialect] = []
        self.stopping = False
        self.ended = False  # No process is left.
        self.forked = False  # Its ranks come from a warm process.
        self._key = key = launch.job, launch.attempt  # What begins each of its messages.
        self._up, self._sink = up, sink
        self._notes: list[str] = []
        self._context = self._place_ranks()
        self._starter = Starter(launch, command, self._context, list(self.ranks.values()))
        self._shipment: Shipment | None = None
        if command.ship or launch.spec.shipping:
            from pyrun.orted.node import shipment

            self._shipment = shipment.Shipment(
                launch, command.ship, daemon.name, up, daemon.on_leave
            )
        self.programs: dict[int, Program] = self._starter.programs
        self.collectives = Collectives(key, self.ranks.keys(), scope.guard(up), self._deserted)
        backlog = SHARED_BACKLOG if launch.spec.stdin == STDIN_ALL and launch.map.size > 1 else 0
        self._stdin = StdinWriter(
            scope, backlog, lambda wanted: up(tree.StdinTaken(*key, wanted)), self._stdin_stalled
        )
        self.output = OutputReader(
            scope,
            self._emit,
            lambda: up(tree.OutputEnded(*key)),
            daemon.window,
            self._printing,
            self._may_prompt,
        )
        self._failures = FailureLog(
            *(launch, daemon, command, self._starter, self.output, scope),
            lambda failure: up(tree.Failed(*key, failure)),
        )
        self._signals = RankSignals(scope, self._deliver, daemon.in_step)
        self._starting: asyncio.Task[None] | None = None
        self._preloading: Preloading | None = None
        self._metering: Metering | None = None
        self._consoles: Consoles | None = None
        self._shepherd: ShepherdHandle | None = None
        self._deadline: asyncio.TimerHandle | None = None  # For the shepherd to obey "kill".
        self._batches: Iterator[tuple[tuple[Any, ...], list[int]]] = iter(())
        self._ordered = 0  # Batches that the shepherd has yet to confirm.
        self._early_signals: list[int] = []  # They came while the ranks had yet to be ordered.
        self._early_stop = 0
        self._spare_writers = False
        self._started = False

    def _place_ranks(self) -> NodeContext:
        node, job_map = self.daemon, self.launch.map
        seats = job_map.on(node.name) if could_start(job_map.count_on(node.name)) else []
        callers_host, cores = self.command.host == os.uname().nodename, node.cores
        if callers_host and self.launch.spec.cpus:
            seats, cpus, obeyed = confine(seats, self.launch.spec.cpus, os.sched_getaffinity(0))
            cores = len({node.core_of.get(cpu, cpu) for cpu in cpus})
            self._notes += [] if obeyed else [OUTSIDE_CALLERS_CPUS]
        self.ranks = {seat.rank: LocalRank(seat, local) for local, seat in enumerate(seats)}
        return NodeContext(
            node.name,
            cores,
            node.environ,
            callers_host,
            node.pretend,
            sum(len(other.ranks) for other in node.local_jobs.values() if not other.ended),
            node.step_variables,
            quota=node.quota,
            core_of=node.core_of,
            gpus=own_topology().gpus if any(seat.gpus for seat in seats) else (),
        )

    # For the dialects and for diagnosis.

    @property
    def shepherd_pid(self) -> int | None:
        return self._shepherd.pid if self._shepherd else None

    @property
    def preloading_pid(self) -> int | None:
        return self._preloading.awaited_pid if self._preloading else None

    def fail(
        self, kind: FailureKind, status: int, rank: int | None, detail: str, remedy: str = ""
    ) -> None:
        """The failure is one rank's, or with None that of the job on this node."""
        self._failures.fail(
            kind, status, None if rank is None else self.ranks[rank], detail, remedy
        )

    def foretell(self, rank: int, raised: bool, status: int, when: float, text: bytes) -> None:
        """A Python rank failed at `when`, by this host's clock, and is on its way out."""
        self._failures.foretold(self.ranks[rank], raised, status, when, text)

    def imports_are_slow(self) -> None:
        from pyrun.orted.node.preloading import hint

        self._notes += hint(self.daemon.shepherds, self._starter)

    def consoles(self) -> "Consoles":
        from pyrun.orted.diagnose.consoles.service import Consoles

        self._consoles = self._consoles or Consoles(self, self.daemon.exchange, self._printing)
        return self._consoles

    def debug(self, rank: int, pid: int, pty: int, news: int) -> None:
        """A process of this rank has come to pdb's prompt. The descriptors are now ours."""
        self.consoles().add_pdb(rank, pid, pty, news)

    def _close_consoles(self, rank: int | None = None) -> None:
        if self._consoles:
            self._consoles.close(rank)

    def remove_at_end(self, starts: list[str]) -> None:
        """Have the shepherd, which outlives a daemon that is killed, remove files by prefix."""
        if starts and self._shepherd:
            self._shepherd.send(("cleanup", starts))

    def abort(self, rank: int, status: int, message: str = "") -> None:
        """A rank asks for the end of the whole job."""
        self.fail("abort", status & 0xFF or int(status != 0), rank, message)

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
            check_descriptors(self.launch.map.count_on(self.daemon.name), self._context.other_ranks)
            for dialect in _DIALECTS:  # Now, for ranks on other nodes may call at any moment.
                self.dialects.append(dialect(self))
        except (PyrunError, OSError) as error:
            self._failures.could_not_start(error)
            self._end()
            return
        self._starting = self.scope.create_task(self._start_ranks())

    async def _start_ranks(self) -> None:
        starter, shepherds = self._starter, self.daemon.shepherds
        try:
            await starter.prepare(self.daemon.link_addresses, self._shipment)
            await self._failures.hold_shipped()
            settings = starter.settings()
            preloading = shepherd = None
            if starter.may_preload:
                from pyrun.orted.node.preloading import Preloading

                preloading = self._preloading = Preloading(
                    shepherds, self.launch, starter, settings
                )
                shepherd = await preloading.shepherd()
            if preloading and shepherd:
                self.forked, settings = True, preloading.settings
            shepherd = shepherd or shepherds.lease()
        except (StartError, PyrunError, OSError) as error:
            self._failures.could_not_start(error)
            self._end()
            return
        finally:
            self._starting = self._preloading = None
        self._notes += starter.notes
        self._shepherd = shepherd
        shepherd.on_message = self.scope.guard(self._hear)
        shepherd.send_with_next(("job", settings))
        if self.launch.spec.want_usage or self.launch.spec.want_profile:
            from pyrun.orted.diagnose.metering.job import Metering

            send = self._send_profile if self.launch.spec.want_profile else None
            self._metering = Metering(self, self.daemon.now, self.scope, send)
            self.dialects.append(self._metering)
        self._batches = starter.batches(self.output, self._stdin, self.dialects)
        self._order_more()
        if preloading and preloading.left and 0 in self.ranks:
            self.say(0, preloading.left)
        early, self._early_signals = self._early_signals, []
        for number in early:
            if preloading and preloading.needs_a_handler(number):
                self.scope.call_later(_TO_SET_HANDLERS, self._deliver, number, False)
            else:
                self._deliver(number, False)
        self._obey_early_stop()

    def send(self, message: Record) -> None:
        match message:
            case tree.Credit(_, _, size):
                self.output.credit(size)
            case tree.Release() | tree.Awaited():
                self.collectives.receive(message)
            case tree.Stdin(_, _, data):
                self._stdin.write(data)
            case tree.Files() if self._shipment:
                self._shipment.add(message)
            case tree.SignalRanks(_, _, number):
                self._failures.note_signal(number, "through pyrun")
                self._signals.forward(number)
            case tree.StopRanks(_, _, number, spare_helpers, spare_writers):
                self._spare_writers = spare_writers
                self.stop(number, spare_helpers)
                if number == signal.SIGKILL and not spare_helpers:
                    self._failures.hurry()

    def signal_from_step(self, number: int) -> None:
        """Slurm has sent the daemon a signal that is meant for the ranks."""
        self._failures.note_signal(number, "by Slurm")
        self._signals.from_step(number)

    def stop(self, number: int, spare_helpers: bool = False) -> None:
        if self._starting and not self._preloading and number != signal.SIGKILL:
            # If this host lacks the program too, the report is to name it.
            self._early_stop = self._early_stop or number
            self.scope.call_later(_TO_LOOK_UP, self._obey_early_stop)
        else:
            self._stop(number, spare_helpers)

    def _obey_early_stop(self) -> None:
        number, self._early_stop = self._early_stop, 0
        if number and not self.ended:
            self._stop(number)

    def _stop(self, number: int, spare_helpers: bool = False) -> None:
        self.stopping = True
        self._failures.note_stop()
        self._batches = iter(())
        consoles = self._consoles if number != signal.SIGKILL else None
        if consoles and consoles.dismiss_gdbs(lambda: self._stop(number, spare_helpers)):
            return
        if self._starting:
            starting, self._starting = self._starting, None
            starting.add_done_callback(self.scope.guard(lambda _: self._end()))
            starting.cancel()
        elif self._shepherd and number == signal.SIGKILL:
            self._shepherd.wake()
            self._shepherd.send(("kill", not spare_helpers))
            self._set_deadline(self._shepherd)
        elif self._shepherd:
            self._shepherd.wake()
            self._signals.stop(int(number))  # First, or a stopped rank would run on before it.
            self._shepherd.send(("stop", 0, False))
        self._close_consoles()

    def abandon(self, then: Callable[[], None]) -> None:
        """The job is over, or an exception has left it in any state: each step stands alone."""
        self.daemon.local_jobs.pop(self.job, None)
        self.stopping, self._batches = True, iter(())
        starting, shepherd, self._shepherd = self._starting, self._shepherd, None
        if starting:
            starting.cancel()
        if shepherd:
            shepherd.on_message = lambda _: None
            shepherd.gone.add_done_callback(self.scope.guard(lambda _: self._gone(then)))
            shepherd.dismiss()
            self._set_deadline(shepherd)
        for close in self.collectives.close, self._stdin.close_all, self.output.close:
            self.scope.run(close)
        self.scope.run(self._failures.close)
        self.scope.run(self._close_consoles)
        while self.dialects:
            self.scope.run(self.dialects.pop().close)
        if not shepherd:
            self._gone(then)

    def _gone(self, then: Callable[[], None]) -> None:
        if self._deadline:
            self._deadline.cancel()
        if not self.ended and self._starter.scratch:
            self.scope.create_task(self._clear_scratch(*self._starter.scratch, then))
        else:
            then()
        self.ended = True

    def _set_deadline(self, shepherd: ShepherdHandle) -> None:
        if not self._deadline:
            seconds = _TO_KILL_WHILE_SPAWNING if self._ordered else _TO_KILL
            self._deadline = self.scope.call_later(seconds, self._give_up_on, shepherd)

    def _give_up_on(self, shepherd: ShepherdHandle) -> None:
        self._notes.append(
            "pyrun had to kill the job's supervisor (pyrun-shepherd), which did not answer. "
            "See whether a file server hangs."
        )
        shepherd.on_message = self.scope.guard(lambda _: self._end())  # Only "died" can come.
        shepherd.kill()

    def _deliver(self, number: int, stopping: bool) -> None:
        if self._shepherd:
            order = ("stop", number, self._spare_writers) if stopping else ("signal", number)
            self._shepherd.send(order)
        elif self._starting:
            self._early_signals.append(number)

    # From the shepherd.

    def _hear(self, message: tuple[Any, ...]) -> None:
        assert self._shepherd
        offset = self.daemon.clock_offset
        match message:
            case ("spawned", ranks):
                for rank, pid, when in ranks:
                    self.ranks[rank].pid, self.ranks[rank].started = pid, when + offset
                    if rank in self._starter.gated:
                        self.consoles().add_gated(rank)
                self._ordered -= 1
                self._order_more()
            case ("exited", exits):
                for number, code, stopped, when, peak, cpu in exits:
                    rank = self.ranks[number]
                    done = RankExit(
                        number, rank.pid, code, stopped, rank.started, when + offset, peak, cpu
                    )
                    self._exited(rank, done)
                limit = self.launch.spec.stall_timeout
                if limit and all(each.exit for each in self.ranks.values()):
                    self._excuse_silence(limit / 4)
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
                shepherd, self._shepherd = self._shepherd, None
                self.daemon.shepherds.release(shepherd, reusable)
                self._note_ended(stopped, killed)
                self._end()
            case ("died",):
                self.fail(
                    "node", REFUSED, None, "The job's supervisor (pyrun-shepherd) was killed."
                )
                self._end()

    def _order_more(self) -> None:
        assert self._shepherd
        try:
            while self._ordered < _BATCHES_AHEAD and (batch := next(self._batches, None)):
                self._shepherd.send(*batch)
                self._ordered += 1
        except (PyrunError, OSError) as error:
            self._failures.could_not_start(error)
            self.stop(signal.SIGTERM)
        if not self._ordered:
            self._report_started()

    def _exited(self, rank: LocalRank, done: RankExit) -> None:
        rank.exit = done
        for dialect in self.dialects:
            dialect.rank_ended(rank)
        self._stdin.close(rank.rank)
        self._close_consoles(rank.rank)
        self._failures.exited(rank, done)
        if rank.foretold and done.stopped and done.returncode == -signal.SIGKILL:
            self._notes.append(
                f"pyrun had to kill rank {rank.rank}, which had failed, before its exit handlers "
                f"and threads had ended. They get {self.launch.spec.grace:g} s (--grace)."
            )
        self.collectives.rank_ended(rank.rank)

    def _deserted(self, rank: int, place: str) -> None:
        self._failures.deserted(self.ranks[rank], place)

    def _end(self) -> None:
        if self.ended:
            return
        self._shepherd, self.ended, self._batches = None, True, iter(())
        if self._deadline:
            self._deadline.cancel()
        self._stdin.close_all()
        self._report_started()
        if self._starter.scratch:
            self.scope.create_task(self._clear_scratch(*self._starter.scratch, self._conclude))
        else:
            self._conclude()

    def _conclude(self) -> None:
        failed = self._failures.failures or self.stopping
        family = family_of(self) if failed else None
        if family and family.in_use and self._starter.buffering:
            self._notes.append(HIDDEN_OPEN_MPI)
        if failed and self.daemon.in_step:
            # If Slurm's SIGTERM ended the ranks, the head must hear of that before it concludes.
            self.scope.call_later(HOLD, self._report_ended)
        else:
            self._report_ended()

    def _report_ended(self) -> None:
        self._failures.when_examined(self._send_ended)

    def _send_ended(self) -> None:
        if self._metering and not self._metering.figures:
            self._metering.finish(self._notes, self._send_ended)
            return
        all_ranks = self.launch.spec.want_ranks
        exits = [
            done.replace(stopped=False) if rank.failed else done
            for rank in self.ranks.values()
            if (done := rank.exit) and (all_ranks or rank.failed or done.stopped)
        ]
        summary = [NodeExits.of(self.job, self.daemon.name, exits)] if exits else []
        if self._metering and self.launch.spec.want_usage:
            summary = [each.replace(usage=self._metering.figures) for each in summary]
        notes = [Note(text, [self.daemon.name]) for text in self._notes]
        failures, reasons = merge_failures(self._failures.failures), self._failures.reasons()
        self._up(tree.Ended(*self._key, failures, summary, notes, reasons=reasons))
        self.output.finish()

    def _report_started(self) -> None:
        if not self._started:
            self._started = True
            self._up(tree.Started(*self._key))

    async def _clear_scratch(
        self, folder: str, shipped: dict[bytes, int], then: Callable[[], None]
    ) -> None:
        """The shepherd has done so, unless there was none or it was killed."""
        gone = False
        with suppress(TimeoutError, LimitError):
            async with asyncio.timeout(_TO_CLEAR):
                gone = await in_thread(scratch.clear, folder, shipped)
        if self._shipment and not gone:
            self._notes += self._shipment.report_kept(folder)
        then()

    def _stdin_stalled(self, rank: int) -> None:
        self.say(
            rank,
            f"pyrun: rank {rank} has left {SHARED_BACKLOG >> 20} MiB of its stdin unread, so the "
            "other ranks get no more. With --stdin all, each rank must read its stdin or close "
            "it.\n".encode(),
        )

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

    def _may_prompt(self, rank: int) -> bool:
        """Somebody watches, or may have to answer; or there is no other rank to cut in."""
        alone = self.launch.map.size == 1 and self.launch.parent is None
        return bool(self.launch.spec.terminal) or self._stdin.is_open(rank) or alone

    def _excuse_silence(self, interval: float) -> None:
        """Only helpers are left here. Their limit is the grace period, not --stall-timeout."""
        if not self.ended:
            self._printing()
            self.scope.call_later(interval, self._excuse_silence, interval)

    def _send_profile(self, rank: int, data: bytes) -> None:
        self._sink(tree.Output(*self._key, rank, tree.PROFILE, self.daemon.now(), data))

    def _emit(self, stream: Stream, data: bytes) -> None:
        self._failures.printed(self.ranks[stream.rank], stream, data)
        self._sink(tree.Output(*self._key, stream.rank, stream.number, self.daemon.now(), data))
