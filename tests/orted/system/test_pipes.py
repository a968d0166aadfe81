"""A launcher command's streams, on uvloop as in a daemon."""

import asyncio
import os
from contextlib import closing

import pytest
import uvloop

from pyrun.orted.system.pipes import Pipes

MORE_THAN_A_PIPE_HOLDS = bytes(range(256)) * 4096


class Child(asyncio.SubprocessProtocol):
    def __init__(self):
        self.exited = asyncio.Event()

    def process_exited(self):
        self.exited.set()


async def streams_of(script):
    streams, child = {1: bytearray(), 2: bytearray()}, Child()
    with (
        closing(Pipes(lambda stream, data: streams[stream].extend(data))) as pipes,
        closing(await pipes.spawn(child, ["sh", "-c", script], None)),
    ):
        pipes.write(MORE_THAN_A_PIPE_HOLDS)
        pipes.write(b"end", last=True)
        await asyncio.wait_for(asyncio.gather(pipes.drained.wait(), child.exited.wait()), 30)
    return streams


def test_all_input_arrives_in_order_and_then_ends():
    streams = uvloop.run(streams_of("cat /dev/stdin; echo done >/dev/stderr"))
    assert streams == {1: MORE_THAN_A_PIPE_HOLDS + b"end", 2: b"done\n"}


@pytest.mark.parametrize("script", ["cat >/dev/null", "exec <&-; echo unread"])
def test_no_descriptor_is_left_open(script):
    async def counts():
        for _ in range(2):
            await streams_of(script)
            yield len(os.listdir("/proc/self/fd"))

    async def check():
        first, second = [count async for count in counts()]
        assert first == second

    uvloop.run(check())
