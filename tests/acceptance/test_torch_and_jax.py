"""The PyTorch and JAX examples, on one machine and on two hosts."""

import pytest

from support.mpi_checks import sum_of
from support.programs import EXAMPLES

PATIENCE = 300


@pytest.fixture(params=["torch", "jax"])
def example(request, torch_python):
    return [torch_python, EXAMPLES / f"{request.param}_allreduce.py"]


def test_two_jobs_on_one_host_do_not_meet(pyrun, example):
    jobs = {size: pyrun.start("-np", size, example) for size in (2, 3)}
    for size, job in jobs.items():
        assert sum_of(size) in job.finished(PATIENCE).expect(0).stdout


def test_two_hosts_with_torchruns_flags(cluster, example):
    flags = ["-H", cluster.hosts(3), "--nnodes", 2, "--nproc-per-node", 2]
    assert sum_of(4) in cluster.pyrun.ok(flags, example, timeout=PATIENCE).stdout


def test_two_hosts_under_slurm(slurm, example):
    salloc = slurm.pyrun.under("salloc", "--quiet", "-N2", "-n2")
    assert sum_of(2) in salloc.ok(example, timeout=PATIENCE).stdout


def test_one_rank_under_torchruns_flags(pyrun, torch_python):
    job = ["--nproc-per-node", 1, torch_python, EXAMPLES / "torch_allreduce.py"]
    assert sum_of(1) in pyrun.ok(job, timeout=PATIENCE).stdout
