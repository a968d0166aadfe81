"""--preload auto, its use unasked in jobs that may restart, and the hint."""

import pytest

from support.preloading import writer

NOTED = "import os; pid = os.getpid()\n"
# Prints those of the modules that came from a warm process.
SHARED = """
import os, sys
modules = sorted(sys.modules.items())
pids = [(name, vars(each).get("pid")) for name, each in modules if name != "__main__"]
print(*[name for name, pid in pids if isinstance(pid, int) and pid != os.getpid()])
"""
LAZY = """
def __getattr__(name):
    if name != "Model":
        raise AttributeError(name)
    from .modeling import Model
    return Model
"""


@pytest.fixture
def write(tmp_path):
    """There are stand-ins for some installed libraries."""
    write = writer(tmp_path)
    for name in "numpy/__init__", "torch/__init__", "torch/_dynamo", "unknown":
        write(f"site-packages/{name}.py", NOTED)
    write("site-packages/transformers/__init__.py", NOTED + LAZY)
    write("site-packages/transformers/modeling.py", NOTED + "class Model: pass")
    write("own.py", NOTED.replace("; ", "\nimport numpy\n"))
    return write


@pytest.fixture
def run(pyrun, tmp_path):
    def run(*args, **env):
        return pyrun(*args, env={"PYTHONPATH": str(tmp_path / "site-packages"), **env})

    return run


@pytest.fixture
def shared(run, write):
    def shared(text, *flags, **env):
        write("program.py", text + SHARED)
        result = run(*flags, "-np", 1, "program.py", **env).expect(0)
        assert result.stderr == ""
        return result.stdout.split()

    return shared


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("'''Text.'''\nimport unknown, own", ["numpy", "own", "unknown"]),
        ("import numpy\nx = 1\nimport unknown", ["numpy"]),
        ("from transformers import Model", ["transformers", "transformers.modeling"]),
        ("import torch\ndef train(): torch.optim.SGD", ["torch", "torch._dynamo"]),
        ("import torch", ["torch"]),
        ("print(end='')\nimport numpy", []),
    ],
)
def test_auto_takes_the_imports_that_the_program_begins_with(shared, text, expected):
    assert shared(text, "--preload", "auto") == expected


def test_modules_can_be_named_beside_it(shared):
    text = "import numpy\nx = 1\nimport unknown"
    assert shared(text, "--preload", "auto,unknown") == ["numpy", "unknown"]


def test_it_reads_a_module_and_a_command_too(run, write):
    write("app/__init__.py", "import numpy")
    write("app/part.py", NOTED)
    write("app/__main__.py", "from . import part" + SHARED)
    auto = "--preload", "auto", "-np", 1
    assert run(auto, "-m", "app").expect(0).stdout == "app.part numpy\n"
    assert run(auto, "python", "-c", "import numpy" + SHARED).expect(0).stdout == "numpy\n"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--preload", "auto"), ("--max-restarts", 1)])
@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("import numpy, absent", "ModuleNotFoundError"),
        ("import numpy.broken", "ZeroDivisionError"),
        ("import numpy\ndef (", "SyntaxError"),
    ],
)
def test_a_program_fails_as_it_would_without(run, write, flags, text, error):
    write("site-packages/numpy/broken.py", "1 / 0")
    run(flags, "-np", 1, write("program.py", text)).expect(1, error, "program.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import json, numpy, unknown", ["numpy"]),
        ("import unknown, numpy", []),
        ("import own, torch", ["numpy", "torch"]),
        ("import acts, torch", []),
        ("import torch\ndef train(): torch.optim.SGD", ["torch", "torch._dynamo"]),
        ("import torch, unknown\ndef train(): torch.optim.SGD", ["torch"]),
    ],
)
def test_a_job_that_may_restart_shares_known_libraries_unasked(shared, write, text, expected):
    write("acts.py", "print(end='')")
    assert shared(text, "--max-restarts", 1) == expected


def test_other_jobs_do_not(shared, write):
    assert shared("import numpy") == []
    assert shared("import numpy", "--max-restarts", 1, "--preload", "none") == []
    write("site-packages/sitecustomize.py", "")
    assert shared("import numpy", "--max-restarts", 1) == []


def test_a_file_of_the_users_is_not_taken_for_the_library(shared, write):
    write("numpy.py", NOTED)
    assert shared("import numpy", "--max-restarts", 1) == []


def test_a_module_that_is_imported_later_sees_what_was_set_meanwhile(run, write):
    write("site-packages/torch/_dynamo.py", "import os; off = os.getenv('TORCHDYNAMO_DISABLE')")
    text = """
        import os, torch
        def optimize():
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
            print(__import__("torch._dynamo")._dynamo.off, torch.pid != os.getpid())
        optimize()
    """
    result = run("--max-restarts", 1, "-np", 1, write("program.py", text))
    assert (result.stdout, result.stderr) == ("1 True\n", "")


def test_all_attempts_come_from_one_warm_process(run, write):
    text = "import numpy, os; print(numpy.pid); exit(os.environ['PYRUN_RESTART_COUNT'] != '2')"
    result = run("--standalone", "--max-restarts", 2, write("program.py", text)).expect(0)
    assert (len(result.lines), len(set(result.lines))) == (3, 1)


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "python program.py"],
        ["python", "-x", "program.py"],
        ["python", "program.py", ":", "-np", 1, "python", "-O", "program.py"],
        ["program.py", ":", "-np", 1, "-env", "PYTHONHASHSEED", 1, "program.py"],
    ],
    ids=["wrapper", "option", "two interpreters", "unlike apps"],
)
def test_unasked_it_refuses_nothing(run, write, command):
    write("program.py", "\nimport numpy, os; print(numpy.pid == os.getpid())")
    result = run("--max-restarts", 1, "-np", 1, command).expect(0)
    assert (set(result.lines), result.stderr) == ({"True"}, "")


def test_nor_if_the_warm_process_dies(shared, write):
    text = "import sys, os\nif '_pyrun.warm' in sys.modules: os._exit(1)"
    write("site-packages/numpy/__init__.py", text)
    assert shared("import numpy", "--max-restarts", 1) == []


@pytest.mark.slow
def test_many_ranks_with_slow_imports_get_one_hint(pyrun, write):
    text = """
        import importlib.util, time
        for number in range(500):
            importlib.util.find_spec(f"module{number}")
            time.sleep(0.005)
    """
    slow, quick = write("slow.py", text), write("quick.py", "import json")
    jobs = [
        pyrun.start(job)
        for job in (
            ["-np", 8, slow],
            ["-np", 8, "--preload", "none", slow],
            ["-np", 2, slow],
            ["-np", 8, quick],
        )
    ]
    said = [job.finished().expect(0).stderr for job in jobs]
    assert said[0].count("--preload auto") == 1
    assert said[1:] == [""] * 3
