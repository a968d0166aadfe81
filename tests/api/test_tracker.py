"""What a client owes the head, whichever client it is."""

from pyrun.client.tracker import JobTracker
from pyrun.protocol import client
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.report import JobResult
from pyrun.protocol.tree import CREDIT_STEP, OUTPUT_COST

MAP = JobMap("a", [1], [], [], [])


def replies_to(tracker, *messages):
    for message in messages:
        tracker.feed(message)
    return tracker.take_replies()


def test_credit_is_returned_in_steps_and_for_each_job():
    tracker, half = JobTracker(7), bytes(CREDIT_STEP // 2)
    first, child = (client.Printed(7, job, 0, 1, 0.0, half) for job in (1, 2))
    assert replies_to(tracker, first, child) == []
    assert replies_to(tracker, first) == [client.Written(7, 1, 2 * (len(half) + OUTPUT_COST))]
    assert replies_to(tracker, first) == []


def test_a_restart_answers_the_open_request_and_rewinds_the_input():
    tracker = JobTracker(7)
    tracker.feed(client.InputWanted(7))
    tracker.give_input(b"abc")
    assert (tracker.wants_input, tracker.input_position) == (False, 3)
    replies = replies_to(tracker, client.InputWanted(7), client.Restarting(7, JobResult(1, 3)))
    assert replies == [client.Input(7, b"abc"), client.Input(7, b"")]
    assert (tracker.wants_input, tracker.input_position) == (False, 0)


def test_each_attempt_keeps_the_maps_of_its_own_jobs():
    tracker, failed, passed = JobTracker(7), JobResult(1, 3), JobResult(1, 0)
    job, child = client.Launched(7, 1, None, MAP), client.Launched(7, 2, 1, MAP)
    replies_to(tracker, job, child, client.Restarting(7, failed), job, client.Finished(7, passed))
    assert tracker.attempts == [(failed, {1: MAP, 2: MAP}), (passed, {1: MAP})]
