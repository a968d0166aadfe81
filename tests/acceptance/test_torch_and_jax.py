"""The PyTorch and JAX examples, on one machine and on two hosts."""

import sys
import zipfile
from textwrap import dedent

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


def test_one_rank(pyrun, example):
    assert sum_of(1) in pyrun.ok("-n", 1, example, timeout=PATIENCE).stdout


def test_two_hosts_whose_own_names_resolve_to_127_0_1_1(cluster, torch_python):
    example = torch_python, EXAMPLES / "torch_allreduce.py"
    table = (cluster.folder / "hosts").read_text()
    for host in cluster.nodes[:2]:
        cluster.write(host, "hosts", table.replace(cluster.address(host) + " ", "127.0.1.1 "))
    assert sum_of(2) in cluster.one_rank_each(2).ok(example, timeout=PATIENCE).stdout


@pytest.mark.parametrize("flags", [[], ["--preload", "auto"]], ids=["plain", "preloaded"])
def test_rank_0_saves_a_whole_checkpoint_when_all_ranks_raise(pyrun, torch_python, tmp_path, flags):
    (tmp_path / "train.py").write_text(
        dedent("""
        import torch
        torch.distributed.init_process_group("gloo")
        state = [torch.ones(1 << 20) for _ in range(25)]
        file = open("last.pt", "wb") if torch.distributed.get_rank() == 0 else None
        try:
            torch.distributed.barrier()
            raise RuntimeError("the loss is NaN")
        finally:
            if file:
                torch.save(state, file)
        """)
    )
    line = flags, "--python", torch_python, "--nproc-per-node", 2, "train.py"
    pyrun(line, timeout=PATIENCE).expect(1, "the loss is NaN")
    with zipfile.ZipFile(tmp_path / "last.pt") as checkpoint:
        assert sum(each.file_size for each in checkpoint.infolist()) > 25 << 22


def test_a_called_function_at_one_rank_with_a_dataset_of_the_scripts(pyrun, torch_python, tmp_path):
    (tmp_path / "train.py").write_text(
        dedent(f"""
        import pyrun
        class Squares:
            def __len__(self): return 3
            def __getitem__(self, index): return index**2
        def train():
            import torch
            torch.distributed.init_process_group("gloo")
            workers = dict(num_workers=1, multiprocessing_context="spawn")
            return [int(each) for each in torch.utils.data.DataLoader(Squares(), **workers)]
        print(pyrun.call(train, np=1, python={str(torch_python)!r}))
        """)
    )
    result = pyrun.run(sys.executable, "train.py", timeout=PATIENCE).expect(0)
    assert result.stdout.splitlines()[-1] == "[[0, 1, 4]]"
