"""The measuring of a job on one node, for --summary, --report and --profile-to."""

import os
from collections.abc import Callable

from pyrun.orted.diagnose.metering.watch import UsageWatch, harmless_scope
from pyrun.orted.diagnose.observed import ObservedJob
from pyrun.orted.system.scope import Scope
from pyrun.protocol.frames import pack
from pyrun.protocol.usage import NodeFigures


class Metering:
    """To its job it is one more dialect."""

    def __init__(
        self,
        job: ObservedJob,
        clock: Callable[[], float],
        scope: Scope,
        send_profile: Callable[[int, bytes], None] | None,
    ) -> None:
        """`send_profile` takes a rank and its packed RankProfile. Without it none is taken."""
        self.figures: NodeFigures | None = None
        self._scope, self._send_profile = scope, send_profile
        self._profiler = None
        if send_profile:
            from pyrun.orted.diagnose.metering.profiler import Profiler

            command = job.command
            path = command.apps[0].env.get("PATH") or command.env.get("PATH", os.defpath)
            self._profiler = Profiler(path, len(job.ranks), harmless_scope())
        self._watch = UsageWatch(job, clock, self._profiler)
        self._closed = False

    def attach(self, _rank: object, variables: dict[str, str]) -> None:
        if self._profiler:  # Under Yama, the rank's hook must let our py-spy read it.
            variables["PYRUN_PROFILER"] = str(os.getpid())

    def rank_ended(self, _rank: object) -> None:
        """The next sample sees that."""

    def finish(self, notes: list[str], then: Callable[[], None]) -> None:
        """No process is left. What the user must know is added to `notes`."""

        async def gather() -> None:
            self.figures = await self._watch.finish()
            profiles = await self._profiler.finish() if self._profiler else {}
            if self._closed:
                return
            if self._profiler and self._send_profile:
                notes.extend(sorted(self._profiler.notes))
                for rank, profile in profiles.items():
                    self._send_profile(rank, pack(profile))
            then()

        self._scope.create_task(gather())

    def close(self) -> None:
        self._closed = True
        self._watch.close()
        if self._profiler:
            self._profiler.close()
