import pytest

from pyrun.orted.head.names.table import Caller, NameTable
from pyrun.protocol import errors
from pyrun.protocol.names import MAX_VALUE_SIZE, Publish, Published

OWNER, SIBLING, STRANGER = Caller("", 1, 0), Caller("", 1, 1), Caller("", 2, 0)
CLIENT, OTHER_RUN = Caller("", None, None), Caller("other", 1, 0)


def test_a_name_tells_its_owner_and_cannot_be_published_twice():
    table = NameTable()
    table.publish(OWNER, Publish("ocean", b"port"))
    with pytest.raises(errors.AlreadyExistsError, match="rank 0 of job 1"):
        table.publish(STRANGER, Publish("ocean", b"other"))
    assert table.lookup(STRANGER, "ocean") == Published("ocean", b"port", "text", "local", 1, 0)


@pytest.mark.parametrize(
    ("lifetime", "allowed"),
    [
        ("rank", [OWNER, CLIENT]),
        ("job", [OWNER, SIBLING, CLIENT]),
        ("universe", [OWNER, SIBLING, STRANGER, CLIENT, OTHER_RUN]),
    ],
)
@pytest.mark.parametrize("caller", [OWNER, SIBLING, STRANGER, CLIENT, OTHER_RUN])
def test_who_may_unpublish_follows_the_lifetime(lifetime, allowed, caller):
    table = NameTable()
    table.publish(OWNER, Publish("ocean", b"", lifetime=lifetime))
    if caller in allowed:
        assert table.unpublish(caller, "ocean")
    else:
        with pytest.raises(errors.AccessError):
            table.unpublish(caller, "ocean")
    assert (table.lookup(caller, "ocean") is None) == (caller in allowed)


def test_names_go_with_their_rank_or_job_unless_they_persist():
    table = NameTable()
    for lifetime in "rank", "job", "universe":
        table.publish(OWNER, Publish(lifetime, b"", lifetime=lifetime))
    table.publish(OTHER_RUN, Publish("same numbers", b""))
    table.rank_ended(1, 0)
    assert [each.name for each in table.listing(CLIENT)] == ["job", "same numbers", "universe"]
    table.job_ended(1)
    assert [each.name for each in table.listing(CLIENT)] == ["same numbers", "universe"]


def test_a_name_for_one_reader_goes_to_the_first_who_still_waits():
    table, served = NameTable(), []
    waiters = [lambda found, n=n: served.append((n, found.value)) for n in range(3)]
    for waiter in waiters:
        table.wait(STRANGER, "ticket", waiter)
    table.stop_waiting("ticket", waiters[0])
    table.publish(OWNER, Publish("ticket", b"a", once=True))
    assert served == [(1, b"a")]
    table.publish(OWNER, Publish("ticket", b"b", once=True))
    assert served == [(1, b"a"), (2, b"b")]
    assert table.listing(CLIENT) == []


def test_limits_refuse_one_name_and_keep_the_others():
    table = NameTable(max_size=2000)
    table.publish(OWNER, Publish("a", bytes(1000)))
    for name, size in ("b", 1000), ("c", MAX_VALUE_SIZE + 1), ("d" * 1025, 0):
        with pytest.raises(errors.LimitError):
            table.publish(OWNER, Publish(name, bytes(size)))
    assert table.unpublish(OWNER, "a")
    table.publish(OWNER, Publish("b", bytes(1000)))
