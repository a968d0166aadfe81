"""A traceback of pyrun's fails the test that caused it, wherever it is printed."""

import re
import sys
import textwrap

import pytest

from support import tracebacks
from support.programs import ROOT

# Each new daemon meets a bug in one of pyrun's files, prints it, and goes on.
BUG = """
import traceback
from pyrun.orted import early

def prepare(*args, real=early.prepare, **named):
    try:
        early.silence("not a descriptor")
    except TypeError:
        traceback.print_exc()
    return real(*args, **named)

early.prepare = prepare
"""

TESTS = """
import json, os, sys
import pytest
import pyrun as api
from support.universes import new_name, resident
from support.ways import ways

BUGGY = {"PYTHONPATH": os.path.dirname(__file__) + "/bug"}
START_A_DAEMON = "from pyrun.orted import early; early.prepare()"

def test_caught_in_a_commands_output(pyrun):
    pyrun.ok("-n", 1, "true", env=BUGGY)

def test_caught_in_a_universes_log(pyrun):
    pyrun.env |= BUGGY
    with resident(pyrun):
        pass

def test_caught_in_a_batch_log(pyrun):
    pyrun.run("sh", "-c", pyrun.line("-n", 1, "true") + " 2> slurm-1.out", env=BUGGY).expect(0)

@ways("universe")
def test_caught_in_the_shared_log(pyrun, shared_universe):
    status = json.loads(pyrun.pyorted("status", shared_universe, "--json").stdout)
    with open(status["log"], "a") as log:
        pyrun.run(sys.executable, "-c", START_A_DAEMON, env=BUGGY, stderr=log).expect(0)

@ways("universe")
def test_passed_after_another_tests_bug(pyrun):
    pyrun.ok("-n", 1, "true")

def test_caught_in_the_head_of_the_api(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", BUGGY["PYTHONPATH"])
    api.run(["true"], np=1)

def test_passed_with_a_users_errors(pyrun, tmp_path):
    (tmp_path / "wrong.py").write_text("import pyrun; pyrun.init().send(99, 0)")
    pyrun("-n", 1, "wrong.py").expect(1, "Traceback")

@pytest.mark.expects_traceback("TypeError")
def test_passed_as_expected(pyrun):
    pyrun.ok("-n", 1, "true", env=BUGGY)

@pytest.mark.expects_traceback("TypeError")
def test_caught_without_the_expected_one():
    pass
"""


@pytest.mark.slow
def test_a_traceback_fails_its_test_wherever_it_goes(pyrun, tmp_path):
    (tmp_path / "suite/bug").mkdir(parents=True)
    (tmp_path / "suite/bug/sitecustomize.py").write_text(BUG)
    (tmp_path / "suite/test_inner.py").write_text(TESTS)
    argv = sys.executable, "-m", "pytest", "-p", "conftest", "--tb=no", "-rE", "suite"
    terse = pyrun.under("env", "-u", "CI")  # With it, pytest's summary holds whole tracebacks.
    result = terse.run(argv, env={"PYTHONPATH": ROOT / "tests"}, timeout=180).expect(1)
    assert "9 passed, 6 errors" in result.stdout, result
    caught = re.findall(r"^ERROR \S+::(\w+)", result.stdout, re.MULTILINE)
    assert caught == re.findall(r"def (test_caught\w+)", TESTS)


def printed(error, *frames):
    lines = [f'  File "{file}", line 1, in f\n    {source}\n' for file, source in frames]
    return f"Traceback (most recent call last):\n{''.join(lines)}{error}\n"


USER = "/home/ada/train.py", "step()"
RUNNER = f"{ROOT}/orted/inside/main_module.py", "exec(code)"
API = "/venv/lib/python3.11/site-packages/pyrun/rank/me.py", "table[key]"
DAEMON = "/tmp/pyrun-code-host-1f/pyrun/orted/head/head.py", "raise error"
LIBRARY = textwrap.__file__, "raise KeyError"


@pytest.mark.parametrize("margin", ["", "  | ", "[12] "])
@pytest.mark.parametrize(
    ("text", "is_ours"),
    [
        (printed("KeyError", DAEMON), True),
        (printed("pyrun.protocol.errors.UsageError: No.", DAEMON, LIBRARY), True),
        (printed("KeyError", USER, API), True),
        (printed("KeyError", RUNNER, USER, API, LIBRARY), True),
        (printed("KeyError", RUNNER), True),
        ("A bug in pyrun: a callback failed.\n" + printed("KeyError", LIBRARY), True),
        (printed("KeyError", RUNNER, USER, LIBRARY), False),
        (printed("KeyboardInterrupt", USER, API), False),
        (printed("pyrun.protocol.errors.UsageError: No.", USER, API), False),
        (printed("TypeError: No.", USER, (API[0], "raise TypeError(")), False),
    ],
    ids=range(10),
)
def test_whose_traceback_it_is(text, is_ours, margin):
    assert len(tracebacks.ours(textwrap.indent(text, margin))) == is_ours
