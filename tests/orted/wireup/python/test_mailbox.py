import sys

import pytest

from pyrun.orted.tree.exchange import CallSession, Incoming
from pyrun.orted.wireup.python.mailbox import Mailbox
from pyrun.protocol.calls import Call
from pyrun.protocol.rank import Receive


def receive(mailbox, source=None, tag=None):
    """The replies to a new call, as they come."""
    replies, request = [], Receive(source, tag, None)
    mailbox.receive(request, Incoming(CallSession(None, replies.append), Call(1, request)))
    return replies


def lines_run(work):
    """A measure of time that no other load changes."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("wish", [(2, None), (None, 7), (2, 7)])
async def test_a_backlog_does_not_slow_a_receive(wish):
    def cost(backlog):
        mailbox = Mailbox(0)
        for _ in range(backlog):
            mailbox.deliver(1, 0, b"other")
        mailbox.deliver(2, 7, b"wanted")
        return lines_run(lambda: mailbox.taken(receive(mailbox, *wish)[0].value.serial))

    cost(200)  # Records compile their __init__ once.
    assert cost(8000) < 2 * cost(1)


async def test_waiting_calls_do_not_slow_a_delivery():
    def cost(waiting):
        mailbox = Mailbox(0)
        for tag in range(waiting):
            receive(mailbox, 1, tag)
        return lines_run(lambda: mailbox.deliver(1, waiting - 1, b""))

    assert cost(8000) < 2 * cost(1)


async def test_the_oldest_call_that_fits_gets_a_letter():
    mailbox = Mailbox(0)
    calls = [receive(mailbox, *wish) for wish in [(3, None), (None, 7), (2, 7), (None, None)]]
    for data in b"a", b"b", b"c":
        mailbox.deliver(2, 7, data)
    assert [[reply.value.data for reply in each] for each in calls] == [[], [b"a"], [b"b"], [b"c"]]
