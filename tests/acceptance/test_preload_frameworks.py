"""--preload with the real NumPy and PyTorch: collectives, seeds and thread pools."""

import os

import pytest

from support.mpi_checks import sum_of
from support.needs import need
from support.programs import EXAMPLES, python

PATIENCE = 300
MODULES = "numpy.random,torch,torch.distributed"
DRAW = "import numpy, torch; say(numpy.random.rand(), torch.rand(1, dtype=torch.double).item())"
THREADS = """
    import ctypes, numpy, torch
    with open("/proc/self/maps") as maps:
        path = next(line.split()[-1] for line in maps if "numpy.libs/libscipy_openblas" in line)
    numpy.ones((200, 200)) @ numpy.ones((200, 200))
    torch.ones(200, 200) @ torch.ones(200, 200)
    say(rank, ctypes.CDLL(path).scipy_openblas_get_num_threads64_(), torch.get_num_threads())
"""


@pytest.fixture
def preloading(pyrun):
    return pyrun.using("--preload", MODULES)


def test_torch_distributed_on_one_host(preloading, torch_python):
    result = preloading.ok(
        "-np", 3, torch_python, EXAMPLES / "torch_allreduce.py", timeout=PATIENCE
    )
    said = [line for line in result.stdout.splitlines(True) if not line.startswith("[Gloo]")]
    assert (said, result.stderr) == ([sum_of(3)], "")


def test_torch_distributed_on_two_hosts(cluster, torch_python):
    flags = ["--preload", MODULES, "-H", cluster.hosts(2), "--nproc-per-node", 2]
    result = cluster.pyrun.ok(
        flags, torch_python, EXAMPLES / "torch_allreduce.py", timeout=PATIENCE
    )
    assert sum_of(4) in result.stdout


def test_a_resident_universe_imports_torch_once(pyrun, torch_python, tmp_path):
    (tmp_path / "mod.py").write_text("import os, torch; importer = os.getpid()")
    code = f"import mod; say(mod.importer); exec(open('{EXAMPLES}/torch_allreduce.py').read())"
    name = f"preload-{os.getpid()}"
    job = ["--universe", name, "--preload", "mod", "-np", 2, python(code, torch_python)]
    pyrun.pyorted("start", name).expect(0)
    try:
        first, second = (pyrun.ok(job, timeout=PATIENCE) for _ in range(2))
    finally:
        pyrun.pyorted("stop", name).expect(0)
    assert first.lines == second.lines
    assert sum_of(2) in second.stdout


def test_each_rank_has_its_own_seeds(preloading, torch_python):
    result = preloading.ok("-np", 3, python(DRAW, torch_python), timeout=PATIENCE)
    assert len(set(result.stdout.split())) == 6


def test_a_seed_that_an_import_chose_is_kept(pyrun, torch_python, tmp_path):
    text = "import numpy, torch; numpy.random.seed(7); torch.manual_seed(7); numpy.random.rand()"
    (tmp_path / "mod.py").write_text(text)
    program = python(f"import mod; {DRAW}", torch_python)
    alone = pyrun.ok("-np", 1, program, timeout=PATIENCE)
    assert (
        pyrun.ok("--preload", "mod", "-np", 2, program, timeout=PATIENCE).lines == alone.lines * 2
    )


@pytest.mark.parametrize("layout", ["one bound", "unlike"])
def test_thread_pools_are_those_of_fresh_ranks(pyrun, preloading, torch_python, layout):
    need(len(os.sched_getaffinity(0)) > 1, "all pools have one thread on one CPU")
    program = python(THREADS, torch_python)
    job = ["--bind-to", "core", "-np", 1, program]
    if layout == "unlike":
        first, second = (["-np", 1, "-env", "OMP_NUM_THREADS", n, program] for n in (1, 2))
        job = [first, ":", second]
    assert preloading.ok(job, timeout=PATIENCE).lines == pyrun.ok(job, timeout=PATIENCE).lines
