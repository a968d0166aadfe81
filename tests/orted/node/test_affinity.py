from pyrun.orted.node.affinity import confine
from pyrun.protocol.jobmap import Seat


def masks(bound, callers):
    seats = [Seat(rank, 0, cpus) for rank, cpus in enumerate(bound)]
    seats, left, obeyed = confine(seats, callers, {0, 1, 2, 3})
    return [seat.cpus for seat in seats], left, obeyed


def test_a_caller_that_may_run_anywhere_changes_nothing():
    assert masks([None, (1,)], range(8)) == ([None, (1,)], {0, 1, 2, 3}, True)


def test_ranks_are_narrowed_to_the_callers_cpus():
    assert masks([None, (0, 1)], [1, 2]) == ([(1, 2), (1,)], {1, 2}, True)


def test_a_rank_never_leaves_its_booked_cores_nor_the_daemons():
    assert masks([(0,), (1,)], [1]) == ([(0,), (1,)], {1}, False)
    assert masks([None], [7]) == ([None], {0, 1, 2, 3}, False)
