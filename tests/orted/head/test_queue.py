"""The queue, without daemons: which job starts when, and on what."""

from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from pyrun.mappers.machine import read_topology
from pyrun.orted.head.queue import Queue
from pyrun.protocol.errors import MappingError
from pyrun.protocol.placement import NodeOffer
from support import maps
from support.needs import need_hwloc

# Two packages of two cores, and four GPUs.
need_hwloc()
TOPOLOGY = read_topology(str(Path(maps.CONFORMANCE).with_name("gpus.xml")), {})


class Line:
    """A queue whose jobs have names. Each call returns the names of those that leave it."""

    def __init__(self, **slots):
        """A node's slots are stated, or None for its four cores."""
        self.queue = Queue()
        self.outcomes = {}
        for name, stated in slots.items():
            self.join(name, stated)

    def join(self, name, stated):
        self.queue.add_node(NodeOffer(name, 4, 4, stated, TOPOLOGY), stated or 4)
        return self.advance()

    def lose(self, name):
        self.queue.remove_node(name)
        return self.advance()

    def submit(self, job, line, first=False):
        self.queue.submit(job, maps.placement(line), first)
        return self.advance()

    def end(self, job):
        self.queue.release(job)
        return self.advance()

    def advance(self):
        left = dict(self.queue.advance())
        self.outcomes |= left
        return list(left)

    def hosts(self, job):
        return maps.hosts(self.outcomes[job])


def test_jobs_take_the_slots_that_are_free_and_otherwise_start_in_order():
    line = Line(a=2, b=2)
    assert line.submit("one", "-n 1") == ["one"]
    assert line.submit("three", "-n 3") == ["three"]
    assert line.hosts("three") == "a b b"
    assert line.submit("x", "-n 2") == line.submit("y", "-n 2") == line.end("one") == []
    assert line.end("three") == ["x", "y"]


def test_a_job_that_takes_all_slots_waits_for_all_of_them():
    line = Line(a=2, b=2)
    line.submit("one", "-n 1")
    assert line.submit("all", "") == []
    assert line.end("one") == ["all"]
    assert line.hosts("all") == "a a b b"


def test_small_jobs_fill_a_gap_but_do_not_starve_a_large_one():
    line = Line(a=4)
    line.submit("old", "-n 2")
    assert line.submit("large", "-n 4") == []
    assert line.submit("small", "-n 1") == ["small"]
    assert line.end("old") == []
    # Now only an overtaker is in its way, and a stream of them would keep it out for ever.
    assert line.submit("late", "-n 1") == []
    assert line.end("small") == ["large"]
    assert line.end("large") == ["late"]


def test_a_node_that_the_first_in_line_will_not_use_stays_in_use():
    line = Line(a=2, b=1)
    line.submit("old", "-n 1 -H a")
    line.submit("large", "-n 2 -H a")
    assert line.submit("small", "-n 1 -H a") == ["small"]
    assert line.end("old") == []
    assert line.submit("elsewhere", "-n 1 -H b") == ["elsewhere"]


def test_withdrawing_the_first_in_line_lets_the_next_go():
    line = Line(a=4)
    line.submit("old", "-n 2")
    line.submit("large", "-n 4")
    line.submit("small", "-n 1")
    line.end("old")
    assert line.submit("next", "-n 2") == []
    assert line.end("large") == ["next"]


def test_a_restarted_job_goes_first():
    line = Line(a=1)
    line.submit("old", "-n 1")
    line.submit("new", "-n 1")
    line.submit("again", "-n 1", first=True)
    assert line.end("old") == ["again"]


def test_only_stated_slots_refuse_a_job_and_without_them_it_runs_alone():
    stated, unstated = Line(a=4), Line(a=None)
    assert stated.submit("large", "-n 9") == ["large"]
    assert isinstance(stated.outcomes["large"], MappingError)

    unstated.submit("old", "-n 1")
    assert unstated.submit("large", "-n 9") == []
    assert unstated.end("old") == ["large"]
    assert unstated.submit("small", "-n 1") == []
    assert unstated.end("large") == ["small"]


