"""What the daemon's inquiries (stacks, --check) share: asking the subtree, and running a tool."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from subprocess import DEVNULL, PIPE
from typing import Any

from pyrun.orted.node import shepherds
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.tree.children import Child
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.record import Record

# Shares of a daemon's time: each level of the tree gives up a little before its parent would.
OWN_SHARE = 0.75
_CHILDS_SHARE = 0.9
_WAITING_SHARE = 0.95


async def ask_children(
    daemon: Daemon, children: Iterable[Child], request: Record, time_left: float
) -> tuple[list[Any], list[str]]:
    """Pass on a request that has a `time_left`. Returns the answers, and the nodes not heard."""
    request = request.replace(time_left=time_left * _CHILDS_SHARE)
    answers, silent = [], []

    async def ask(child: Child) -> None:
        names = list(child.names)
        try:
            async with asyncio.timeout(time_left * _WAITING_SHARE):
                answers.append(await daemon.exchange.ask(child.name, request))
        except (TimeoutError, DisconnectedError):
            silent.extend(names)

    await asyncio.gather(*map(ask, children))
    return answers, silent


async def run_tool(
    argv: Sequence[str], env: Mapping[str, str], cwd: str = "/"
) -> tuple[int | None, str, str]:
    """Its status, stdout and stderr. Cancelling kills it."""
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env={**env, "LC_ALL": "C"}, cwd=cwd
    )
    shepherds.helpers.add(process.pid)
    try:
        out, err = await process.communicate()
    finally:
        shepherds.helpers.discard(process.pid)
        if process.returncode is None:
            process.kill()
    return process.returncode, out.decode(errors="replace"), err.decode(errors="replace")
