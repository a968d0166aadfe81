"""The membership machine: which nodes are on offer."""

from pyrun.orted.head.membership import AskTopologies, Membership, NodeState, Offer, Withdraw


def surveyed(*names):
    members = Membership()
    assert members.joined(list(names)) == [Offer(list(names))]
    assert members.want_topologies() == [AskTopologies()]
    assert members.surveyed(failed=False) == [Offer([])]
    return members


def test_a_node_that_joins_during_a_survey_waits_for_the_next():
    members = surveyed("a")
    assert members.joined(["b"]) == [AskTopologies()]
    assert members.joined(["c"]) == []
    assert members.surveyed(failed=False) == [Offer(["b"]), AskTopologies()]
    assert members.surveyed(failed=False) == [Offer(["c"])]


def test_a_node_that_leaves_while_it_joins_is_never_offered():
    members = surveyed("a")
    members.joined(["b"])
    assert members.leaving("b") == []
    assert members.surveyed(failed=False) == [Offer([])]
    assert not members.joining


def test_after_a_failed_survey_the_node_is_offered_and_asked_again_on_demand():
    members = surveyed("a")
    members.joined(["b"])
    assert members.surveyed(failed=True) == [Offer(["b"])]
    assert members.want_topologies() == [AskTopologies()]


def test_nodes_below_a_lost_one_are_expected_back_unless_they_were_leaving():
    members = surveyed("a", "b", "c")
    assert members.leaving("c") == [Withdraw(["c"])]
    assert members.lost("a", ["b", "c"]) == [Withdraw(["a", "b"])]
    assert list(members.states.values()) == [NodeState.LOST, NodeState.EXPECTED, NodeState.LOST]
