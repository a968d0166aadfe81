"""Operations among the ranks of several jobs, as PMIx servers ask the head for them."""

from types import SimpleNamespace

import pytest

from pyrun.orted.head.events import JobChanged
from pyrun.orted.head.gathers import Gathers
from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol.calls import Call
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.pmix import WILDCARD, Gather, Namespace
from support.maps import dry_run_map, placement


def running(*names):
    return {n: SimpleNamespace(name=name, state="running") for n, name in enumerate(names)}


def connect(gathers, name, *others):
    """The list that gets the replies to the only server of a job of two ranks."""
    replies = []
    namespace = Namespace(name, 0, dry_run_map(placement("-np 2")), 2)
    everyone = [(each, WILDCARD) for each in (name, *others)]
    share = Gather("connect", everyone, [(namespace, 2)], name.encode())
    session = SimpleNamespace(send=replies.append, calls={})
    gathers.join(share, Incoming(session, Call(1, share, None, None)))
    return replies


def test_each_job_gets_the_data_of_all_once_the_last_has_come():
    gathers = Gathers(running("a", "b"))
    first = connect(gathers, "a", "b")
    assert not first
    second = connect(gathers, "b", "a")
    assert [reply.value.data for reply in first + second] == [b"ab", b"ab"]


def test_a_job_of_another_universe_is_not_waited_for():
    with pytest.raises(DisconnectedError, match="--universe NAME"):
        connect(Gathers(running("a")), "a", "stranger")


def test_a_job_that_ends_releases_those_that_wait_for_it():
    jobs = running("a", "b")
    gathers = Gathers(jobs)
    replies = connect(gathers, "a", "b")
    jobs[1].state = "ended"
    gathers.hear(JobChanged(jobs[1]))
    (reply,) = replies
    assert "has ended" in repr(reply.refusal)
