"""--profile-to on one node: a py-spy for each Python process of each rank, for as long as it lives.

py-spy only reads their memory, so they never stop for it, and debuggers can still attach.
"""

import asyncio
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator

from pyrun.orted.diagnose.inquiry import run_tool
from pyrun.orted.diagnose.metering.meter import RankMeter
from pyrun.orted.inside.descendants import target_of
from pyrun.orted.system.programs import find
from pyrun.orted.system.python_command import is_python_name
from pyrun.orted.system.scope import Scope
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.errors import LimitError
from pyrun.protocol.usage import RankProfile

Frame = tuple[str, str, int]
Stack = tuple[Frame, ...]

_RATE, _LOWEST_RATE = 50, 5  # Samples a second. The first is for a rank that has a CPU to itself.
_MOST_PROCESSES = 16  # Of one rank, at a time.
_MOST_STACKS = 5000  # Of a rank's main threads, and of its others.
_RARE: Stack = (("(rare stacks)", "", 0),)
_TRIES, _BETWEEN_TRIES = 5, 0.2  # It refuses an interpreter that is still starting.
_TO_FINISH = 8.0  # Seconds.
# Slurm signals all of a step, and the profile of a job that runs out of time is wanted most.
_DEAF = ("/bin/sh", "-c", 'trap "" HUP TERM USR1 USR2 ALRM; exec "$@"', "sh")
_OPTIONS = ("--format=raw", "--output=/dev/stdout", "--nonblocking", "--idle", "--full-filenames")
_FRAME = re.compile(r"(.*?) \((.*?)(?::(\d+))?\)(?:;|$)")
_MISSING = "No profile was taken, for py-spy is missing: pip install 'pyrun-orte[stacks]'."
_FORBIDDEN = (
    "py-spy may not read the ranks' processes, which the profile lacks. Allow ptrace: "
    "sysctl kernel.yama.ptrace_scope=0, or --cap-add SYS_PTRACE for a container."
)


class _Samples:
    def __init__(self) -> None:
        self.main: dict[Stack, float] = {}
        self.others: dict[Stack, float] = {}
        self.followed: set[int] = set()
        self.running = 0

    def add(self, counts: Counter[Stack], seconds: float, topmost: bool) -> None:
        """Every sample has the main thread. Their number is below the rate on a busy node."""
        taken = sum(count for stack, count in counts.items() if not _is_thread(stack))
        for stack, count in counts.most_common():
            table = self.main if topmost and not _is_thread(stack) else self.others
            stack = stack if stack in table or len(table) < _MOST_STACKS else _RARE
            table[stack] = table.get(stack, 0) + count * seconds / (taken or counts.total())

    def profile(self) -> RankProfile:
        frames: dict[Frame, int] = {}
        main, others = (
            [([frames.setdefault(f, len(frames)) for f in stack], t) for stack, t in table.items()]
            for table in (self.main, self.others)
        )
        return RankProfile(list(frames), main, others)


class Profiler:
    def __init__(self, search_path: str, ranks: int, scope: Scope) -> None:
        self.notes: set[str] = set()
        # Our extra puts py-spy beside the interpreter.
        self._search_path = f"{search_path}:{os.path.dirname(sys.executable)}"
        self._scope = scope
        cpus = len(os.sched_getaffinity(0))
        self._rate = max(min(_RATE * cpus // max(ranks, 1), _RATE), _LOWEST_RATE)
        self._samples: dict[int, _Samples] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def follow(self, meters: Iterable[RankMeter]) -> None:
        """Begin on the Python processes that are new."""
        for meter in meters:
            samples, members = (
                self._samples.setdefault(meter.rank, _Samples()),
                meter.family.members,
            )
            samples.followed &= members.keys()
            for pid in [pid for pid in members if pid not in samples.followed and not meter.ended]:
                if not _is_python(pid):
                    continue
                if samples.running >= _MOST_PROCESSES:
                    self.notes.add(f"The profile has only {_MOST_PROCESSES} processes of a rank.")
                else:
                    above = members[pid].parent
                    while above in members and above not in samples.followed:
                        above = members[above].parent
                    samples.followed.add(pid)
                    samples.running += 1
                    task = self._scope.create_task(self._record(pid, samples, above not in members))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)

    async def finish(self) -> dict[int, RankProfile]:
        """Each py-spy ends soon after its process."""
        if self._tasks and (await asyncio.wait(self._tasks, timeout=_TO_FINISH))[1]:
            self.notes.add("py-spy did not end with the ranks, so the profile lacks some of them.")
        self.close()
        sampled = ((rank, each) for rank, each in self._samples.items() if each.main or each.others)
        return {rank: samples.profile() for rank, samples in sampled}

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _record(self, pid: int, samples: _Samples, topmost: bool) -> None:
        try:
            if not (py_spy := await in_thread(find, "py-spy", "/", self._search_path)):
                self.notes.add(_MISSING)
                return
            argv = [*_DEAF, py_spy, "record", *_OPTIONS, f"--rate={self._rate}", f"--pid={pid}"]
            for _ in range(_TRIES):
                began = time.monotonic()
                _, out, err = await run_tool(argv, {})
                if counts := parse(out):
                    samples.add(counts, time.monotonic() - began, topmost)
                    return
                if not _is_python(pid):
                    return
                if "permission denied" in err.lower() or "not permitted" in err:
                    self.notes.add(_FORBIDDEN)
                    return
                await asyncio.sleep(_BETWEEN_TRIES)
            words = err.strip().partition("\n")[0].replace(str(pid), "PID")[:200]
            self.notes.add(f"py-spy could not sample a rank: {words or 'it gave no reason.'}")
        except OSError as error:
            self.notes.add(f"Cannot run py-spy: {error.strerror}.")
        except LimitError as error:
            self.notes.add(f"Cannot run py-spy. {error.message}")
        finally:
            samples.running -= 1


def parse(raw: str) -> Counter[Stack]:
    """py-spy's lines of `outer (FILE:LINE);inner (FILE:LINE) COUNT`, among its other words."""
    counts: Counter[Stack] = Counter()
    for line in raw.splitlines():
        frames, _, count = line.rpartition(" ")
        if count.isdecimal() and not line.startswith("py-spy>") and (stack := (*_frames(frames),)):
            counts[stack] += int(count)
    return counts


def _frames(text: str) -> Iterator[Frame]:
    for function, file, line in _FRAME.findall(text):
        yield function, file, int(line or 0)


def _is_thread(stack: Stack) -> bool:
    function, file, _ = stack[0]  # Only newer py-spys put the class before a method.
    return function.endswith("_bootstrap") and file.endswith("/threading.py")


def _is_python(pid: int) -> bool:
    return is_python_name(os.path.basename(target_of(f"/proc/{pid}/exe")))