def test_bound_jobs_wait_for_cores_though_slots_are_free():
    line = Line(a=8)
    line.submit("x", "-n 3 --bind-to core")
    assert line.submit("y", "-n 1 --bind-to core") == ["y"]
    assert sorted(cpu for job in "xy" for cpu in maps.cpus(line.outcomes[job])) == [
        [0],
        [1],
        [2],
        [3],
    ]
    assert line.submit("z", "-n 1 --bind-to core") == []
    assert line.end("y") == ["z"]


def test_jobs_wait_for_gpus_though_slots_are_free():
    line = Line(a=8)
    line.submit("x", "-n 1 --gpus-per-rank 3")
    assert line.submit("y", "-n 1 --gpus-per-rank 2") == []
    assert line.submit("z", "-n 1 --gpus-per-rank 1") == ["z"]
    taken = [gpu for job in "xz" for gpu in line.outcomes[job].gpus_taken("a")]
    assert sorted(taken) == [0, 1, 2, 3]
    assert line.end("x") == ["y"]


def test_a_spawned_job_starts_at_once_and_its_slots_count():
    line = Line(a=1)
    line.submit("parent", "-n 1")
    line.submit("next", "-n 1")
    assert line.queue.place_now("child", maps.placement("-n 2 --oversubscribe")).size == 2
    assert line.end("parent") == []
    assert line.end("child") == ["next"]


def test_nodes_come_and_go_under_waiting_jobs():
    line = Line(a=1, b=1)
    line.submit("both", "-n 2")
    line.submit("wide", "-n 2")
    line.submit("narrow", "-n 1")
    assert line.join("c", 1) == ["narrow"]
    line.lose("a")
    assert line.lose("b") + line.end("narrow") == ["wide"]
    assert isinstance(line.outcomes["wide"], MappingError)

    line.join("a", 1)  # Back, and empty, before the job that it had is released.
    line.end("both")
    assert line.queue.ledger.free == line.queue.capacity == 2


REQUESTS = [
    *("-n 1", "-n 2", "-n 5", "-n 8", "", "-n 1 -H b", "-n 2 --map-by node"),
    *("-n 1 --bind-to core", "-n 3 --bind-to core", "-n 1 --map-by slot:PE=2"),
    *("-n 1 --gpus-per-rank 1", "-n 2 --gpus-per-rank 2"),
]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.sampled_from(REQUESTS) | st.integers(0, 9), min_size=10, max_size=40))
def test_nothing_is_held_twice_and_every_job_gets_its_turn(steps):
    line, running = Line(a=4, b=4), []

    def check():
        for host in "ab":
            here = [m for m in map(line.outcomes.get, running) if host in m.hosts]
            assert sum(each.count_on(host) for each in here) <= 4
            cpus = [cpu for each in here for cpu in each.cpus_taken(host)]
            gpus = [gpu for each in here for gpu in each.gpus_taken(host)]
            assert len(cpus) == len(set(cpus)) and len(gpus) == len(set(gpus))

    for job, step in enumerate(steps):
        if isinstance(step, str):
            running += line.submit(job, step)
        elif running:
            running += line.end(running.pop(step % len(running)))
        check()
    while running:
        running += line.end(running.pop())
        check()
    assert len(line.outcomes) == sum(isinstance(step, str) for step in steps)
    assert line.queue.ledger.free == 8


def test_the_news_of_a_refusal_may_withdraw_the_jobs_behind_it():
    line = Line(a=3, b=1)
    for job, size in ("running", 2), ("first", 3), ("too large", 4):
        line.submit(job, f"-n {size}")
    line.queue.submit("withdrawn", maps.placement("-n 1"))
    line.queue.remove_node("b")
    outcomes = line.queue.advance()
    assert next(outcomes)[0] == "too large"
    line.queue.release("withdrawn")
    assert list(outcomes) == []
