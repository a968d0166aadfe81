"""A sweep, as the `pyrun` command lives through it: progress, failures, and the summary."""

import os
import shlex
import signal
import time

from pyrun.launcher.display.failure_report import show_failure
from pyrun.launcher.display.messages import (
    STDERR,
    STDOUT,
    printable,
    say,
    show_error,
    terminal_width,
    write_stream,
    write_text,
)
from pyrun.launcher.invocation import Invocation
from pyrun.launcher.session.steering import TICKET, Steering
from pyrun.protocol import client, sweeps
from pyrun.protocol.cases import expand, fill_path, job_of
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.notices import Notice
from pyrun.protocol.phrases import sweep_summary
from pyrun.protocol.record import Record

_FULL_REPORTS = 3  # Further causes are only in the summary.
_BAR = 24


def list_commands(sweep: sweeps.Sweep) -> None:
    """For --dry-run: each case's name, and its command as a shell would take it."""
    lines = []
    for name, make in expand(sweep.tables):
        spec, words = job_of(sweep, case := make(), {}), list[str]()
        for app, given, placed in zip(spec.apps, sweep.spec.apps, spec.placement.apps, strict=True):
            words += [":"] * bool(words) + ["-n", str(placed.count)] * bool(placed.count)
            words += ["--wdir", app.cwd] * app.make_cwd
            changed = (n for n, text in given.env.items() if app.env[n] != text and n != "PWD")
            words += [word for name in changed for word in ("-x", f"{name}={app.env[name]}")]
            words += app.argv
        if sweep.output_dir:
            fill_path(sweep.output_dir, case, "--output-dir")
        lines.append(f"{name}: {printable(shlex.join(words))}\n")
        if len(lines) == 1000:
            write_stream(STDOUT, "".join(lines))
            lines.clear()
    write_stream(STDOUT, "".join(lines))


class SweepSession:
    def __init__(self, invocation: Invocation, channel: Channel, head: int | None) -> None:
        """`head` is the pid of a head that is ours alone."""
        assert invocation.sweep
        self._sweep, self._channel = invocation.sweep, channel
        whole = self._sweep.spec.replace(timeout=None)  # The time limit is each case's.
        self._steering = Steering(invocation, whole, channel, head)
        self._began = time.monotonic()
        self._reports = 0
        self._bar_shown = False

    def run(self) -> int:
        """Returns the exit status, or minus the signal that we are to end by."""
        self._steering.submit(sweeps.Begin(TICKET, self._sweep))
        summary = None
        while not isinstance(message := self._receive(), client.Finished):
            if isinstance(message, sweeps.Summary):
                summary = message
            else:
                self._show(message)
        self._make_room()
        journal = _shown(self._sweep.journal)
        ended = summary.progress.succeeded + summary.progress.failed if summary else 0
        if message.refusal:
            show_error(message.refusal.error())
        if summary and (ended or not message.refusal):
            say(sweep_summary(summary, shlex.quote(journal)))
        return self._steering.signals.interrupts.exit_status(message.result.status)

    def _receive(self) -> Record | None:
        steering = self._steering
        steering.watchdog.writing(False)
        try:
            message = self._channel.receive()
        except DisconnectedError as error:
            if steering.stuck:  # While it waits for a node, it would keep the journal.
                steering.signal_own_head(signal.SIGKILL)
            self._make_room()
            raise DisconnectedError(
                f"{error.message} It was stopped, was killed or does not answer.",
                "The journal has the cases that ended. To run the rest, add --resume.",
            ) from None
        finally:
            steering.watchdog.writing(True)
        steering.heard(message)
        return message

    def _show(self, message: Record | None) -> None:
        match message:
            case sweeps.Progress() if width := terminal_width(STDERR):
                self._bar_shown = True
                write_text(f"\r{self._bar(message)[: width - 1]}\x1b[K")
            case sweeps.CaseFailed(_, case, result, folder) if self._reports < _FULL_REPORTS:
                self._reports += 1
                self._make_room()
                say(
                    f"The case {case} failed."
                    + f" Its output is in {_shown(folder)}/" * bool(folder)
                )
                show_failure(result, self._sweep.spec.grace)
            case Notice(text):
                self._make_room()
                say(text)
            case client.Ready(refusal) if refusal:
                raise refusal.error()

    def _bar(self, progress: sweeps.Progress) -> str:
        ended = progress.succeeded + progress.failed
        filled = _BAR * ended // progress.total
        words = [f"{ended:,}/{progress.total:,}", f"{progress.running:,} running"]
        words += [f"{progress.failed:,} failed"] * bool(progress.failed)
        if fresh := ended - progress.earlier:
            left = round((time.monotonic() - self._began) / fresh * (progress.total - ended))
            words.append(f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02} left")
        return f"[{'#' * filled:-<{_BAR}}] {', '.join(words)}"

    def _make_room(self) -> None:
        if self._bar_shown:
            self._bar_shown = False
            write_text("\r\x1b[K")


def _shown(path: str) -> str:
    here = f"{os.environ.get('PWD', '')}/"
    return path.removeprefix(here) if here != "/" else path
