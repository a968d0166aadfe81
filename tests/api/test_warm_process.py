"""A universe keeps the process with the preloaded modules, for as long as it suits the jobs."""

import os
import signal
import subprocess
import sys
import venv

import pytest

import pyrun
from pyrun.orted.node.preloading import MAX_KEPT
from support import processes
from support.needs import need_program
from support.waiting import DEADLINE, until

MODULE = "import os\nimporter = os.getpid()\nlevel = os.environ.get('LOOKED_AT')\n"
PROGRAM = "import mod; print(mod.importer)"


@pytest.fixture(scope="module")
def universe():
    with pyrun.Universe(hosts="localhost:4") as universe:
        yield universe


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mod.py").write_text(MODULE)
    return tmp_path / "mod.py"


@pytest.fixture
def importer(universe):
    """Runs a job, and returns the pid of the process that imported for it."""

    def run(*argv, python=sys.executable, preload="mod", **options):
        command = [python, *(argv or ["-c", PROGRAM])]
        options = {"np": 1, "capture_output": True, "check": True} | options
        return int(universe.submit(command, preload=preload, **options).result(DEADLINE).stdout)

    return run


def until_gone(pid):
    until(lambda: not processes.alive(pid), "the warm process to go")


def test_it_serves_other_programs_and_variables(importer, tmp_path):
    (tmp_path / "script.py").write_text(PROGRAM)
    first = importer(env={"OF_THE_FIRST_JOB": "1"})
    assert importer("script.py", "argument") == first
    check = "import os; assert os.environ['NEW_ONE'] and 'OF_THE_FIRST_JOB' not in os.environ"
    assert importer("-c", f"{check}; {PROGRAM}", env={"NEW_ONE": "1"}) == first


def test_it_survives_a_job_that_fails(importer):
    first = importer()
    with pytest.raises(pyrun.JobError):
        importer("-c", "1 / 0")
    assert importer() == first


@pytest.mark.parametrize("name", ["LOOKED_AT", "PYTHONPATH", "LD_LIBRARY_PATH"])
def test_it_goes_when_a_variable_changes_that_the_imports_depend_on(importer, name):
    first = importer()
    assert importer(env={name: "/other"}) != first
    until_gone(first)


def test_that_may_be_one_that_compiled_code_reads(importer, module):
    text = b'char *getenv(const char *); char *level(void) { return getenv("READ_IN_C"); }'
    command = [need_program("gcc"), "-shared", "-fPIC", "-o", "level.so", "-xc", "-"]
    subprocess.run(command, input=text, check=True)
    module.write_text(MODULE + "import ctypes; ctypes.CDLL('./level.so').level()")
    assert importer() == importer(env={"NOT_READ_IN_C": "1"}) != importer(env={"READ_IN_C": "1"})


def test_it_goes_when_a_file_changes_that_was_imported(importer, module, tmp_path):
    module.write_text(MODULE + "import helper")
    (tmp_path / "helper.py").write_text("value = 1")
    first = importer()
    (tmp_path / "helper.py").write_text("value = 22")
    assert importer("-c", "import helper; print(helper.value)") == 22
    until_gone(first)


def test_it_goes_when_another_module_would_be_found_first(importer, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/script.py").write_text(PROGRAM)
    (tmp_path / "sub/mod.py").write_text("importer = 0")
    assert importer() != 0
    assert importer("sub/script.py") == 0


def test_it_goes_when_the_interpreter_changes(importer, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    ours, theirs = importer(), importer(python="env/bin/python")
    assert ours != theirs == importer(python="env/bin/python")
    venv.create(tmp_path / "env", symlinks=True, clear=True)
    assert importer(python="env/bin/python") != theirs
    until_gone(theirs)


def test_it_goes_when_an_import_read_arguments_that_change(importer, module):
    module.write_text(MODULE + "import sys; number = int(sys.argv[1])")
    assert [importer("-c", "import mod; print(mod.number)", n) for n in "12"] == [1, 2]


def test_one_that_was_killed_is_replaced(importer):
    first = importer()
    os.kill(first, signal.SIGKILL)
    assert importer() != first


def test_only_the_last_few_are_kept(importer):
    counts = [{"OMP_NUM_THREADS": str(count + 1)} for count in range(MAX_KEPT + 1)]
    pids = [importer(env=env) for env in counts]
    until_gone(pids[0])
    assert [importer(env=env) for env in counts[1:]] == pids[1:]


def test_a_job_outlives_its_warm_process(universe, importer, tmp_path):
    code = "import os, time; open('up', 'w')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    first = importer()
    running = universe.submit([sys.executable, "-c", code], np=1, preload="mod")
    until((tmp_path / "up").exists, "the job to start")
    importer(env={"LOOKED_AT": "1"})
    until_gone(first)
    (tmp_path / "go").touch()
    assert running.result(DEADLINE).returncode == 0


def test_calls_share_it_and_find_modules_on_the_callers_path(universe, tmp_path, monkeypatch):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/model.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path / "library")

    def pids(_):
        return __import__("model").importer, os.getpid()

    with universe.executor(np=2, preload="model") as pool:
        found = [pair for ranks in pool.map(pids, range(6), timeout=DEADLINE) for pair in ranks]
    importers, ranks = map(set, zip(*found, strict=True))
    assert (len(importers), len(ranks)) == (1, 12)


def test_it_goes_when_the_program_now_sets_a_variable_above_the_import(importer, module):
    module.write_text(MODULE + "level = int(level or 0)")
    assert importer("-c", "import mod; print(mod.level)") == 0
    code = "import os; os.environ['LOOKED_AT'] = '3'; import mod; print(mod.level)"
    assert importer("-c", code) == 3


def test_later_jobs_draw_other_numbers(importer, module):
    module.write_text("import random; generator = random.Random()")
    code = "import mod; print(mod.generator.getrandbits(64))"
    assert importer("-c", code) != importer("-c", code)


def test_auto_follows_an_edit_of_the_program(importer, tmp_path):
    (tmp_path / "other.py").write_text(MODULE)
    (tmp_path / "script.py").write_text(PROGRAM)
    first = importer("script.py", preload="auto")
    assert importer("script.py", preload="auto") == first
    (tmp_path / "script.py").write_text("import other; print(other.importer)")
    assert first != importer("script.py", preload="auto") == importer("script.py", preload="auto")


def test_auto_takes_the_modules_that_a_functions_own_has_imported(universe, tmp_path, monkeypatch):
    (tmp_path / "needed.py").write_text(MODULE)
    (tmp_path / "tasks.py").write_text("import needed\ndef importer(): return needed.importer")
    monkeypatch.syspath_prepend(tmp_path)
    function = __import__("tasks").importer
    for preload, count in ("auto", 1), ("none", 2):
        with universe.executor(np=2, preload=preload) as pool:
            assert len(set(pool.submit(function).result(DEADLINE))) == count


def test_it_ends_with_its_universe():
    with pyrun.Universe() as universe:
        job = universe.submit(
            [sys.executable, "-c", PROGRAM], np=1, preload="mod", capture_output=True
        )
        pid = int(job.result(DEADLINE).stdout)
        assert processes.alive(pid)
    until_gone(pid)
