"""Asking the tree where a job's ranks are: for `pyorted stack`, and before a time limit kills."""

import asyncio
from collections.abc import Mapping

from pyrun.orted.head.events import JobInfo, job_with_ranks
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol.stacks import TIME_LIMIT, GetStacks, Stacks, TakeStacks


async def take_stacks(jobs: list[JobInfo], exchange: Exchange, nodes: Nodes) -> list[Stacks]:
    return await asyncio.gather(*(_stacks_of(job, exchange, nodes) for job in jobs))


async def _stacks_of(job: JobInfo, exchange: Exchange, nodes: Nodes) -> Stacks:
    assert job.map
    hosts, request = job.map.hosts, TakeStacks(job.id, job.map, TIME_LIMIT)
    stacks: Stacks = await exchange.ask(nodes.root, request)
    # The barriers that MPI_Init holds are no news while some rank has not even called it.
    before_init = [wait for wait in stacks.waits if wait.place == "MPI_Init"]
    others = [wait for wait in stacks.waits if "MPI" not in wait.place]
    silent = set(stacks.silent)
    return stacks.replace(
        waits=before_init + others if before_init else stacks.waits,
        silent=[host for host in hosts if host in silent or host not in nodes.up],
    )


def install(exchange: Exchange, jobs: Mapping[int, JobInfo], nodes: Nodes, universe: str) -> None:
    async def get_stacks(request: GetStacks, _call: Incoming) -> Stacks:
        job = job_with_ranks(jobs, request.job, universe)
        return await _stacks_of(job, exchange, nodes)

    exchange.handle(GetStacks, get_stacks)
