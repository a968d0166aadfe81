"""A universe as a `concurrent.futures.Executor`, each of whose tasks is a job."""

import concurrent.futures
import threading
from collections.abc import Callable, Mapping
from typing import Any

from pyrun.launching import dispatch, keywords
from pyrun.launching.submission import Job


class Executor(concurrent.futures.Executor):
    """The result of each task is a list: the function's return value in each rank."""

    def __init__(self, dispatcher: dispatch.Dispatcher, named: Mapping[str, Any]) -> None:
        self._dispatcher = dispatcher
        self._given = keywords.checked(named, keywords.JobKeywords)
        self._jobs: dict[concurrent.futures.Future[Any], None] = {}  # A set, in order.
        self._lock = threading.Lock()
        self._shut_down = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job[Any]:
        if self._shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        work = dispatch.function(fn, args, kwargs, self._given, keywords.JobKeywords)
        job = self._dispatcher.submit(work).future
        with self._lock:
            self._jobs[job] = None
        job.add_done_callback(self._forget)
        return job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. `cancel_futures` cancels those that are still queued."""
        with self._lock:
            self._shut_down = True
            jobs = list(self._jobs)
        if cancel_futures:
            for job in reversed(jobs):  # Or the end of each would start the next.
                if not job.running():
                    job.cancel()
        if wait:
            concurrent.futures.wait(jobs)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:  # As when a Universe's block is left: Ctrl-C must not wait for the whole queue.
            with self._lock:
                jobs = list(self._jobs)
            for job in reversed(jobs):
                job.cancel()
        self.shutdown()

    def _forget(self, job: concurrent.futures.Future[Any]) -> None:
        with self._lock:
            del self._jobs[job]
