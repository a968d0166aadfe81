"""The registry against a model too simple to be wrong: one dict, copied for each request."""

import copy
import operator
from fnmatch import fnmatchcase

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pyrun.orted.head.registry.core import Registry
from pyrun.orted.head.registry.store import ENTRY_OVERHEAD, NAME_OVERHEAD
from pyrun.protocol.errors import AlreadyExistsError, NotFoundError, UsageError
from pyrun.protocol.registry import AddTrigger, Counter, Subscribe, WatchTrigger
from pyrun.protocol.values import pack, unpack

OPERATORS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}
KINDS = ["added", "changed", "deleted", "subscribed"]
EVERYTHING = [[], None, [], None, []]


def few(items, least=0):
    return st.lists(items, min_size=least, max_size=2)


segments = st.sampled_from(["s", "s", "s", "t"])
tokens = few(st.sampled_from(["a", "ab", "c"]), 1)
keys = st.sampled_from(["n", "nn"])
numbers = st.integers(-1, 2)
plain = st.one_of(numbers, numbers, numbers, st.just("text")).map(pack)
callers = st.sampled_from([(1, 0), (1, 1), (2, 0), (None, None)])
lifetimes = st.sampled_from(["rank", "job", "universe"])
limits = st.sampled_from([None, 1, 2])
patterns = few(st.sampled_from(["a", "ab", "c", "a*", "?"]))
conditions = few(st.tuples(keys, st.sampled_from(list(OPERATORS)), plain).map(list))


def queries(where):
    key_patterns = st.none() | few(st.sampled_from(["n", "nn", "n*", "??"]))
    nothing = st.just([])
    narrow = st.tuples(patterns, st.none() | patterns, nothing | patterns, key_patterns, where)
    by_tokens = patterns.map(lambda all_of: [all_of, None, [], None, []])
    return by_tokens | narrow.map(list)


def command(name, *fields):
    return st.tuples(st.just(name), *fields).map(list)


query = queries(st.just([]) | conditions)
values = st.dictionaries(keys, plain, min_size=1)
overwrite = st.sampled_from([True, True, True, False])
writes = st.one_of(
    command("put", segments, tokens, values, overwrite, lifetimes),
    command("increment", segments, tokens, keys, numbers, lifetimes),
)
commands = st.one_of(
    writes,
    command("get", segments, query, limits, st.booleans()),
    command("take", segments, query, limits),
    command("delete", segments, query),
    command("delete_segment", segments),
    command("segments"),
    command("tokens", segments),
)
levels = st.none() | numbers
counters = few(st.builds(Counter, tokens, keys, levels, levels), 1)
trigger_names = st.sampled_from(["x", "y"])


def identity(tokens):
    return tuple(sorted(set(tokens)))


def has(names, pattern):
    return any(fnmatchcase(name, pattern) for name in names)


def selected(query, tokens, values):
    """The values that a query picks from an entry."""
    all_of, any_of, none_of, keys, where = query
    for key, op, wanted in where:
        try:
            if key not in values or not OPERATORS[op](unpack(values[key]), unpack(wanted)):
                return {}
        except TypeError:
            return {}
    if not all(has(tokens, pattern) for pattern in all_of):
        return {}
    if any_of is not None and not any(has(tokens, pattern) for pattern in any_of):
        return {}
    if any(has(tokens, pattern) for pattern in none_of):
        return {}
    return {k: v for k, v in values.items() if keys is None or any(has([k], p) for p in keys)}


def owner_of(caller, lifetime):
    return {"rank": caller, "job": (caller[0], None), "universe": (None, None)}[lifetime]


class Model:
    def __init__(self):
        self.entries = {}  # (segment, tokens): {key: (value, owner)}, oldest first.
        self.changes = []  # Of the request in hand: (segment, tokens, key, kind, value).

    def find(self, segment, query, limit=None):
        found = [
            (tokens, selected(query, tokens, {key: cell[0] for key, cell in cells.items()}))
            for (name, tokens), cells in self.entries.items()
            if name == segment
        ]
        return [entry for entry in found if entry[1]][:limit]

    def set(self, segment, tokens, key, value, owner):
        cells = self.entries.setdefault((segment, tokens), {})
        self.changes.append((segment, tokens, key, "changed" if key in cells else "added", value))
        cells[key] = (value, owner)

    def unset(self, segment, tokens, key):
        value, _ = self.entries[segment, tokens].pop(key)
        self.changes.append((segment, tokens, key, "deleted", value))

    def take(self, segment, query, limit=None):
        found = self.find(segment, query, limit)
        for tokens, values in found:
            for key in values:
                self.unset(segment, tokens, key)
        return found

    def count(self, segment, tokens, key):
        cell = self.entries.get((segment, identity(tokens)), {}).get(key)
        return unpack(cell[0]) if cell and isinstance(unpack(cell[0]), int) else None

    def do(self, caller, command):
        match command:
            case ["put", segment, tokens, values, overwrite, lifetime]:
                if not overwrite and {*values} & {
                    *self.entries.get((segment, identity(tokens)), ())
                }:
                    raise AlreadyExistsError("")
                for key, value in values.items():
                    self.set(segment, identity(tokens), key, value, owner_of(caller, lifetime))
            case ["increment", segment, tokens, key, by, lifetime]:
                fresh = (pack(0), owner_of(caller, lifetime))
                value, owner = self.entries.get((segment, identity(tokens)), {}).get(key, fresh)
                if not isinstance(unpack(value), int):
                    raise UsageError("")
                self.set(segment, identity(tokens), key, pack(unpack(value) + by), owner)
                return unpack(value) + by
            case ["get", segment, query, limit, required]:
                if required and not self.find(segment, query):
                    raise NotFoundError("")
                return self.find(segment, query, limit)
            case ["take", segment, query, limit]:
                return self.take(segment, query, limit)
            case ["delete", segment, query]:
                return len(self.take(segment, query))
            case ["delete_segment", segment]:
                self.take(segment, EVERYTHING)
            case ["segments"]:
                return sorted({"universe", *(s for (s, _), cells in self.entries.items() if cells)})
            case ["tokens", segment]:
                return sorted({t for tokens, _ in self.find(segment, EVERYTHING) for t in tokens})


