"""The whole runtime, simulated: random schedules, and proof that they find faults."""

import asyncio

import pytest

from pyrun.orted.head.job.machine import FreeSlots, JobMachine
from pyrun.orted.head.membership import Membership, NodeState, Offer
from support import schedules, simulated_copies
from support.simulation import CHUNK, CORES, Plan, simulate

SEEDS, SHARDS = 2000, 8


@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SHARDS))]
)
def test_no_schedule_breaks_a_promise(shard):
    schedules.check(range(shard, SEEDS, SHARDS))


def test_the_rare_schedules_that_have_found_a_fault():
    schedules.check([3564, 5189, 51308, 51357])


def overlook_losses_after_the_ranks_end(patch):
    real = JobMachine._lose
    patch.setattr(JobMachine, "_lose", lambda self, e: real(self, e) if self.attempt.alive else [])


def withdraw_only_the_first_node_that_leaves(patch):
    real = Membership.leaving

    def leaving(self, name):
        return [] if NodeState.LEAVING in self.states.values() else real(self, name)

    patch.setattr(Membership, "leaving", leaving)


def free_the_slots_between_attempts(patch):
    def free(self, job):
        self._slots = None if job == self._job else self._slots
        return [FreeSlots(job)]

    patch.setattr(JobMachine, "_free_slots", free)


def offer_a_node_before_its_topology_is_in(patch):
    def joined(self, names):
        self._unsurveyed.update(names)
        self._set(names, NodeState.READY)
        return [Offer(names), *(self._ask() if self._wants_topologies else [])]

    patch.setattr(Membership, "joined", joined)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (overlook_losses_after_the_ranks_end, "Output was lost"),
        (withdraw_only_the_first_node_that_leaves, "which is leaving|Output was lost"),
        (free_the_slots_between_attempts, "lost its slots"),
        (offer_a_node_before_its_topology_is_in, "topology of . is not known"),
    ],
)
def test_the_schedules_find_a_fault_that_is_put_in(fault, finding, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        schedules.check(range(SEEDS))


def test_a_client_that_does_not_read_has_no_more_jobs_started_and_delays_no_other():
    async def scenario(world):
        stalled, other = world.connect(), world.connect()
        stalled.stall()
        jobs = [stalled.submit(Plan(chunks=6)) for _ in range(300)]
        await asyncio.sleep(100)
        assert stalled.heads_end.backlog < (8 << 20) + 5 * CORES * 6 * len(CHUNK)
        await other.submit(Plan(ranks=CORES)).finished.wait()
        stalled.resume()
        for job in jobs:
            await job.finished.wait()
        assert {(job.status, job.received) for job in jobs} == {(0, 6 * len(CHUNK))}

    simulate(scenario)


@pytest.mark.parametrize("method", ["_act", "_receive", "_change", "_tell"])
def test_an_exception_in_the_head_ends_one_job_and_frees_its_slots(method):
    async def scenario(world):
        client = world.connect()
        victim, bystander = client.submit(Plan(seconds=5)), client.submit(Plan(seconds=10))
        await asyncio.sleep(1)
        world.inject(victim, method, 1)
        await bystander.finished.wait()
        await asyncio.sleep(1)
        assert (victim.status, bystander.status, world.leaks()) == (125, 0, [])
        assert "Injected" in victim.results[0].refusal.message

    simulate(scenario)


def test_a_head_whose_own_link_breaks_has_failed():
    async def scenario(world):
        world.root.parent.abort("A bug.")
        await world.head.stopping.wait()
        return world.head.failure

    assert "The head has failed" in simulate(scenario).message


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(2))
def test_an_elastic_job_of_copies_survives_every_schedule(shard):
    for seed in range(shard, 200, 2):
        simulated_copies.check(seed)


def test_those_schedules_notice_a_loss_that_is_counted_as_a_restart(monkeypatch):
    monkeypatch.setattr("pyrun.orted.head.job.driver._SETTLE", 0)
    with pytest.raises(AssertionError, match="was counted"):
        for seed in range(200):
            simulated_copies.check(seed)
