"""What the model leaves out: limits, flow control, built-in segments and bad commands."""

import pytest

from pyrun.orted.head.registry import commands
from pyrun.orted.head.registry.core import Registry
from pyrun.orted.head.registry.query import Budget
from pyrun.protocol import errors
from pyrun.protocol.registry import (
    MAX_VALUE_SIZE,
    WINDOW,
    AddTrigger,
    Counter,
    Subscribe,
    WatchTrigger,
)
from pyrun.protocol.values import pack, unpack

RANK = (1, 0)
CHANGES = ["added", "changed", "deleted"]


def query(*tokens):
    return [list(tokens), None, [], None, []]


def put(token, value=0, segment="s", lifetime="job"):
    return ["put", segment, [token], {"key": pack(value)}, True, lifetime]


def tokens_of(registry, *patterns, segment="s"):
    [found] = registry.execute(RANK, [["get", segment, query(*patterns), None, False]])
    return [tokens[0] for tokens, _ in found]


def read_all(registry, wanted):
    """Plays a subscriber that keeps up, and returns its notices. The others read nothing."""
    read = []
    while deliveries := [each for each in registry.deliveries() if each.subscription == wanted]:
        [(_, notices, _, error)] = deliveries
        assert error is None
        read += map(unpack, notices)
        registry.acknowledge(wanted, sum(map(len, notices)))
    return read


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("node[01-04]", ["node[01-04]"]),
        ("node[*", ["node[01-04]"]),
        ("node?", ["node1", "node?"]),
        (r"node\?", ["node?"]),
        ("a.*", ["a.b\nc"]),
    ],
)
def test_only_stars_and_question_marks_are_wild(pattern, expected):
    registry = Registry()
    registry.execute(RANK, list(map(put, ["node[01-04]", "node1", "node?", "a.b\nc", "axb"])))
    assert tokens_of(registry, pattern) == expected


def test_a_full_registry_refuses_growth_but_not_deletion():
    registry = Registry(max_size=10_000)
    registry.execute(RANK, [put("first", bytes(6000))])
    with pytest.raises(errors.LimitError, match=r"Command 2 of 2 .* full"):
        registry.execute((2, 0), [put("small"), put("second", bytes(6000))])
    assert tokens_of(registry) == ["first"]
    registry.execute(RANK, [["delete", "s", query("first")], put("second", bytes(6000))])
    assert tokens_of(registry) == ["second"]


def test_a_value_may_be_as_large_as_the_limit_and_no_larger():
    registry = Registry()
    registry.execute(RANK, [put("fits", bytes(MAX_VALUE_SIZE - 5))])
    with pytest.raises(errors.LimitError, match="1,048,576"):
        registry.execute(RANK, [put("does not", bytes(MAX_VALUE_SIZE - 4))])


def test_a_take_whose_answer_is_too_large_takes_nothing():
    registry = Registry()
    registry.execute(RANK, [put(str(n), bytes(1_000_000)) for n in range(40)])
    with pytest.raises(errors.LimitError, match="32 MiB"):
        registry.execute(RANK, [["take", "s", query(), None]])
    assert registry.execute(RANK, [["delete", "s", query()]]) == [40]


def test_a_lookup_by_token_looks_at_no_other_entry(monkeypatch):
    registry = Registry()
    registry.execute(
        RANK, [["put", "s", ["all", f"{n}"], {"k": b"\0"}, True, "job"] for n in range(99)]
    )
    monkeypatch.setattr(commands, "Budget", lambda: Budget(steps=1))
    assert tokens_of(registry, "all", "57") == ["57"]
    with pytest.raises(errors.LimitError, match="would look at more"):
        tokens_of(registry, "57*")


def test_a_subscriber_that_falls_behind_is_dropped_and_the_others_miss_nothing():
    registry = Registry(max_backlog=2 * WINDOW)
    slow, quick = (registry.subscribe(RANK, Subscribe("s", query(), CHANGES)) for _ in range(2))
    seen, sent_to_slow, errors_of_slow = [], 0, []
    for number in range(100):
        registry.execute(RANK, [put("x", [number, bytes(20_000)])])
        for id, notices, last, error in registry.deliveries():
            if id == quick:
                seen += [unpack(unpack(notice)[2]["key"])[0] for notice in notices]
                registry.acknowledge(id, sum(map(len, notices)))
            else:
                sent_to_slow += sum(map(len, notices))
                errors_of_slow += [error] * last
    assert seen == list(range(100))
    assert sent_to_slow < WINDOW + 21_000
    assert [type(error) for error in errors_of_slow] == [errors.LimitError]
    assert slow not in [each.id for each in registry.describe().subscriptions]


