"""Starting jobs from Python, and waiting for them: `run`, `call`, `Universe` and `connect`."""

import signal
from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from pyrun.launching import dispatch
from pyrun.launching.executor import Executor
from pyrun.launching.keywords import (
    CallKeywords,
    Command,
    JobKeywords,
    Path,
    ProgramKeywords,
    RunKeywords,
    UniverseKeywords,
)
from pyrun.launching.results import Result
from pyrun.launching.submission import Job, Submission

T = TypeVar("T")


@overload
def run(
    command: Command, *, text: Literal[True], **options: Unpack[RunKeywords]
) -> Result[str]: ...
@overload
def run(
    command: Command, *, text: Literal[False] = False, **options: Unpack[RunKeywords]
) -> Result[bytes]: ...
def run(command: Command, **options: Any) -> Result[Any]:
    """Run a program as the pyrun command would, in a universe of its own, and say how it ended."""
    return _run_alone(dispatch.program(command, options, RunKeywords))


def call(function: Callable[..., T], /, *args: Any, **options: Unpack[CallKeywords]) -> list[T]:
    """Call `function(*args)` in each rank of a job, and return their values in rank order.

    Raises the exception of the first rank to fail, with its traceback there as the cause, or
    JobError if the job failed in another way.
    """
    return _run_alone(dispatch.function(function, args, {}, options, CallKeywords))


class Universe:
    """Daemons that stay up for many jobs. Any thread may use it, and it ends with this process.

    Leaving a `with` block waits for its jobs, or cancels them if an exception is the reason.
    """

    def __init__(self, *, name: str | None = None, **options: Unpack[UniverseKeywords]) -> None:
        self._dispatcher = dispatch.Dispatcher.create(name, options)
        try:
            self._dispatcher.connection.ready.result()
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        """What `pyrun --universe`, `pyorted` and `connect` know it by."""
        return self._dispatcher.name

    @overload
    def submit(
        self, command: Command, *, text: Literal[True], **options: Unpack[ProgramKeywords]
    ) -> Job[Result[str]]: ...
    @overload
    def submit(
        self, command: Command, *, text: Literal[False] = False, **options: Unpack[ProgramKeywords]
    ) -> Job[Result[bytes]]: ...
    def submit(self, command: Command, **options: Any) -> Job[Result[Any]]:
        """Queue a program, and return the future of its result."""
        return self._dispatcher.submit(dispatch.program(command, options, ProgramKeywords)).future

    @overload
    def run(
        self, command: Command, *, text: Literal[True], **options: Unpack[ProgramKeywords]
    ) -> Result[str]: ...
    @overload
    def run(
        self, command: Command, *, text: Literal[False] = False, **options: Unpack[ProgramKeywords]
    ) -> Result[bytes]: ...
    def run(self, command: Command, **options: Any) -> Result[Any]:
        """As `pyrun.run`, in this universe."""
        return _wait(self._dispatcher.submit(dispatch.program(command, options, ProgramKeywords)))

    def call(
        self, function: Callable[..., T], /, *args: Any, **options: Unpack[JobKeywords]
    ) -> list[T]:
        """As `pyrun.call`, in this universe."""
        work = dispatch.function(function, args, {}, options, JobKeywords)
        return _wait(self._dispatcher.submit(work))

    def executor(self, **options: Unpack[JobKeywords]) -> Executor:
        """An executor that makes each of its tasks a `call` with these options."""
        return Executor(self._dispatcher, options)

    def close(self, *, cancel: bool = False) -> None:
        """Wait for the jobs, or cancel them; then stop the universe, if this object started it."""
        connection = self._dispatcher.connection
        connection.close(cancel)
        try:
            connection.gone.result()
        except BaseException:
            connection.hang_up()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None)

    def __repr__(self) -> str:
        return f"<pyrun.Universe {self.name}>"


def connect(name: Path | None = None) -> Universe:
    """A running universe, by its name or its contact file; by default, PYRUN_UNIVERSE.

    Closing it leaves the universe running.
    """
    universe = Universe.__new__(Universe)
    universe._dispatcher = dispatch.Dispatcher.connect(name)
    return universe


def _run_alone(work: dispatch.Work[T]) -> T:
    connection = dispatch.start_alone(work)
    try:
        return _wait(work.submission)
    finally:
        connection.hang_up()
        connection.gone.result()


def _wait(submission: Submission[T]) -> T:
    """If the wait is broken off, the job ends first: as with the command, twice kills at once."""
    future = submission.future
    try:
        future.exception()
    except BaseException as error:
        submission.interrupt(
            signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM
        )
        try:
            future.exception()
        except KeyboardInterrupt:
            submission.interrupt(signal.SIGKILL)
        raise
    return future.result()
