"""Slurm's PMI-2 client on real hosts, over ssh and in an allocation."""

from support.pmi2 import exchange_output, pmi2_checks


def test_over_ssh(cluster):
    result = cluster.pyrun.ok("-H", "node01:2,node02:1,node03:1", pmi2_checks(), "exchange")
    assert result.lines == exchange_output([0, 0, 2, 3], "(vector,(0,1,2),(1,2,1))")


def test_under_slurm(slurm):
    pyrun = slurm.pyrun.under("salloc", "--quiet", "-N3", "--ntasks-per-node=1")
    assert pyrun.ok(pmi2_checks(), "exchange").lines == exchange_output(
        [0, 1, 2], "(vector,(0,3,1))"
    )