def test_what_is_there_at_the_start_does_not_count_as_falling_behind():
    registry = Registry(max_backlog=WINDOW)
    registry.execute(RANK, [put(str(n), bytes(100_000)) for n in range(20)])
    reader = registry.subscribe(RANK, Subscribe("s", query(), CHANGES, existing=True))
    registry.execute(RANK, [put("later")])
    told = [tokens[0] for _, tokens, *_ in read_all(registry, reader)]
    assert told == [*map(str, range(20)), "later"]


def test_too_much_attached_data_fails_the_watcher_and_not_the_rank_that_counted():
    registry = Registry()
    registry.execute(RANK, [put(str(n), bytes(1_000_000)) for n in range(40)])
    registry.add_trigger(RANK, AddTrigger("s", "t", [Counter(["c"], "n", 1)]))
    registry.watch_trigger(RANK, WatchTrigger("s", "t", [query()]))
    assert registry.execute((1, 1), [["increment", "s", ["c"], "n", 1, "job"]]) == [1]
    assert [type(each.error) for each in registry.deliveries()] == [errors.LimitError]


def test_a_jobs_segment_comes_and_goes_with_it():
    registry = Registry()
    registry.job_began(7)
    assert registry.execute(RANK, [["segments"]]) == [["job/7", "universe"]]
    registry.execute(RANK, [put("from another job", segment="job/7")])
    with pytest.raises(errors.UsageError, match="outlast"):
        registry.execute(RANK, [put("x", segment="job/7", lifetime="universe")])
    with pytest.raises(errors.AccessError):
        registry.execute(RANK, [["delete_segment", "job/7"]])
    registry.subscribe(RANK, Subscribe("job/7", query(), CHANGES))
    registry.job_ended(7)
    [(_, [notice], last, error)] = registry.deliveries()
    assert (unpack(notice)[0], last, error, registry.size) == ("deleted", True, None, 0)
    with pytest.raises(errors.NotFoundError):
        tokens_of(registry, segment="job/7")


def test_only_the_head_writes_the_universes_segment_and_only_what_has_changed():
    registry = Registry()
    reader = registry.subscribe(RANK, Subscribe("universe", query(), CHANGES))
    registry.publish(["job"], {"state": "queued", "size": 2})
    registry.publish(["job"], {"state": "running", "size": 2})
    for command in put("job", segment="universe"), ["delete", "universe", query()]:
        with pytest.raises(errors.AccessError):
            registry.execute(RANK, [command])
    registry.publish(["job"], None)
    told = [(kind, sorted(values)) for kind, _, values, *_ in read_all(registry, reader)]
    assert told == [
        ("added", ["size", "state"]),
        ("changed", ["state"]),
        ("deleted", ["size", "state"]),
    ]


@pytest.mark.parametrize(
    "command",
    [
        None,
        [],
        [[]],
        ["launch"],
        ["put", "s"],
        ["put", [], ["t"], {"k": b"\0"}, True, "job"],
        ["put", "", ["t"], {"k": b"\0"}, True, "job"],
        ["put", "s", [], {"k": b"\0"}, True, "job"],
        ["put", "s", [3], {"k": b"\0"}, True, "job"],
        ["put", "s", ["t" * 1025], {"k": b"\0"}, True, "job"],
        ["put", "s", ["t"], {}, True, "job"],
        ["put", "s", ["t"], {"k": b"\0", 4: b"\0"}, True, "job"],
        ["put", "s", ["t"], {"k": 0}, True, "job"],
        ["put", "s", ["t"], {"k": b"\0"}, True, "ever"],
        ["increment", "s", ["t"], "k", 0.5, "job"],
        ["increment", "s", ["t"], "k", 1 << 63, "job"],
        ["get", "s", None, None, False],
        ["get", "s", query(None), None, False],
        ["get", "s", query(), -1, False],
        ["get", "s", [[], None, [], None, [["k", "~", b"\0"]]], None, False],
    ],
    ids=lambda command: repr(command)[:60],
)
def test_a_wrong_command_is_refused_and_leaves_no_trace(command):
    registry = Registry()
    with pytest.raises(errors.PyrunError):
        registry.execute(RANK, [put("good"), command])
    assert registry.describe() == Registry().describe()
