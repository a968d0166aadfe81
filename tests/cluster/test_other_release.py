"""A head of another release can be stopped only on its own host, and pyorted says how."""

from support.universes import next_release, resident


def test_stop_says_what_to_run_on_the_heads_host(cluster):
    with resident(cluster.pyrun, "--contact-file", "contact") as universe:
        elsewhere = cluster.pyrun.under(cluster.enter("node01"))
        refused = next_release(elsewhere, "pyorted", "stop", "./contact").finished()
        refused.expect(125, "99.0", f"on the head's host, `pyorted stop {universe.address}`")
        assert universe.json("status")["state"] == "ready"
