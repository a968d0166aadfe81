"""--summary, the usage in --report, and `pyorted top --ranks`: which rank is slow or large."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from support.imbalance import IN_C, named, usage_in
from support.imports import PROFILE_IMPORTS, assert_not_loaded, imported
from support.needs import need
from support.programs import REPORT_AND_WAIT, python, shell
from support.universes import pretend

BURN = """
def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
"""
# hashlib lets go of the interpreter's lock, as a numerical library does.
THREADS = python("""
    import hashlib, threading
    def work(end=time.monotonic() + 2, data=bytes(1 << 22)):
        while time.monotonic() < end: hashlib.sha256(data)
    threads = [threading.Thread(target=work) for _ in range(int(sys.argv[1]))]
    for thread in threads: thread.start()
""")
# Runs a command as a container's default profile would: perf_event_open gives EPERM.
WITHOUT_PERF_EVENTS = """
import ctypes, os, struct, sys
call = {"x86_64": 298, "aarch64": 241}[os.uname().machine]
steps = (0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, long = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, *map(long, (1, 0, 0, 0))) == 0
assert prctl(22, long(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.json"


@pytest.fixture
def perf_events():
    paranoid = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
    need(paranoid <= 2 or os.geteuid() == 0, "perf events are not allowed")


@pytest.mark.slow
def test_the_slow_rank_is_found_though_the_others_spin(pyrun, mpi, report, perf_events):
    job = pretend("a:2,b:1"), "-n", 3, mpi.compile(IN_C), "works", 5, 20
    said = pyrun.ok("--summary", "--report", report, job).expect(0, "Summary of 3 ranks on a,b")
    said.expect(0, "Slow: rank 1 on a worked for", "Large: rank 0 on a took", "IN MPI")
    usage = usage_in(report)
    assert (named(usage, "work"), named(usage, "memory")) == ([1], [0])
    works = [rank["cpu"] - rank["in_mpi"] for rank in usage["ranks"]]
    assert all(rank["working"] < works[rank["rank"]] + 0.1 for rank in usage["ranks"])
    assert works[1] > 0.8 and max(works) == works[1]
    assert usage["ranks"][2]["in_mpi"] > 0


@pytest.mark.slow
def test_to_poll_the_time_from_mpi_is_work(pyrun, mpi, report, perf_events):
    pyrun.ok("-n", 1, "--report", report, mpi.compile(IN_C), "polls", 4, 150)
    (rank,) = usage_in(report)["ranks"]
    assert rank["in_mpi"] < rank["cpu"] / 3


@pytest.mark.slow
def test_a_rank_that_sleeps_while_the_others_spin_is_found(pyrun, mpich, report, perf_events):
    pyrun.ok(pretend("a:2"), "-n", 2, "--report", report, mpich.compile(IN_C), "sleeps", 4, 5)
    assert named(usage_in(report), "sleep") == [1]


@pytest.mark.slow
def test_where_spinning_cannot_be_told_from_work_it_says_so(pyrun, mpich):
    contained = pyrun.under(sys.executable, "-c", WITHOUT_PERF_EVENTS)
    done = contained.ok("--summary", pretend("a:2"), "-n", 2, mpich.compile(IN_C), "works", 4, 15)
    done.expect(0, "spinning in MPI counts as work", "perf_event_paranoid", "pyorted stack")
    assert "IN MPI" not in done.stderr and "No rank stands out" not in done.stderr


@pytest.mark.slow
def test_children_count_to_their_rank_whoever_reaps_them(pyrun, report):
    burn = python(BURN + "burn(0.3); open(sys.argv[1], 'w'); time.sleep(float(sys.argv[2]))")
    # The second child is an orphan, in a session of its own.
    wrapper = shell(
        """
        [ $PYRUN_RANK = 0 ] && exit
        "$@" first 0
        sh -c 'setsid "$@" second 2.5 & sleep 1.5' sh "$@"
        until [ -e second ]; do sleep 0.1; done; sleep 1.5
        """,
        burn,
    )
    pyrun.ok(pretend("a:2"), "-n", 2, "--report", report, wrapper)
    idle, busy = usage_in(report)["ranks"]
    assert idle["cpu"] < 0.1 and 0.58 < busy["cpu"] < 0.95
    ran = json.loads(report.read_text())["ranks"][1]
    spent = busy["working"] + busy["no_cpu"] + busy["asleep"]
    assert spent == pytest.approx(ran["ended"] - ran["started"], abs=0.3)
    assert busy["asleep"] > 1 and busy["in_mpi"] is None


def test_memory_adds_up_over_workers_but_what_they_share_counts_once(pyrun, report):
    program = python("""
        shared = b"x" * (100 << 20)
        for worker in range(3):
            if not os.fork():
                own = b"y" * (40 << 20)
                open(f"ready{worker}", "w")
                wait_for("over")
                os._exit(0)
        for worker in range(3): wait_for(f"ready{worker}")
        time.sleep(2.5)
        open("over", "w")
    """)
    pyrun.ok("-n", 1, "--report", report, program)
    usage = usage_in(report)
    assert 220 << 20 < usage["ranks"][0]["peak_memory"] < 290 << 20
    assert max(usage["timeline"]["memory"]) == usage["ranks"][0]["peak_memory"]


@pytest.mark.slow
def test_threads_that_share_a_core_or_outnumber_the_cpus_are_warned_of(pyrun):
    first, *others = sorted(os.sched_getaffinity(0))
    need(others, "this takes two CPUs")
    bound = pyrun.ok("--summary", "-n", 1, "taskset", "-c", first, THREADS, 3)
    bound.expect(0, "3 busy threads shared one core", "--cpus-per-rank 3")
    on_two = pyrun.under("taskset", "-c", f"{first},{others[-1]}")
    on_two.ok("--summary", "-n", 1, THREADS, 5).expect(
        0, "more threads than CPUs: 5 busy threads shared a host's 2 CPUs", "OMP_NUM_THREADS=2"
    )


@pytest.mark.slow
def test_it_comes_before_the_report_of_a_failure_or_a_time_limit(pyrun):
    job = "--summary", pretend("a,b"), "-n", 2
    failed = pyrun(job, shell("[ $PYRUN_RANK = 1 ] && exit 3; exec sleep 600"))
    assert failed.expect(3).stderr.index("Summary of 2") < failed.stderr.rindex("status 3")
    late = pyrun(job, "--timeout", 1, "sleep", 600).expect(124, "Summary of 2 ranks")
    assert "No rank stands out" in late.stderr and "Warning" not in late.stderr
    assert "Summary" not in pyrun(job, "./missing").expect(127).stderr


def test_a_lost_node_leaves_the_figures_of_the_others(pyrun):
    job = pyrun.start("--summary", pretend("a,b"), "-n", 2, REPORT_AND_WAIT)
    job.until_ranks_report(2)
    nodes = json.loads(pyrun.pyorted("status", "--json", job.pid).stdout)["nodes"]
    os.kill(next(node["pid"] for node in nodes if node["name"] == "b"), signal.SIGKILL)
    job.finished().expect(125, "Summary of 1 rank on a", "no figures of 1 rank")


def test_each_attempt_has_its_own_usage_in_the_report(pyrun, report):
    first_fails = python(
        BURN + "if not os.path.exists('x'): open('x', 'w'); burn(0.4); sys.exit(1)"
    )
    pyrun.ok("-n", 1, "--max-restarts", 1, "--report", report, first_fails)
    last = json.loads(report.read_text())
    cpu = [each["usage"][0]["ranks"][0]["cpu"] for each in (*last["earlier_attempts"], last)]
    assert cpu[0] > 0.4 > cpu[1]


@pytest.mark.slow
def test_top_names_the_slow_rank_of_a_job_that_asked_for_nothing(pyrun, mpich, perf_events):
    job = pyrun.start(pretend("a:2"), "-n", 2, mpich.compile(IN_C), "works", 10**6, 1)
    job.until_ranks_report(2)

    def look():
        (seen,) = json.loads(pyrun.pyorted("top", "--ranks", "--json", job.pid).stdout)["jobs"]
        return seen if seen["ranks"][0]["in_mpi"] else None

    seen = job.until(look)
    waiting, slow = seen["ranks"]
    assert waiting["in_mpi"] > waiting["working"] and slow["working"] > slow["in_mpi"]
    assert named(seen, "memory") == [0]
    text = pyrun.pyorted("top", "--ranks", job.pid).expect(0).stdout
    assert re.search(r"^ +1 +1 +a +running +\d+ +[\d.]+M( +\d+){4}$", text, re.MULTILINE)
    job.send_signal(signal.SIGTERM)
    job.finished()


def test_sweeps_refuse_them_but_not_the_variable(pyrun):
    sweep = "--sweep", "x=1", "-n", 1, "true"
    pyrun("--summary", sweep).expect(125, "--summary does not go with --sweep")
    pyrun("--profile-to", "p", sweep).expect(125, "--profile-to does not go with --sweep")
    pyrun.ok(sweep, env={"PYRUN_SUMMARY": 1})


def test_a_plain_job_loads_none_of_it(pyrun):
    imports = imported(pyrun.ok("-n", 1, "true", env=PROFILE_IMPORTS))
    assert "pyrun.orted.node.local_job" in imports
    modules = "orted.diagnose.metering", "protocol.usage", "launcher.display.summary"
    assert_not_loaded(imports, *(f"pyrun.{name}" for name in modules))
