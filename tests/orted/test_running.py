"""A daemon tells of its bugs, and exits with 0 only if it has ended as it was meant to."""

import sys

import pytest

DAEMON = """
import asyncio
from pyrun.orted import running

async def fail():
    1 / 0

async def main():
    {}
    await asyncio.sleep(0)
    await asyncio.sleep(0)

running.run(main(), b"test")
"""


@pytest.mark.expects_traceback("ZeroDivisionError")
@pytest.mark.parametrize(
    ("statement", "status"),
    [
        ("await fail()", 125),
        ("running.background(fail())", 0),
        ("asyncio.create_task(fail())", 0),
        ("asyncio.get_running_loop().call_soon(lambda: 1 / 0)", 0),
    ],
)
def test_a_bug_is_logged_with_its_traceback(pyrun, statement, status):
    result = pyrun.run(sys.executable, "-c", DAEMON.format(statement))
    assert result.expect(status, "A bug in pyrun").stderr.count("Traceback") == 1


def test_a_daemon_that_cannot_write_its_log_still_fails(pyrun):
    with open("/dev/full", "w") as full:
        pyrun.run(sys.executable, "-c", DAEMON.format("await fail()"), stderr=full).expect(125)
