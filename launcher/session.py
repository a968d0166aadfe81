"""One job, as the `pyrun` command lives through it: submit it, then show what comes back."""

import os
import signal
import time

from pyrun.launcher.invocation import Invocation
from pyrun.launcher.messages import STDERR, say, show_error, write_text
from pyrun.launcher.output import Files, Screen, WriteError
from pyrun.launcher.signals import SignalRelay
from pyrun.launcher.stdin import StdinPump
from pyrun.protocol import client
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import REFUSED, DisconnectedError
from pyrun.protocol.record import Record
from pyrun.protocol.report import JobResult
from pyrun.protocol.tree import CREDIT_STEP, OUTPUT_COST

_TICKET = 1


class Session:
    def __init__(self, invocation: Invocation, channel: Channel) -> None:
        self._spec, self._display = invocation.spec, invocation.display
        self._channel = channel
        self._screen = Screen(self._display)
        self._files = Files(self._display.output_dir) if self._display.output_dir else None
        self._stdin = StdinPump(lambda data: channel.send(client.Input(_TICKET, data)))
        self._signals = SignalRelay(_TICKET, self._spec.grace, channel.send)
        self._family: dict[int, int] = {}  # Its jobs, numbered from 1 as in Open MPI's tags.
        self._owed: dict[int, int] = {}
        self._lost_output: WriteError | BrokenPipeError | None = None
        self._began = time.time()
        self._progress_shown = False

    def run(self) -> int:
        """Returns the exit status, or minus the signal that we are to end by."""
        self._send(client.Submit(_TICKET, self._spec))
        self._signals.start()
        while True:
            try:
                message = self._channel.receive()
            except DisconnectedError as error:
                self._make_room()
                raise DisconnectedError(
                    f"{error.message} It was killed or has crashed, which ends the job."
                ) from None
            self._signals.writing_since = time.monotonic()
            if isinstance(message, client.Finished):
                return self._finish(message)
            try:
                self._show(message)
            except (WriteError, BrokenPipeError) as error:
                self._lost_output = error
                self._send(client.Interrupt(_TICKET, int(signal.SIGTERM)))
            self._signals.writing_since = None

    def _send(self, message: Record) -> None:
        try:
            self._channel.send(message)
        except DisconnectedError:
            pass  # The head's last words, if it had any, are still to be read.

    def _show(self, message: Record | None) -> None:
        match message:
            case client.Printed():
                self._print(message)
            case client.InputWanted():
                self._stdin.want()
            case client.Launched(_, job, _, job_map):
                number = self._family.setdefault(job, len(self._family) + 1)
                if self._files and not self._lost_output:
                    self._files.begin(number, job_map.size)
            case client.Mapped():
                from pyrun.launcher.mapped import show_mapped

                show_mapped(message, self._spec.placement, self._display)
            case client.Ready(refusal):
                self._make_room()
                if refusal:
                    raise refusal.error()
            case client.Starting(up, total) if os.isatty(STDERR) and not self._display.verbose:
                self._progress_shown = True
                write_text(f"\rpyrun: starting daemons: {up} of {total} are up")
            case client.Queued(_, job, needed, free, ahead):
                behind = f", and {ahead} more ahead of it" if ahead else ""
                say(f"Job {job} is waiting: it has {needed} ranks, with {free} slots free{behind}.")
            case client.Step(when, text):
                self._make_room()
                say(f"{when - self._began:7.3f} s  {text}")
            case client.Restarting(_, result):
                from pyrun.launcher.failure_report import show_failure

                self._make_room()
                _show_stacks(result)
                show_failure(result)
                say(f"Restarting the job ({result.restarts + 1} of {self._spec.max_restarts}).")

    def _print(self, printed: client.Printed) -> None:
        job = printed.job
        self._owed[job] = owed = self._owed.get(job, 0) + len(printed.data) + OUTPUT_COST
        if owed >= CREDIT_STEP:
            self._send(client.Written(_TICKET, job, self._owed.pop(job)))
        if not self._lost_output:
            if self._files:
                self._files.write(printed, self._family[job])
            self._screen.write(printed, self._family[job])

    def _make_room(self) -> None:
        if self._progress_shown:
            self._progress_shown = False
            write_text("\r\x1b[K")
        self._screen.make_room()

    def _finish(self, finished: client.Finished) -> int:
        result = finished.result
        if isinstance(self._lost_output, BrokenPipeError):
            return 128 + signal.SIGPIPE  # As with any program before `| head`.
        if self._lost_output or result.failures:
            self._make_room()
        if self._lost_output:
            show_error(self._lost_output)
            return REFUSED
        if finished.refusal:
            show_error(finished.refusal.error())
        elif result.failures:
            from pyrun.launcher.failure_report import show_failure

            _show_stacks(result)
            show_failure(result)
        if self._signals.ctrl_c and result.status == 128 + signal.SIGINT:
            return -signal.SIGINT  # A shell takes an exit to mean "handled", and loops on.
        return result.status


def _show_stacks(result: JobResult) -> None:
    if result.stacks:
        from pyrun.launcher.stack_report import show_stacks

        show_stacks(result)
