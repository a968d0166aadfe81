"""The command gives up on daemons that are stuck, and on no others."""

from pyrun.launcher.options.command_line import parse
from pyrun.launcher.session.watchdog import TICK, Watchdog


def watchdog(*flags, own_head=False, **environ):
    return Watchdog(parse([*flags, "-np", "1", "true"], environ).spec, own_head)


def found_in(dog, seconds, answering):
    found = set()
    for _ in range(int(seconds / TICK)):
        found.add(diagnosis := dog.tick(TICK))
        if answering and diagnosis == "probe":
            dog.heard(news=False)
    return found - {None, "probe"}


def test_ranks_and_helpers_have_their_time_while_the_head_answers():
    dog = watchdog("--grace", "100")
    dog.interrupted(kill=False)
    assert found_in(dog, 200, answering=True) == set()
    assert found_in(dog, 6, answering=True) == {"node"}


def test_slurm_may_give_more_than_the_default_grace_period():
    dog = watchdog(SLURM_JOB_ID="1", SLURM_JOB_NODELIST="a", SLURM_TASKS_PER_NODE="1")
    dog.interrupted(kill=False)
    assert found_in(dog, 600, answering=True) == set()


def test_our_own_head_is_not_killed_within_the_grace_period():
    dog = watchdog("--grace", "100", own_head=True)
    dog.interrupted(kill=False)
    assert found_in(dog, 99, answering=False) == {"quiet"}
    assert "head" in found_in(dog, 2, answering=False)


def test_the_queue_a_suspension_and_a_slow_reader_are_not_the_heads_silence():
    dog = watchdog("--timeout", "1")
    assert found_in(dog, 100, answering=False) == set()
    dog.launched()
    assert dog.tick(3600) == "probe"
    dog.writing(True)
    assert found_in(dog, 100, answering=False) == set()
    dog.writing(False)
    assert found_in(dog, 4, answering=False) == set()
    assert found_in(dog, 2, answering=False) == {"head"}
