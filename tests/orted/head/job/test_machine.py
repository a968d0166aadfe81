"""The state machine of a job: each race is a list of events."""

from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from pyrun.orted.head.job.machine import (
    AwaitRejoin,
    Fault,
    Finish,
    FreeSlots,
    GraceExpired,
    JobLaunched,
    JobMachine,
    OutOfTime,
    OutputDelivered,
    Phase,
    Placed,
    RanksEnded,
    Rejoined,
    Requeue,
    Restart,
    StartGraceTimer,
    StartJob,
    Stop,
)
from pyrun.protocol.membership import Leaving, NodesLost
from pyrun.protocol.report import Failure
from support.maps import dry_run_map, placement

MAP = dry_run_map(placement("-H a:1,b:1"))
CRASH = Failure("signal", 139, 1.0, 1, [3])
FALLOUT = Failure("exit", 1, 2.0, 1, [0])
CTRL_C = Failure("interrupt", 130, 3.0, 1)


def running(*jobs, keep_going=False, max_restarts=0):
    machine = JobMachine(1, keep_going, max_restarts)
    for job in jobs or [1]:
        assert machine.handle(Placed(job, MAP)) == [StartJob(job, MAP)]
        assert machine.handle(JobLaunched(job)) == []
    return machine


def end(machine, job=1, failures=()):
    machine.handle(RanksEnded(job, list(failures)))
    return machine.handle(OutputDelivered(job))


def test_a_family_is_finished_only_when_all_its_output_is_in():
    machine = running(1, 2)
    assert end(machine, 1) == []
    assert end(machine, 2) == [Finish([])]


def test_no_attempt_follows_a_time_limit_that_passes_while_output_is_delivered():
    machine = running(max_restarts=3)
    assert machine.handle(RanksEnded(1, [CRASH])) == []
    assert machine.handle(OutOfTime()) == []
    assert machine.handle(OutputDelivered(1)) == [Finish([CRASH])]


def test_a_failure_stops_what_is_alive_and_then_kills_it():
    machine = running(1, 2, 3)
    end(machine, 2)
    assert machine.handle(Fault(CRASH)) == [Stop([1, 3], SIGTERM), StartGraceTimer()]
    assert machine.handle(Fault(FALLOUT)) == []
    end(machine, 1)
    assert machine.handle(GraceExpired()) == [Stop([3], SIGKILL, spare_helpers=True)]
    assert end(machine, 3) == [Finish([CRASH, FALLOUT])]


def test_the_cause_is_what_happened_first_not_what_was_heard_first():
    machine = running()
    machine.handle(Fault(FALLOUT))
    assert end(machine, failures=[FALLOUT, CRASH]) == [Finish([CRASH, FALLOUT])]


def test_an_interrupt_passes_its_signal_on_and_only_sigkill_cuts_the_grace_short():
    machine = running()
    assert machine.handle(Fault(CTRL_C, SIGINT)) == [Stop([1], SIGINT), StartGraceTimer()]
    assert machine.handle(Fault(CTRL_C, SIGTERM)) == []
    assert machine.handle(Fault(CTRL_C, SIGKILL)) == [Stop([1], SIGKILL)]
    assert machine.handle(GraceExpired()) == []


def test_a_job_that_is_withdrawn_from_the_queue_is_finished_exactly_once():
    machine = JobMachine(1, False, 3)
    assert machine.handle(Fault(CTRL_C)) == [Finish([CTRL_C])]
    for late in Fault(CTRL_C), GraceExpired(), JobLaunched(1):
        assert machine.handle(late) == []


def test_keep_going_outlasts_a_rank_but_not_a_node():
    machine = running(keep_going=True)
    assert machine.handle(Fault(CRASH)) == []
    assert machine.handle(Fault(Failure("node", 125, 2.0)))[0] == Stop([1], SIGTERM)
    assert end(machine)[0].failures[0] == CRASH


def test_each_attempt_has_its_own_failures_and_the_last_is_the_verdict():
    machine = running(max_restarts=1)
    assert end(machine, failures=[CRASH]) == [Restart([CRASH]), StartJob(1, MAP)]
    assert (machine.phase, machine.restarts) == (Phase.PLACED, 1)
    machine.handle(JobLaunched(1))
    assert machine.handle(GraceExpired()) == []  # The timer of the attempt before.
    assert end(machine, failures=[FALLOUT]) == [Finish([FALLOUT])]


@pytest.mark.parametrize("kind", ["interrupt", "timeout", "start"])
def test_some_failures_rule_a_restart_out_even_as_fallout(kind):
    machine, final = running(max_restarts=1), Failure(kind, 1, 5.0)
    machine.handle(Fault(CRASH))
    machine.handle(Fault(final))
    assert end(machine) == [Finish([CRASH, final])]


def test_slots_are_freed_ahead_of_the_output_once_no_attempt_can_follow():
    assert running(max_restarts=1).handle(RanksEnded(1, [])) == [FreeSlots(1)]
    assert running().handle(RanksEnded(1, [CRASH])) == [FreeSlots(1)]
    assert running(max_restarts=1).handle(RanksEnded(1, [CRASH])) == []


def test_a_node_that_is_lost_with_output_fails_the_job_but_one_that_leaves_does_not():
    machine = running()
    machine.handle(RanksEnded(1, []))
    assert machine.handle(Leaving("a", 1.0)) == machine.handle(NodesLost(["c"], "", 1.0)) == []
    machine.handle(NodesLost(["b"], "", 2.0))
    [finish] = machine.handle(OutputDelivered(1))
    [failure] = finish.failures
    assert (failure.status, failure.hosts) == (125, ["b"]) and "output" in failure.detail


def test_a_restart_waits_for_the_nodes_that_were_only_cut_off():
    machine = running(max_restarts=1)
    machine.handle(NodesLost(["c", "a"], "", 1.0))
    assert end(machine)[1:] == [AwaitRejoin(["a"])]
    assert machine.handle(Rejoined()) == [Requeue()]
    assert machine.handle(Rejoined()) == []