class Reader:
    """A subscription: what the model expects it to be told, and what the registry told it."""

    def __init__(self, owner, segment, query, kinds=(), trigger=None):
        self.owner, self.segment, self.query = owner, segment, query
        self.kinds, self.trigger = kinds, trigger
        self.expected, self.told = [], []
        self.should_be_over = self.over = False

    def expect(self, tokens, key, kind, value):
        if selected(self.query, tokens, {key: value}):
            self.expected.append((tokens, key, kind, value))

    def receive(self, notice):
        if self.trigger:
            counts, found = notice
            self.told.append((counts, [(tuple(tokens), values) for tokens, values in found]))
        elif notice[0] == "subscribed":
            self.told.append(((), "", "subscribed", tuple(notice[3:])))
        else:
            kind, tokens, values, *_ = notice
            self.told += [(tuple(tokens), key, kind, value) for key, value in values.items()]

    def check(self):
        assert self.over == self.should_be_over
        if self.trigger:
            assert self.told == self.expected
        else:  # One command's keys have no order among themselves; each key's history has.
            place = operator.itemgetter(0, 1)
            assert sorted(self.told, key=place) == sorted(self.expected, key=place)


class RegistryAndModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.registry, self.model = Registry(), Model()
        self.readers = {}
        self.triggers = {}  # (segment, name): {"request", "owner", "holds", "counts"}

    def live(self, segment, trigger=None):
        return [
            reader
            for reader in self.readers.values()
            if (reader.segment, reader.trigger) == (segment, trigger) and not reader.should_be_over
        ]

    def settle(self):
        model = self.model
        model.entries = {place: cells for place, cells in model.entries.items() if cells}
        for segment, tokens, key, kind, value in model.changes:
            for reader in self.live(segment):
                if kind in reader.kinds:
                    reader.expect(tokens, key, kind, value)
        model.changes = []
        for (segment, name), trigger in self.triggers.items():
            request, held = trigger["request"], trigger["holds"]
            if held and request.once:
                continue
            counts = [model.count(segment, c.tokens, c.key) for c in request.counters]
            trigger["holds"] = None not in counts and self.satisfied(request.counters, counts)
            if trigger["holds"] and not held:
                trigger["counts"] = counts
                for reader in self.live(segment, name):
                    self.fire(reader, trigger)

    @staticmethod
    def satisfied(counters, counts):
        equal = set()
        for counter, count in zip(counters, counts, strict=True):
            if counter.at_least is None and counter.at_most is None:
                equal.add(count)
            if counter.at_least is not None and count < counter.at_least:
                return False
            if counter.at_most is not None and count > counter.at_most:
                return False
        return len(equal) <= 1

    def fire(self, reader, trigger):
        reader.expected.append((trigger["counts"], self.model.find(reader.segment, reader.query)))
        reader.should_be_over = trigger["request"].once

    def drop_triggers(self, chosen):
        for place in [place for place, trigger in self.triggers.items() if chosen(place, trigger)]:
            del self.triggers[place]
            for reader in self.live(*place):
                reader.should_be_over = True

    def join(self, id, new):
        for reader in self.live(new.segment):
            if "subscribed" in reader.kinds:
                reader.expected.append(((), "", "subscribed", new.owner))
        self.readers[id] = new

    @rule(caller=callers, batch=st.lists(writes, min_size=1, max_size=4))
    def write(self, caller, batch):
        self.execute(caller, batch)

    @rule(caller=callers, batch=st.lists(writes | commands, min_size=1, max_size=5))
    def execute(self, caller, batch):
        draft = copy.deepcopy(self.model)
        try:
            expected = [draft.do(caller, command) for command in batch]
        except (AlreadyExistsError, NotFoundError, UsageError) as error:
            with pytest.raises(type(error)):
                self.registry.execute(caller, batch)
            return
        assert self.registry.execute(caller, batch) == expected
        self.model = draft
        self.drop_triggers(lambda place, _: ["delete_segment", place[0]] in batch)
        self.settle()

    @precondition(lambda self: self.triggers)
    @rule(data=st.data(), by=numbers)
    def move_a_watched_counter(self, data, by):
        request = data.draw(st.sampled_from([t["request"] for t in self.triggers.values()]))
        counter = data.draw(st.sampled_from(request.counters))
        self.execute(
            (1, 0), [["increment", request.segment, counter.tokens, counter.key, by, "job"]]
        )

    @rule(
        caller=callers,
        segment=segments,
        query=queries(st.just([])),
        kinds=st.just(KINDS) | few(st.sampled_from(KINDS), 1),
        existing=st.booleans(),
    )
    def subscribe(self, caller, segment, query, kinds, existing):
        reader = Reader(caller, segment, query, kinds)
        for tokens, values in self.model.find(segment, query) if existing else ():
            for key, value in values.items():
                reader.expect(tokens, key, "added", value)
        self.join(
            self.registry.subscribe(caller, Subscribe(segment, query, kinds, existing)), reader
        )

    @precondition(lambda self: self.readers)
    @rule(data=st.data())
    def unsubscribe(self, data):
        id = data.draw(st.sampled_from(list(self.readers)))
        self.registry.unsubscribe(id)
        del self.readers[id]

    @rule(
        caller=callers,
        request=st.builds(AddTrigger, segments, trigger_names, counters, st.booleans(), lifetimes),
    )
    def add_trigger(self, caller, request):
        alone = sum(c.at_least is None and c.at_most is None for c in request.counters) == 1
        if alone or (request.segment, request.name) in self.triggers:
            with pytest.raises(UsageError if alone else AlreadyExistsError):
                self.registry.add_trigger(caller, request)
            return
        self.registry.add_trigger(caller, request)
        owner = owner_of(caller, request.lifetime)
        trigger = {"request": request, "owner": owner, "holds": False}
        self.triggers[request.segment, request.name] = trigger
        self.settle()

    @rule(caller=callers, segment=segments, name=trigger_names, query=query)
    def watch_trigger(self, caller, segment, name, query):
        reader = Reader(caller, segment, query, trigger=name)
        self.join(self.registry.watch_trigger(caller, WatchTrigger(segment, name, [query])), reader)
        trigger = self.triggers.get((segment, name))
        if trigger and trigger["holds"]:
            self.fire(reader, trigger)

    @rule(segment=segments, name=trigger_names)
    def cancel_trigger(self, segment, name):
        if (segment, name) in self.triggers:
            self.registry.cancel_trigger(segment, name)
            self.drop_triggers(lambda place, _: place == (segment, name))
        else:
            with pytest.raises(NotFoundError):
                self.registry.cancel_trigger(segment, name)

    @rule(job=st.sampled_from([1, 2]), rank=st.sampled_from([0, 1, None]))
    def end(self, job, rank):
        def gone(owner):
            return owner[0] == job and rank in (None, owner[1])

        if rank is None:
            self.registry.job_ended(job)
        else:
            self.registry.rank_ended(job, rank)
        for reader in self.readers.values():
            reader.should_be_over |= gone(reader.owner)
        self.drop_triggers(lambda _, trigger: gone(trigger["owner"]))
        for (segment, tokens), cells in self.model.entries.items():
            for key in [key for key, (_, owner) in cells.items() if gone(owner)]:
                self.model.unset(segment, tokens, key)
        self.settle()

    @invariant()
    def subscribers_were_told_all(self):
        for id, notices, last, _ in self.registry.deliveries():
            for notice in notices:
                self.readers[id].receive(unpack(notice))
            self.readers[id].over = last
            self.registry.acknowledge(id, sum(map(len, notices)))
        for reader in self.readers.values():
            reader.check()

    @invariant()
    def contents_and_sizes_agree(self):
        sizes = {"universe": 0}
        for (segment, tokens), cells in self.model.entries.items():
            texts = [*tokens, *cells]
            size = ENTRY_OVERHEAD + NAME_OVERHEAD * len(texts) + len("".join(texts))
            sizes[segment] = sizes.get(segment, 0) + size + sum(len(c[0]) for c in cells.values())
        description = self.registry.describe()
        assert {segment.name: segment.size for segment in description.segments} == sizes
        assert {(t.segment, t.name) for t in description.triggers} == set(self.triggers)
        for segment in "st":
            [found] = self.registry.execute(
                (None, None), [["get", segment, EVERYTHING, None, False]]
            )
            assert found == self.model.find(segment, EVERYTHING)


TestAgainstTheModel = RegistryAndModel.TestCase
TestAgainstTheModel.settings = settings(
    max_examples=40,
    stateful_step_count=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
