"""A process has one tracer at a time, so that of --backtrace makes room for a debugger."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from pyrun.orted.inside.descendants import send_signal
from pyrun.orted.system import procfs

_TO_STEP_ASIDE = 2.0


@asynccontextmanager
async def untraced(pid: int) -> AsyncIterator[None]:
    """For a tool that attaches to a process. If a tracer of ours has it, that one steps aside."""
    group = 0
    if (tracer := tracer_of(pid)) and is_ours(tracer) and _may_attach():
        from pyrun.orted.inside.tracer import COME_BACK, STEP_ASIDE

        with suppress(OSError):
            group = os.getpgid(tracer)
            os.kill(tracer, STEP_ASIDE)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_TO_STEP_ASIDE):
                while group and tracer_of(pid) == tracer:
                    await asyncio.sleep(0.01)
        yield
    finally:
        if group:
            send_signal(-group, COME_BACK)


def is_ours(tracer: int) -> bool:
    from pyrun.orted.inside.tracer import NAME

    return procfs.read(f"/proc/{tracer}/comm").strip() == NAME


def tracer_of(pid: int) -> int:
    return int(
        procfs.read(f"/proc/{pid}/status").partition("TracerPid:")[2].partition("\n")[0] or 0
    )


def ptrace_scope() -> str:
    """Yama's setting. Without Yama, all is as with 0."""
    return procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip() or "0"


def _may_attach() -> bool:
    """Otherwise the tool would gain nothing, and the tracer could not come back."""
    return not os.geteuid() or ptrace_scope() == "0"
