"""What the services that keep things for ranks need to know of them: that they live, or have gone.

Exits reach the head only as a job's summary. So a rank that owns something is watched by a call to
its node, and the others cost nothing.
"""

from collections.abc import Callable, Mapping

from pyrun.orted.head.events import JobInfo
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.rank import AwaitExit


def job_of(jobs: Mapping[int, JobInfo], call: Incoming) -> JobInfo | None:
    """None for a client. A call from a job that has ended is refused: what it made would stay."""
    if call.job is None:
        return None
    job = jobs.get(call.job)
    if job is None or job.map is None or job.state == "ended":
        raise DisconnectedError(f"Job {call.job} has ended.")
    return job


class ExitWatch:
    def __init__(
        self, exchange: Exchange, jobs: Mapping[int, JobInfo], on_exit: Callable[[int, int], None]
    ) -> None:
        self._exchange, self._jobs = exchange, jobs
        self._on_exit = on_exit
        self._watched: dict[int, dict[int, Callable[[], None]]] = {}

    def watch(self, call: Incoming) -> None:
        """Has `on_exit` called with the caller's job and rank, unless `forget` comes first."""
        job, rank = job_of(self._jobs, call), call.rank
        if not job or not job.map or rank is None or rank in self._watched.get(job.id, ()):
            return

        def exited(_: object) -> None:  # A refusal too: then its node is gone.
            del self._watched[job.id][rank]
            self._on_exit(job.id, rank)

        cancel = self._exchange.start(job.map.host_of(rank), AwaitExit(job.id, rank), exited)
        self._watched.setdefault(job.id, {})[rank] = cancel

    def forget(self, job: int) -> None:
        for cancel in self._watched.pop(job, {}).values():
            cancel()
