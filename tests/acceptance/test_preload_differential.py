"""Real programs, with and without preloading: seeded runs agree, and unseeded ranks differ."""

import json
import os
import re
from pathlib import Path

import pytest

from pyrun.orted.inside.warm.survey import COVERED
from support.mpi_checks import QUICK, sum_of
from support.needs import need
from support.programs import EXAMPLES, python

PATIENCE = 300
PROGRAMS = Path(__file__).with_name("preloaded")
MODULES = "numpy.random,torch,torch.distributed"
UNASKED, AUTO = ("--max-restarts", 1), ("--preload", "auto")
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


def both_ways(pyrun, interpreter, program, flags, **options):
    """The modules that were shared, and what pyrun said."""

    def results(*flags):
        job = [*flags, "-np", 2, interpreter, PROGRAMS / program]
        said = pyrun.ok(job, timeout=PATIENCE, **options).stderr
        files = [pyrun.cwd / f"result{rank}.json" for rank in (0, 1)]
        found = [json.loads(file.read_text()) for file in files]
        for file in files:
            file.unlink()
        return found, [line for line in said.splitlines() if line.startswith("pyrun:")]

    (fresh, _), (forked, said) = results(), results(*flags)
    assert [each["seeded"] for each in forked] == [each["seeded"] for each in fresh]
    for draws in zip(*(each["unseeded"] for each in fresh + forked), strict=True):
        assert len(set(draws)) == 4
    return set(forked[0]["shared"]), said


def test_each_library_that_is_preloaded_unasked_has_a_program():
    text = "".join(path.read_text() for path in PROGRAMS.glob("*.py"))
    assert set(COVERED) <= set(re.findall(r"^(?:import|from) (\w+)", text, re.MULTILINE))


def test_numpy_scipy_pandas_and_scikit_learn(pyrun, torch_python):
    shared, said = both_ways(pyrun, torch_python, "scientific.py", UNASKED)
    assert {"numpy", "scipy.stats", "pandas", "sklearn.ensemble"} <= shared
    assert not said


def test_torch(pyrun, torch_python):
    shared, said = both_ways(pyrun, torch_python, "with_torch.py", UNASKED)
    assert {"torch", "torch._dynamo"} <= shared
    assert not said


def test_lightning_and_transformers(pyrun, torch_python):
    shared, [said] = both_ways(pyrun, torch_python, "with_lightning.py", AUTO)
    assert {"torch", "transformers.models.gpt2.modeling_gpt2"} <= shared
    assert "lightning" not in shared
    assert re.search(r"each rank: lightning.* reads \w*RANK", said)


def test_mpi4py(pyrun, mpi):
    shared, said = both_ways(pyrun, mpi.python, "with_mpi4py.py", UNASKED, env=QUICK)
    assert "mpi4py" in shared
    assert not said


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


def test_a_module_may_seed_or_keep_a_generator(pyrun, torch_python, tmp_path):
    modules = {
        "kept": "import numpy; draw = numpy.random.default_rng().random",
        "by_pid": "import numpy, os; draw = numpy.random.RandomState(os.getpid()).rand",
        "by_clock": "import numpy, time; numpy.random.seed(time.time_ns() % 2**32)\n"
        "draw = numpy.random.rand",
        "of_torch": "import os, torch; own = torch.Generator().manual_seed(os.getpid())\n"
        "def draw(): return torch.rand(1, generator=own).item()",
        "fixed": "import torch; torch.manual_seed(7)\ndef draw(): return torch.rand(1).item()",
    }
    for name, text in modules.items():
        (tmp_path / f"{name}.py").write_text(text)
    names = ",".join(modules)
    program = python(f"import {names}; say(*[each.draw() for each in ({names})])", torch_python)
    result = pyrun.ok("--preload", names, "-np", 2, program, timeout=PATIENCE)
    columns = zip(*map(str.split, result.lines), strict=True)
    assert [len(set(column)) for column in columns] == [2, 2, 2, 2, 1]


@pytest.mark.parametrize("layout", ["one bound", "unlike"])
def test_thread_pools_are_those_of_fresh_ranks(pyrun, preloading, torch_python, layout):
    need(len(os.sched_getaffinity(0)) > 1, "all pools have one thread on one CPU")
    program = python(THREADS, torch_python)
    job = ["--bind-to", "core", "-np", 1, program]
    if layout == "unlike":
        first, second = (["-np", 1, "-env", "OMP_NUM_THREADS", n, program] for n in (1, 2))
        job = [first, ":", second]
    assert preloading.ok(job, timeout=PATIENCE).lines == pyrun.ok(job, timeout=PATIENCE).lines
