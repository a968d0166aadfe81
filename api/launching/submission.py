"""One job as a Python caller has it: its future, its input and output, and its result."""

import codecs
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, TextIO, TypeVar

from pyrun.client.arguments import integer
from pyrun.client.request import directory_if_any
from pyrun.client.tracker import JobTracker
from pyrun.launching.results import Piece, Result, build_result
from pyrun.protocol import client
from pyrun.protocol.errors import DisconnectedError, UsageError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.phrases import note_text
from pyrun.protocol.record import Record
from pyrun.protocol.tree import STDERR, STDOUT

if TYPE_CHECKING:
    from pyrun.client.transfers import Transfers

T = TypeVar("T")


class Job(Future[T]):
    """The future of a job's result. Unlike other futures, it can be cancelled while it runs."""

    def __init__(self) -> None:
        super().__init__()
        self._ticket = 0
        self._send: Callable[[Record], None] = lambda _: None
        self._launched = False

    def cancel(self) -> bool:
        """End the job, with SIGTERM and after its grace period SIGKILL, unless it is over.

        `concurrent.futures.wait` returns it once its processes are gone.
        """
        if cancelled := super().cancel():
            self._tell(client.Interrupt(self._ticket, int(signal.SIGTERM)))
        return cancelled

    def running(self) -> bool:
        """Whether it has left the queue, and is neither over nor cancelled."""
        return self._launched and not self.done()

    def send_signal(self, number: int) -> None:
        """Send a signal to the ranks. Until they run, SIGINT, SIGTERM and SIGKILL end the job."""
        self._tell(client.Forward(self._ticket, integer("signal", number, 1, signal.NSIG - 1)))

    def _disown(self) -> None:
        """In a forked child, where no thread will ever end the job, or release its lock."""
        self._condition = threading.Condition()
        self._done_callbacks: list[Callable[[Future[T]], object]] = []
        self._waiters = []
        self._send = lambda _: None
        if not self.done():
            self.set_exception(
                UsageError(
                    "This job belongs to the process that this one was forked from.",
                    "Wait for it there, or submit another by pyrun.connect(universe.name).",
                )
            )

    def _tell(self, message: Record) -> None:
        try:
            self._send(message)
        except DisconnectedError:
            pass  # The reader of the connection is about to say so.


class Submission(Generic[T]):
    """Takes in what the head says of one ticket. A subclass says what its future's value is."""

    def __init__(self, args: list[str], given: Mapping[str, Any]) -> None:
        self.future: Job[T] = Job()
        self._args = args
        self._text = bool(given.get("text"))
        self._input = _input_bytes(given.get("input", b""))
        if given.get("max_restarts") and not isinstance(self._input.obj, bytes):
            self._input = memoryview(bytes(self._input))  # The caller may change its buffer.
        self._captured: list[Piece] | None = [] if given.get("capture_output") else None
        self._streams = {STDOUT: sys.stdout, STDERR: sys.stderr}
        self._decoders: dict[tuple[int, int, int], codecs.IncrementalDecoder] = {}
        self._error: Exception | None = None
        self._transfers: Transfers | None = None

    def complete(self, spec: JobSpec) -> JobSpec:
        """The request, with what depends on where the output goes."""
        spec = self._take_over_files(spec) if spec.shipping and not self._transfers else spec
        if self._captured is None:
            try:
                columns, rows = os.get_terminal_size(self._streams[STDOUT].fileno())
                return spec.replace(terminal=(rows, columns))
            except (OSError, ValueError, AttributeError):
                pass
        return spec

    def _take_over_files(self, spec: JobSpec) -> JobSpec:
        from pyrun.client.transfers import Transfers

        self._transfers = Transfers(spec, directory_if_any(os.environ))
        return self._transfers.spec

    def attach(self, ticket: int, send: Callable[[Record], None]) -> None:
        self._tracker = JobTracker(ticket)
        self.future._ticket, self.future._send = ticket, send

    def interrupt(self, number: int) -> None:
        self.future._tell(client.Interrupt(self.future._ticket, int(number)))

    def receive(self, message: client.TicketMessage) -> None:
        """Any message but Finished."""
        tracker = self._tracker
        try:
            tracker.feed(message)
            if self._transfers:
                self._transfers.feed(message, self.future._tell)
            while tracker.wants_input:
                start = tracker.input_position
                tracker.give_input(bytes(self._input[start : start + client.STDIN_CHUNK]))
            for reply in tracker.take_replies():
                self.future._tell(reply)
            if isinstance(message, client.Printed) and not self._error:
                self._take(message)
            elif isinstance(message, client.Launched):
                self.future._launched = True
            elif isinstance(message, client.Restarting):
                self._restart()
        except Exception as error:  # Such as a closed sys.stdout: output would be lost.
            self._error = error
            self.interrupt(signal.SIGTERM)

    def finish(self, outcome: client.Finished | Exception) -> None:
        if self._transfers:
            self._transfers.close()
            for note in self._transfers.whereabouts() if isinstance(outcome, Exception) else ():
                say(note_text(note))
        if isinstance(outcome, client.Finished):
            self._tracker.feed(outcome)
            for result, _ in self._tracker.attempts:
                for note in result.notes:
                    say(note_text(note))
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            if isinstance(outcome, Exception):
                raise outcome
            if error := self._error or (outcome.refusal and outcome.refusal.error()):
                raise error
            attempts = self._tracker.attempts
            value = self._value(build_result(self._args, attempts, self._captured, self._text))
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(value)

    def _value(self, result: Result[Any]) -> T:
        raise NotImplementedError

    def _restart(self) -> None:
        """Drop what holds for one attempt only."""

    def _take(self, printed: client.Printed) -> None:
        if self._captured is not None:
            self._captured.append((printed.job, printed.rank, printed.stream, printed.data))
        elif (stream := self._streams[printed.stream]) is not None:
            self._write(stream, printed)

    def _write(self, stream: TextIO, printed: client.Printed) -> None:
        if hasattr(stream, "buffer"):
            stream.flush()
            stream.buffer.write(printed.data)
        else:  # A notebook's cell, or a StringIO. A piece may end inside a character.
            source = printed.job, printed.rank, printed.stream
            if source not in self._decoders:
                self._decoders[source] = codecs.getincrementaldecoder("utf-8")("replace")
            stream.write(self._decoders[source].decode(printed.data))
        stream.flush()


class ProgramSubmission(Submission[Result[Any]]):
    def __init__(self, args: list[str], given: Mapping[str, Any]) -> None:
        super().__init__(args, given)
        self._check = bool(given.get("check"))

    def _value(self, result: Result[Any]) -> Result[Any]:
        if self._check:
            result.check_returncode()
        return result


def say(text: str) -> None:
    """pyrun's own words go to stderr even if the ranks' are captured, as a warning would."""
    try:
        print(f"pyrun: {text}", file=sys.stderr, flush=True)
    except (OSError, ValueError):
        pass  # It is closed.


def _input_bytes(data: Any) -> memoryview:
    try:
        return memoryview(data.encode() if isinstance(data, str) else data).cast("B")
    except UnicodeError:
        raise UsageError("The input holds half a surrogate pair.", "Give it as bytes.") from None
    except TypeError:
        raise UsageError(
            f"The input must be str or bytes, not {data!r:.80}.", "Read a file's content first."
        ) from None
