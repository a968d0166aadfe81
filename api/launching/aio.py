"""The asyncio forms of blocking.py. Cancelling a wait ends its job, before the wait is over."""

import asyncio
import concurrent.futures
import signal
from collections.abc import Callable, Generator, Mapping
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
from pyrun.launching.submission import Submission
from pyrun.protocol.errors import UsageError

T = TypeVar("T")


@overload
async def run(
    command: Command, *, text: Literal[True], **options: Unpack[RunKeywords]
) -> Result[str]: ...
@overload
async def run(
    command: Command, *, text: Literal[False] = False, **options: Unpack[RunKeywords]
) -> Result[bytes]: ...
async def run(command: Command, **options: Any) -> Result[Any]:
    """As `pyrun.run`."""
    return await _run_alone(dispatch.program(command, options, RunKeywords))


async def call(
    function: Callable[..., T], /, *args: Any, **options: Unpack[CallKeywords]
) -> list[T]:
    """As `pyrun.call`."""
    return await _run_alone(dispatch.function(function, args, {}, options, CallKeywords))


class Universe:
    """As `pyrun.Universe`. It starts when it is awaited, or entered with `async with`."""

    def __init__(self, *, name: str | None = None, **options: Unpack[UniverseKeywords]) -> None:
        self._name: Any = name
        self._options: Mapping[str, Any] | None = options  # None: it is running already.
        self._started: dispatch.Dispatcher | None = None

    @property
    def name(self) -> str:
        return self._dispatcher.name

    @overload
    def submit(
        self, command: Command, *, text: Literal[True], **options: Unpack[ProgramKeywords]
    ) -> asyncio.Future[Result[str]]: ...
    @overload
    def submit(
        self, command: Command, *, text: Literal[False] = False, **options: Unpack[ProgramKeywords]
    ) -> asyncio.Future[Result[bytes]]: ...
    def submit(self, command: Command, **options: Any) -> asyncio.Future[Result[Any]]:
        """Queue a program now. Cancelling the future ends the job."""
        work = dispatch.program(command, options, ProgramKeywords)
        return asyncio.wrap_future(self._dispatcher.submit(work).future)

    @overload
    async def run(
        self, command: Command, *, text: Literal[True], **options: Unpack[ProgramKeywords]
    ) -> Result[str]: ...
    @overload
    async def run(
        self, command: Command, *, text: Literal[False] = False, **options: Unpack[ProgramKeywords]
    ) -> Result[bytes]: ...
    async def run(self, command: Command, **options: Any) -> Result[Any]:
        work = dispatch.program(command, options, ProgramKeywords)
        return await _wait(self._dispatcher.submit(work))

    async def call(
        self, function: Callable[..., T], /, *args: Any, **options: Unpack[JobKeywords]
    ) -> list[T]:
        work = dispatch.function(function, args, {}, options, JobKeywords)
        return await _wait(self._dispatcher.submit(work))

    def executor(self, **options: Unpack[JobKeywords]) -> Executor:
        """For `loop.run_in_executor`."""
        return Executor(self._dispatcher, options)

    async def close(self, *, cancel: bool = False) -> None:
        if self._started:
            connection = self._started.connection
            connection.close(cancel)
            try:
                await _over(connection.gone)
            except asyncio.CancelledError:
                connection.hang_up()
                raise

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._options is None:
            if not self._started:
                self._started = await asyncio.to_thread(dispatch.Dispatcher.connect, self._name)
            return self
        self._started = self._started or dispatch.Dispatcher.create(self._name, self._options)
        try:
            await _over(self._started.connection.ready)
            self._started.connection.ready.result()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self.close(cancel=kind is not None)

    @property
    def _dispatcher(self) -> dispatch.Dispatcher:
        if not self._started:
            raise UsageError("The Universe has not started.", "Await it, or use `async with`.")
        return self._started


def connect(name: Path | None = None) -> Universe:
    """As `pyrun.connect`: await it, or enter it with `async with`."""
    universe = Universe()
    universe._name, universe._options = name, None
    return universe


async def _run_alone(work: dispatch.Work[T]) -> T:
    connection = dispatch.start_alone(work)
    try:
        return await _wait(work.submission)
    finally:
        connection.hang_up()
        await _over(connection.gone)


async def _wait(submission: Submission[T]) -> T:
    try:
        await _over(submission.future)
    except asyncio.CancelledError:
        submission.interrupt(signal.SIGTERM)
        try:
            await _over(submission.future)
        except asyncio.CancelledError:
            submission.interrupt(signal.SIGKILL)
        raise
    if submission.future.cancelled():  # By `close`.
        raise asyncio.CancelledError
    return submission.future.result()


async def _over(future: concurrent.futures.Future[Any]) -> None:
    """Wait for a future. Unlike `wrap_future`, this neither cancels it nor takes its exception."""
    loop, over = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        try:
            loop.call_soon_threadsafe(over.set)
        except RuntimeError:
            pass  # The loop has been closed.

    future.add_done_callback(wake)
    await over.wait()
