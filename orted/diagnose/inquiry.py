"""What the daemon's inquiries (stacks, --check) share: asking the subtree, and running a tool."""

import asyncio
import errno
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from pyrun.orted.diagnose.observed import (
    ObservedNode,
)
from pyrun.orted.system.pipes import Pipes
from pyrun.orted.system.subreaper import known_children
from pyrun.orted.tree.children import Child
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.record import Record

# Shares of a daemon's time: each level of the tree gives up a little before its parent would.
OWN_SHARE = 0.75
_CHILDS_SHARE = 0.9
_WAITING_SHARE = 0.95
# The loop waits until a child has executed something, so a shell goes to the user's paths for it.
_IN_DIRECTORY = ("/bin/sh", "-c", 'cd "$0" || exit 127; exec "$@"')
_SHELLS_ERRORS: dict[int | None, int] = {126: errno.EACCES, 127: errno.ENOENT}


async def ask_children(
    daemon: ObservedNode, children: Iterable[Child], request: Record, time_left: float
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


class _Exit(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.happened = asyncio.Event()

    def process_exited(self) -> None:
        self.happened.set()


async def run_tool(
    argv: Sequence[str], env: Mapping[str, str], cwd: str = "/"
) -> tuple[int | None, str, str]:
    """Its status, stdout and stderr. Cancelling kills it."""
    printed = {1: bytearray(), 2: bytearray()}
    pipes, ending = Pipes(lambda stream, data: printed[stream].extend(data)), _Exit()
    with closing(pipes):
        process = await pipes.spawn(ending, [*_IN_DIRECTORY, cwd, *argv], {**env, "LC_ALL": "C"})
        known_children.add(pid := process.get_pid())
        try:
            pipes.write(b"", last=True)
            await pipes.drained.wait()
            await ending.happened.wait()
        finally:
            known_children.discard(pid)
            process.close()
    if number := _SHELLS_ERRORS.get(status := process.get_returncode()):
        raise OSError(number, os.strerror(number))
    return status, printed[1].decode(errors="replace"), printed[2].decode(errors="replace")
