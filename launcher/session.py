"""One job, as the `pyrun` command lives through it: submit it, then show what comes back."""

import _socket
import os
import signal
import threading
import time
from typing import TYPE_CHECKING

from pyrun.client.tracker import JobTracker
from pyrun.launcher.display.messages import STDERR, WriteError, say, show_error, write_text
from pyrun.launcher.display.output import Screen
from pyrun.launcher.invocation import Invocation
from pyrun.launcher.signals import SignalForwarder
from pyrun.launcher.stdin import StdinPump
from pyrun.launcher.watchdog import PATIENCE, Diagnosis, Watchdog
from pyrun.protocol import client
from pyrun.protocol.calls import Reply
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import REFUSED, TIMED_OUT, DisconnectedError, PyrunError
from pyrun.protocol.job import STDIN_NONE
from pyrun.protocol.notices import Notice
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, FailureKind, JobResult

if TYPE_CHECKING:
    from pyrun.launcher.display.output_dir import Files
    from pyrun.launcher.replay import Replay

_TICKET = 1


class CommandSession:
    def __init__(self, invocation: Invocation, channel: Channel, head: int | None = None) -> None:
        """`head` is the pid of a head that is ours alone."""
        self._spec, self._display = invocation.spec, invocation.display
        self._channel, self._head, self._universe = channel, head, invocation.universe
        self._submitted = threading.Event()
        self._tracker = JobTracker(_TICKET)
        self._tracking = threading.Lock()  # The thread that reads stdin uses the tracker too.
        self.attempts = self._tracker.attempts
        self._screen = Screen(self._display)
        if self._display.collate:
            from pyrun.launcher.display.collation import CollatingScreen

            self._screen = CollatingScreen(self._display)
        self._files = _files(self._display.output_dir) if self._display.output_dir else None
        self._stdin = StdinPump(self._track)
        replayed = self._spec.max_restarts and self._spec.stdin != STDIN_NONE
        self._replay = _replay(self._stdin) if replayed else None
        self._lost_input: PyrunError | None = None
        self._watchdog = Watchdog(self._spec, own_head=head is not None)
        self._stuck: Diagnosis | None = None
        self._signals = SignalForwarder(_TICKET, self._watchdog, self._steer, self._on_stuck)
        self._family: dict[int, int] = {}  # Its jobs, numbered from 1 as in Open MPI's tags.
        self._lost_output: WriteError | BrokenPipeError | None = None
        self._began = time.time()
        self._progress_shown = False

    @property
    def leaves_head(self) -> bool:
        """Whether the head still waits for a node, which we are not to wait for too."""
        return self._stuck == "node"

    def run(self) -> int:
        """Returns the exit status, or minus the signal that we are to end by."""
        try:
            return self._follow()
        finally:
            self._close_files()

    def _follow(self) -> int:
        self._signals.start()
        self._send(client.Submit(_TICKET, self._spec))
        self._submitted.set()
        while True:
            try:
                message = self._channel.receive(self._screen.patience())
            except DisconnectedError as error:
                self._watchdog.writing(True)
                self._flush()
                self._make_room()
                if self._stuck:
                    return self._give_up()
                raise DisconnectedError(
                    f"{error.message} It was stopped, was killed or has crashed, which ends the "
                    "job. Some output may be missing."
                ) from None
            if message is not None:
                self._watchdog.heard(news=not isinstance(message, Reply))
            self._track(message)
            self._watchdog.writing(True)
            if isinstance(message, client.Finished):
                return self._finish(message)
            try:
                self._show(message)
            except (WriteError, BrokenPipeError) as error:
                self._lose_output(error)
            self._watchdog.writing(False)

    def _send(self, message: Record) -> None:
        try:
            self._channel.send(message)
        except DisconnectedError:
            pass  # The head's last words, if it had any, are still to be read.

    def _steer(self, message: Record) -> None:
        self._submitted.wait()
        self._send(message)

    def _on_stuck(self, diagnosis: Diagnosis) -> None:
        """In the thread for signals. Hanging up wakes the main one, unless it is writing."""
        if self._head and diagnosis != "node":
            try:  # The shepherds of a head that is killed kill its ranks.
                os.kill(self._head, signal.SIGKILL if diagnosis == "head" else signal.SIGCONT)
            except ProcessLookupError:
                pass
        if diagnosis == "output":
            os._exit(128 + (self._signals.first or 0))  # The head sees our link close.
        if diagnosis != "quiet" and not self._stuck:
            self._stuck = diagnosis
            self._channel.connection.shutdown(_socket.SHUT_RDWR)

    def _track(self, message: Record | None = None) -> None:
        """Take in the head's message, if there is one, and send what the head is owed."""
        with self._tracking:
            self._tracker.feed(message)
            try:
                if self._replay and isinstance(message, client.Restarting):
                    self._replay.check()
                self._give_input()
            except PyrunError as error:  # The attempt is killed, and never sees the input end.
                self._lost_input = self._lost_input or error
                self._send(client.Interrupt(_TICKET, int(signal.SIGKILL)))
            for reply in self._tracker.take_replies():
                self._send(reply)

    def _give_input(self) -> None:
        while self._tracker.wants_input and not self._lost_input:
            position = self._tracker.input_position
            piece = self._replay.piece_at(position) if self._replay else self._stdin.take()
            if piece is None:
                return
            self._tracker.give_input(piece)

    def _show(self, message: Record | None) -> None:
        match message:
            case client.Printed():
                self._print(message)
            case None:
                self._flush()
            case client.Launched():
                self._launched(message)
            case client.Mapped():
                from pyrun.launcher.display.mapped import show_mapped

                show_mapped(message, self._display)
            case client.Ready(refusal):
                self._make_room()
                if refusal:
                    raise refusal.error()
            case client.Starting(up, total) if os.isatty(STDERR) and not self._display.verbose:
                self._progress_shown = True
                write_text(f"\rpyrun: starting daemons: {up} of {total} are up")
            case client.Queued(_, job, needed, free, ahead):
                from pyrun.protocol.phrases import counted

                behind = f", and {ahead} more ahead of it" if ahead else ""
                ranks, slots = counted(needed, "rank"), counted(free, "slot")
                say(f"Job {job} is waiting: it has {ranks}, with {slots} free{behind}.")
            case Notice(text):
                self._flush()
                self._make_room()
                say(text)
            case client.Step(when, text):
                self._make_room()
                say(f"{when - self._began:7.3f} s  {text}")
            case client.Restarting(_, result):
                from pyrun.launcher.display.failure_report import show_failure

                self._show_notes(result)
                self._make_room()
                _show_stacks(result)
                show_failure(result, self._spec.grace)

    def _launched(self, launched: client.Launched) -> None:
        job, job_map = launched.job, launched.map
        self._watchdog.launched()
        number = self._family.setdefault(job, len(self._family) + 1)
        self._screen.begin(number, job_map)
        restart = f"Restart {len(self.attempts)} of {self._spec.max_restarts}" * bool(self.attempts)
        if self._lost_input:
            restart = ""
        elif number == 1 and restart:
            from pyrun.protocol.phrases import counted, name_hosts

            where = f"{counted(job_map.size, 'rank')} on {name_hosts(job_map.hosts)}"
            say(f"{restart}, with {where}.")
        elif number == 1 and not any(map(self._display.shows, range(job_map.size))):
            say(f"--output-ranks hides all output: the last rank is {job_map.size - 1}.")
        if self._files and not self._lost_output:
            self._files.begin(number, job_map.size, restart if number == 1 else "")

    def _close_files(self) -> None:
        files, self._files = self._files, None
        if files:
            first = self.attempts[0][0].failures if self.attempts else []
            try:
                files.finish(started=not first or first[0].kind != "start")
            except WriteError as error:
                self._lost_output = self._lost_output or error
            files.tell_of_repairs(self._make_room)

    def _show_notes(self, result: JobResult) -> None:
        self._flush()
        for note in result.notes:
            from pyrun.protocol.phrases import note_text

            self._make_room()
            say(note_text(note))

    def _flush(self) -> None:
        try:
            self._screen.flush()
        except (WriteError, BrokenPipeError) as error:
            self._lose_output(error)

    def _lose_output(self, error: WriteError | BrokenPipeError) -> None:
        self._lost_output = self._lost_output or error
        self._send(client.Interrupt(_TICKET, int(signal.SIGTERM)))

    def _print(self, printed: client.Printed) -> None:
        if not self._lost_output:
            if self._files:
                self._files.write(printed, self._family[printed.job])
            self._screen.write(printed, self._family[printed.job])

    def _make_room(self) -> None:
        if self._progress_shown:
            self._progress_shown = False
            write_text("\r\x1b[K")
        self._screen.make_room()

    def _finish(self, finished: client.Finished) -> int:
        self._show_notes(finished.result)
        self._close_files()
        result = self._with_our_failures(finished.result)
        self.attempts[-1] = result, self.attempts[-1][1]
        if isinstance(self._lost_output, BrokenPipeError):
            return 128 + signal.SIGPIPE  # As with any program before `| head`.
        if self._lost_output or result.failures:
            self._make_room()
        if error := self._lost_output or self._lost_input:
            show_error(error)
            return REFUSED
        if finished.refusal:
            show_error(finished.refusal.error())
        elif result.failures:
            from pyrun.launcher.display.failure_report import show_failure

            _show_stacks(result)
            show_failure(result, self._spec.grace)
        return self._exit_status(result.status)

    def _with_our_failures(self, result: JobResult) -> JobResult:
        """The head takes it for an interrupt when we end the job for lack of input or output."""
        if self._lost_input:
            cause = _failure("refused", self._lost_input, result.ended, result.job)
            return result.replace(status=REFUSED, failures=[cause])
        if not self._lost_output:
            return result
        status, error = REFUSED, self._lost_output
        if isinstance(error, BrokenPipeError):
            status, error = 128 + signal.SIGPIPE, WriteError("The reader of the output is gone.")
        cause = _failure("output", error, result.ended, result.job).replace(status=status)
        others = []
        for each in result.failures:
            if each.kind == "interrupt" and not (self._signals.first or each.detail or each.hosts):
                cause = cause.replace(time=each.time)
            else:
                others.append(each)
        return result.replace(status=status, failures=[cause, *others])

    def _give_up(self) -> int:
        """End with a result of our own, since the head's will not come."""
        now, maps, job = time.time(), self._tracker.maps, next(iter(self._family), 0)
        if number := self._signals.first:
            cause = Failure("interrupt", 128 + number, now, job, signal=number)
        else:
            detail = f"The job passed its time limit of {self._spec.timeout:g} s."
            cause = Failure("timeout", TIMED_OUT, now, job, detail=detail)
        error = self._why_stuck()
        hosts = list(dict.fromkeys(host for each in maps.values() for host in each.hosts))
        loss = _failure("node", error, now, job).replace(hosts=hosts)
        size = maps[job].size if job in maps else 0
        self._tracker.end_attempt(
            JobResult(job, cause.status, size, [cause, loss], started=self._began, ended=now)
        )
        say(f"{cause.detail} {error.message}\n{error.remedy}".strip())
        return self._exit_status(cause.status)

    def _why_stuck(self) -> PyrunError:
        if self._stuck == "node":
            return PyrunError(
                f"The job has not ended {PATIENCE:g} s after SIGKILL, and pyrun waits no longer: "
                "a node does not answer, or a rank cannot be killed.",
                "Ranks may be left there until it recovers. `pyorted ps` shows the job meanwhile.",
            )
        silent = f"There is no answer from {self._channel.peer}"
        if self._head:
            return PyrunError(
                f"{silent}, so pyrun has killed it, and with it the ranks.",
                "Look for what stopped it, or for a host that is out of memory.",
            )
        return PyrunError(
            f"{silent}. The ranks may run on until it answers again.",
            f"If it hangs, kill it with `pyorted stop --force {self._universe}`.",
        )

    def _exit_status(self, status: int) -> int:
        if self._signals.ctrl_c and status == 128 + signal.SIGINT:
            return -signal.SIGINT  # A shell takes an exit to mean "handled", and loops on.
        return status


def _failure(kind: FailureKind, error: PyrunError, when: float, job: int) -> Failure:
    return Failure(kind, REFUSED, when, job, detail=error.message, remedy=error.remedy)


def _files(folder: str) -> "Files":
    from pyrun.launcher.display.output_dir import Files

    return Files(folder)


def _replay(pump: StdinPump) -> "Replay":
    from pyrun.launcher.replay import Replay

    return Replay(pump)


def _show_stacks(result: JobResult) -> None:
    if result.stacks:
        from pyrun.launcher.display.stack_report import show_stacks

        show_stacks(result)
