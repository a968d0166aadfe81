"""--backtrace, --wrap, --gdb and `pyorted attach` in one job: a process has only one tracer."""

import os
import signal
from pathlib import Path

import pytest

from support.terminals import GDB, SIZE, attach, enter, native_program


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    return native_program(tmp_path_factory.mktemp("solver"))


def tracer_of(pid):
    tracer = Path(f"/proc/{pid}/status").read_text().partition("TracerPid:")[2].split()[0]
    return "" if tracer == "0" else Path(f"/proc/{tracer}/comm").read_text().strip()


def test_the_watcher_of_backtrace_makes_room_for_attach_and_comes_back(pyrun, solver):
    job = pyrun.start("-np", 1, "--backtrace", solver)
    [pid] = job.until_ranks_report(1)
    gdb = attach(pyrun, job.pid, 0)
    gdb.until_output(GDB)
    enter(gdb, "print (int) rank + 100\r", "= 100")
    gdb.write("detach\r")
    gdb.finished().expect(0)
    job.until(lambda: tracer_of(pid) == "pyrun-tracer")
    os.kill(pid, signal.SIGSEGV)
    job.finished().expect(139, "solver.c:", "in main")


def test_backtrace_watches_the_ranks_that_gdb_does_not(pyrun, solver):
    job = pyrun.start("-np", 2, "--gdb", 0, "--backtrace", solver, 1, terminal=SIZE)
    assert "solver.c:7 in compute" in " ".join(job.finished().expect(139).stdout.split())


@pytest.mark.parametrize("flags", [(), ("--backtrace",)])
def test_a_wrapped_rank_that_crashes_is_told_how_to_get_its_line(pyrun, solver, flags):
    result = pyrun("-np", 1, "--wrap", "env", *flags, solver, 0)
    result.expect(139, "with --backtrace, and this rank without --wrap")


def test_a_crash_under_an_attached_gdb_says_why_it_has_no_line(pyrun, solver):
    job = pyrun.start("-np", 1, "--backtrace", solver)
    job.until_ranks_report(1)
    gdb = attach(pyrun, job.pid, 0)
    gdb.until_output(GDB)
    gdb.write("signal SIGSEGV\r")
    job.finished().expect(139, "--backtrace was not watching it")
