"""Serves TakeStacks: this node's ranks and those below it, merged, within the time given."""

import asyncio
import os
from weakref import WeakValueDictionary

from pyrun.orted.diagnose.inquiry import OWN_SHARE, ask_children
from pyrun.orted.diagnose.observed import (
    ObservedJob,
    ObservedNode,
    ObservedRank,
)
from pyrun.orted.diagnose.source_lines import source_line
from pyrun.orted.diagnose.stacks.processes import Process, worker_of
from pyrun.orted.diagnose.stacks.tools import Backtrace, StackTools
from pyrun.orted.inside.descendants import children_by_parent
from pyrun.orted.system.threads import in_thread
from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol.errors import LimitError
from pyrun.protocol.phrases import signal_name
from pyrun.protocol.stacks import Frame, StackGroup, Stacks, TakeStacks, Wait, merge_stacks

_LATE = Backtrace(note="There was no time left to take a stack.")
_IMPORTING = "Not started yet: this is the process that imports the modules of --preload."
_SOURCE_TIME = 0.5


class StackService:
    def __init__(self, daemon: ObservedNode) -> None:
        self._daemon = daemon
        # A process takes one tracer at a time. By job, since a look at one may hang.
        self._looking: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def take(self, request: TakeStacks, _call: Incoming) -> Stacks:
        daemon, job_map = self._daemon, request.map
        children = daemon.children.with_ranks(job_map)
        (below, unheard), own = await asyncio.gather(
            ask_children(daemon, children, request, request.time_left), self._take_own(request)
        )
        silent = [name for name in unheard if job_map.index_of(name) is not None]
        return merge_stacks(request.job, job_map.size, [own.replace(silent=silent), *below])

    async def _take_own(self, request: TakeStacks) -> Stacks:
        stacks = Stacks(request.job, request.map.size)
        if not (local_job := self._daemon.local_jobs.get(request.job)):
            return stacks
        host, waits = self._daemon.name, _waits(local_job, self._daemon.name)
        processes: dict[int, Process] = {}
        findings: dict[int, Backtrace] = {}
        turn = self._looking.setdefault(request.job, asyncio.Lock())
        try:
            async with asyncio.timeout(request.time_left * OWN_SHARE), turn:
                await self._look(local_job, processes, findings)
        except (TimeoutError, LimitError):
            pass
        groups = [
            _group(rank, host, processes.get(number), findings.get(number, _LATE))
            for number, rank in local_job.ranks.items()
        ]
        stacks = merge_stacks(stacks.job, stacks.size, [stacks.replace(groups=groups, waits=waits)])
        try:  # In a thread, for the file server may be the very thing that hangs.
            async with asyncio.timeout(_SOURCE_TIME):
                return await in_thread(_with_sources, stacks)
        except (TimeoutError, LimitError):
            return stacks

    async def _look(
        self, local_job: ObservedJob, processes: dict[int, Process], findings: dict[int, Backtrace]
    ) -> None:
        """Fills the two tables, so that what was found in time is kept."""
        alive = [rank for rank in local_job.ranks.values() if rank.pid and not rank.exit]
        command = local_job.command

        def prepare() -> StackTools:
            children = children_by_parent()
            for rank in alive:
                processes[rank.rank] = worker_of(rank.pid, children)
            search_path = command.apps[0].env.get("PATH") or command.env.get("PATH", os.defpath)
            return StackTools(search_path, local_job.output, len(alive), self._daemon.cores)

        async def look_at(rank: ObservedRank) -> None:
            if not rank.exit:
                findings[rank.rank] = await tools.look_at(processes[rank.rank], rank.stderr)

        tools = await in_thread(prepare)
        if pid := local_job.preloading_pid:
            process = await in_thread(worker_of, pid, {})
            finding = await tools.look_at(process, None)
            note = f"{_IMPORTING} {finding.note}".rstrip()
            processes.update(dict.fromkeys(local_job.ranks, process))
            findings.update(dict.fromkeys(local_job.ranks, finding._replace(note=note)))
        # Those that others wait for come first: there may not be time for all.
        awaited = {rank for late in local_job.collectives.absent().values() for rank in late}
        async with asyncio.TaskGroup() as tasks:
            for rank in sorted(alive, key=lambda each: each.rank not in awaited):
                tasks.create_task(look_at(rank))


def _waits(local_job: ObservedJob, host: str) -> list[Wait]:
    pooled = local_job.collectives.pooled
    return [
        Wait(place, late, [host], exact=len(late) == 1 or place not in pooled)
        for place, late in local_job.collectives.absent().items()
    ]


def _group(
    rank: ObservedRank, host: str, process: Process | None, finding: Backtrace
) -> StackGroup:
    group = StackGroup([rank.rank], [host], rank.pid, "", ["not started"])
    if rank.exit:
        code = rank.exit.returncode
        how = f"exited with status {code}" if code >= 0 else f"killed by {signal_name(-code)}"
        return group.replace(states=[how])
    if not process:
        return group.replace(states=["alive"], note=finding.note) if rank.pid else group
    main, *others = finding.threads or [[]]
    facts = process.pid, process.program, [process.state], finding.tool
    return StackGroup(group.ranks, group.hosts, *facts, main, others, finding.note)


def _with_sources(stacks: Stacks) -> Stacks:
    known: dict[Frame, Frame] = {}

    def with_source(frame: Frame, pid: int) -> Frame:
        if frame not in known:
            path = os.path.join(f"/proc/{pid}/cwd", frame.file)
            known[frame] = frame.replace(source=source_line(path, frame.line))
        return known[frame]

    groups = [
        group.replace(frames=[with_source(frame, group.pid) for frame in group.frames])
        for group in stacks.groups
    ]
    return stacks.replace(groups=groups)


def install(daemon: ObservedNode) -> None:
    daemon.exchange.handle(TakeStacks, StackService(daemon).take)
