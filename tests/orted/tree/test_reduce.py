from pyrun.orted.tree.reduce import Reduction
from pyrun.protocol import tree
from pyrun.protocol.membership import split
from pyrun.protocol.report import Failure

JOB = 1


class Member:
    def __init__(self):
        self.got = []
        self.send = self.got.append


def reduction_of_two(window=tree.OUTPUT_WINDOW):
    left, right, up = Member(), Member(), []
    return Reduction(JOB, 0, [left, right], [right], up.append, window), left, right, up


def failure(rank, time, host):
    return Failure("exit", 3, time, JOB, [rank], [host])


def test_a_barrier_goes_up_once_with_everybodys_data():
    reduction, left, right, up = reduction_of_two()
    reduction.up(left, tree.Contribution(JOB, 0, "fence", 0, b"a"))
    assert up == []
    reduction.up(right, tree.Contribution(JOB, 0, "fence", 0, b"b"))
    assert up == [tree.Contribution(JOB, 0, "fence", 0, b"ab")]


def test_no_barrier_is_released_without_a_lost_childs_ranks():
    reduction, left, right, up = reduction_of_two()
    reduction.drop(right)
    reduction.up(left, tree.Contribution(JOB, 0, "fence", 0, b"a"))
    assert up == []


def test_failures_and_the_end_pass_stalled_output_but_its_end_does_not():
    reduction, left, right, up = reduction_of_two(window=1)
    lines = [tree.Output(JOB, 0, 0, 1, 0.0, text) for text in (b"one\n", b"two\n")]
    for line in lines:
        reduction.up(left, line)
    reduction.up(left, tree.Failed(JOB, 0, failure(0, 2.0, "a")))
    for member, failed in (left, failure(0, 2.0, "a")), (right, failure(1, 1.0, "b")):
        for message in (
            tree.Started(JOB, 0),
            tree.Ended(JOB, 0, [failed], []),
            tree.OutputEnded(JOB, 0),
        ):
            reduction.up(member, message)
    assert list(map(type, up)) == [tree.Output, tree.Failed, tree.Started, tree.Ended]
    assert [(each.ranks, each.hosts) for each in up[-1].failures] == [([1, 0], ["b", "a"])]
    reduction.down(tree.Credit(JOB, 0, tree.CREDIT_STEP))
    assert up[4:] == [lines[1], tree.OutputEnded(JOB, 0)]


def test_a_child_gets_credit_only_for_what_has_been_passed_on():
    reduction, left, _, _ = reduction_of_two(window=1)
    chunk = tree.Output(JOB, 0, 0, 1, 0.0, bytes(tree.CREDIT_STEP))
    reduction.up(left, chunk)
    reduction.up(left, chunk)
    assert left.got == [tree.Credit(JOB, 0, tree.CREDIT_STEP + tree.OUTPUT_COST)]


def test_input_goes_only_to_its_reader_and_a_lost_one_wants_no_more():
    reduction, left, right, up = reduction_of_two()
    reduction.down(tree.Stdin(JOB, 0, b"text"))
    assert (left.got, right.got, up) == ([], [tree.Stdin(JOB, 0, b"text")], [])
    reduction.drop(right)
    assert up == [tree.StdinTaken(JOB, 0, False)]


def test_hosts_are_split_into_even_runs_in_order():
    assert split(range(10), 4) == [range(2), range(2, 5), range(5, 7), range(7, 10)]
    assert split("ab", 32) == ["a", "b"]
