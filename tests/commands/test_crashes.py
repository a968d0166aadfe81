"""A crash names its line: from what the rank printed, from its core, or with --backtrace."""

import os
import resource
import signal
from pathlib import Path

import pytest

import pyrun as api
from support.crashes import SMOOTH, build, build_with, cause_in, place_in, report_on
from support.hangs import until_stacks
from support.needs import need_program
from support.programs import EXAMPLES, REPORT_AND_WAIT, python, script, send_modes_output, shell
from support.universes import pretend
from support.ways import ways

REPORT = "--report", "report"
PEEK = "import ctypes\ndef peek():\n    ctypes.string_at(0)\npeek()\n"
FORTRAN = """\
subroutine fill()
  real, pointer :: grid(:) => null()
  grid(1) = 1
end
call fill()
end
"""


@pytest.fixture
def dumping(pyrun):
    """A runner whose ranks write core files into their directory."""
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    if "/" in pattern or not resource.getrlimit(resource.RLIMIT_CORE)[1]:
        pytest.skip("this machine keeps core files elsewhere, or allows none")
    need_program("gdb")
    return pyrun.under("sh", "-c", 'ulimit -c "$(ulimit -H -c)"; exec "$@"', "sh")


@pytest.fixture
def undumping(pyrun):
    return pyrun.under("sh", "-c", 'ulimit -c 0; exec "$@"', "sh")


@ways("plain", "universe", "preload")
def test_a_python_ranks_fatal_signal_shows_its_stack(pyrun, tmp_path):
    (tmp_path / "peek.py").write_text(PEEK)
    result = pyrun("-n", 1, REPORT, "peek.py").expect(139, "SIGSEGV at peek.py:3 in peek")
    assert "main_module" not in result.stderr.rpartition("pyrun: rank")[2]
    frames = cause_in(tmp_path)["crash"]["frames"]
    assert [each["source"] for each in frames[:2]] == ["peek()", "ctypes.string_at(0)"]


def test_the_python_thread_that_crashed_is_the_one_shown(pyrun):
    program = python("""
        import ctypes, threading
        def load(): ctypes.string_at(0)
        threading.Thread(target=load).start()
        wait()
    """)
    pyrun("-n", 1, program).expect(139, "in load.")


def test_a_python_programs_own_use_of_fatal_signals_stands(pyrun, tmp_path):
    program = python("""
        import faulthandler
        faulthandler.enable(log := open("log", "w"))
        say(signal.getsignal(signal.SIGSEGV) == signal.SIG_DFL)
        signal.signal(signal.SIGABRT, lambda *_: say("caught"))
        os.kill(os.getpid(), signal.SIGABRT)
        os.kill(os.getpid(), signal.SIGBUS)
    """)
    result = pyrun("-n", 1, program).expect(135)
    assert result.stdout == "True\ncaught\n"
    assert "Fatal" not in result.stderr and "Bus error" in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["-pie"], ["-no-pie"], ["-rdynamic"]], ids=str)
def test_open_mpis_addresses_become_lines(undumping, openmpi, tmp_path, flags):
    result = undumping("-n", 2, REPORT, build_with(openmpi, tmp_path, *flags), "null", 1)
    result.expect(139, "rank 1", "SIGSEGV at solver.c:12 in smooth", "solver.c:29 in main")
    assert "[0x" not in result.stderr.rpartition("pyrun: rank")[2]
    crash = cause_in(tmp_path)["crash"]
    assert sorted(crash) == ["core", "frames", "note", "place", "signal"]
    assert [each["function"] for each in crash["frames"]] == ["main", "smooth"]
    assert place_in(tmp_path) == SMOOTH


@pytest.mark.slow
def test_a_shipped_program_is_read_though_its_copy_is_gone(undumping, openmpi, tmp_path):
    program = build_with(openmpi, tmp_path)
    with open(tmp_path / program, "ab") as file:
        file.write(bytes(40 << 20))  # So large a one is streamed.
    undumping("-n", 1, REPORT, "--ship", program, program, "null").expect(139)
    assert place_in(tmp_path) == SMOOTH


@pytest.mark.parametrize(
    ("flags", "facts"),
    [(["-g"], ["at solver.f90:3 in fill_"]), ([], ["SIGSEGV in fill_", "compile it with -g"])],
)
def test_gfortrans_backtrace_is_read(undumping, tmp_path, flags, facts):
    program = build(tmp_path, *flags, compiler="gfortran", name="solver.f90", text=FORTRAN)
    undumping("-n", 1, program).expect(139, *facts)


def test_a_report_without_a_line_suggests_the_flag(undumping, tmp_path):
    undumping("-n", 1, build(tmp_path, "-g"), "null").expect(139, "again with --backtrace")
    assert "--backtrace" not in undumping("-n", 1, shell("kill $$")).expect(143).stderr


@pytest.mark.parametrize("wrapper", [[], shell('"$@"; exit $?')], ids=["itself", "in a script"])
def test_a_core_file_is_named_and_read(dumping, tmp_path, wrapper):
    result = dumping("-n", 1, REPORT, wrapper, build(tmp_path, "-g"), "thread")
    [core] = tmp_path.glob("core*")
    result.expect(139, f"Its core file is {core}")
    assert place_in(tmp_path) == SMOOTH


def test_the_core_of_an_earlier_crash_is_not_taken_for_this_ones(dumping, undumping, tmp_path):
    program = build(tmp_path, "-g")
    dumping("-n", 1, program, "assert").expect(134, "solver.c:28 in main")
    undumping("-n", 1, REPORT, program, "null").expect(139)
    assert cause_in(tmp_path)["crash"]["frames"] == []
    assert cause_in(tmp_path)["crash"]["core"] is None


@pytest.mark.slow
def test_a_slow_gdb_keeps_no_rank_alive_and_ctrl_c_cuts_it_short(dumping, pyrun, tmp_path):
    (tmp_path / "bin").mkdir()
    script(tmp_path / "bin/gdb", f"echo $$ >{tmp_path}/gdb; exec /bin/sleep 600")
    ranks = shell('echo "rank $PYRUN_RANK pid $$"; exec "$@"', build(tmp_path, "-g"), "later", 0)
    job = dumping.start("-n", 2, ranks, env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    other = job.until_ranks_report(2)[1]
    (tmp_path / "go").touch()
    job.until(lambda: (tmp_path / "gdb").exists() and not os.path.exists(f"/proc/{other}"))
    assert job.running
    job.send_signal(signal.SIGINT)
    job.finished().expect(139, "Its core file is", "gave up")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "how", "status", "place"),
    [
        (["-static"], "null", 139, SMOOTH),
        ([], "thread", 139, SMOOTH),
        ([], "handled", 3, SMOOTH),
        ([], "assert", 134, ("main", 28, 'assert(strcmp(argv[1], "assert"));')),
    ],
)
def test_backtrace_gives_the_line_of_any_program(undumping, tmp_path, flags, how, status, place):
    program = build(tmp_path, "-g", *flags)
    undumping("-n", 1, REPORT, "--backtrace", program, how).expect(status, "main" * (how == "null"))
    assert place_in(tmp_path) == place


def test_backtrace_needs_no_room_on_the_stack_and_follows_a_script(undumping, tmp_path):
    program = shell('ulimit -s 1024; "$@" 2>/dev/null; exit 1', build(tmp_path, "-g"), "recursion")
    undumping("-n", 1, "--backtrace", program).expect(1, "solver.c:15 in descend", "overflowed")


def test_backtrace_joins_pythons_calls_and_the_native_ones(undumping, tmp_path):
    build(tmp_path, "-g", "-shared", "-fPIC")
    (tmp_path / "main.py").write_text("import ctypes\nctypes.CDLL('./solver').smooth(0)\n")
    undumping("-n", 1, REPORT, "--backtrace", "main.py").expect(139, "main.py:2 in <module>")
    assert place_in(tmp_path) == SMOOTH


def test_a_watched_rank_is_the_process_that_it_would_have_been(pyrun, tmp_path):
    looks = """
        grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/$$/fd; echo "$0" "$@"
        cat /proc/$PPID/comm; [ "$(cut -d' ' -f5 /proc/$$/stat)" = $$ ] && echo leader
        wc -w </proc/$$/task/$$/children; env | cut -d= -f1 | sort; cat; exit 7
    """
    line = "-n", 1, script(tmp_path / "looks", looks), "a b", b"\xff"
    plain, watched = (
        pyrun(flags, line, input="typed\n", env={"LANG": "C"}).expect(7).stdout_bytes
        for flags in ([], ["--backtrace"])
    )
    assert watched == plain and b"leader" in plain


def test_a_watched_rank_gets_its_signals(pyrun):
    job = pyrun.start("-n", 1, "--backtrace", REPORT_AND_WAIT)
    [pid] = job.until_ranks_report(1)
    for number, states in (signal.SIGSTOP, "tT"), (signal.SIGCONT, "S"):
        os.kill(pid, number)
        job.until(lambda s=states: Path(f"/proc/{pid}/stat").read_text().split()[2] in s)
    job.send_signal(signal.SIGUSR1)
    job.finished().expect(138, f"pid {pid}", "SIGUSR1")


def test_watched_ranks_are_wired_up(pyrun, mpi):
    result = pyrun.ok("-n", 2, "--backtrace", mpi.compile(EXAMPLES / "send_modes.c"))
    assert (result.stdout, result.stderr) == (send_modes_output(2), "")


def test_the_watcher_makes_room_for_a_look_at_the_stack(undumping, pyrun, tmp_path):
    need_program("eu-stack")
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if os.geteuid() and yama.exists() and int(yama.read_text()):
        pytest.skip("Yama lets no tool attach")
    ranks = shell('echo "rank 0 pid $$"; exec "$@"', build(tmp_path, "-g"), "later")
    job = undumping.start("-n", 1, REPORT, "--backtrace", ranks)
    [pid] = job.until_ranks_report(1)
    job.until(lambda: "solver" in os.readlink(f"/proc/{pid}/exe"))
    assert until_stacks(pyrun, job)["groups"][0]["frames"][0]["function"] == "main"
    job.until(lambda: "TracerPid:\t0" not in Path(f"/proc/{pid}/status").read_text())
    (tmp_path / "go").touch()
    job.finished().expect(139)
    assert place_in(tmp_path) == SMOOTH


def test_equal_crashes_are_folded_and_others_are_not(undumping, tmp_path):
    program = build(tmp_path, "-g")
    line = pretend("a:4,b:4"), "--backtrace", "--keep-going", "-n", 7, program, "null"
    late = shell('while [ ! -e go ]; do sleep 0.02; done; exec "$@"', program, "recursion")
    job = undumping.start(line, ":", "-n", 1, late, terminal=(24, 80))
    job.until_output("ranks go on")
    (tmp_path / "go").touch()
    lines = report_on(job.finished().expect(139).stdout)
    assert max(map(len, lines)) <= 80 and len(lines) < 12
    text = " ".join(" ".join(lines).split())
    assert "In all, ranks 0-6 on a,b failed in this way." in text
    assert "rank 7 on b" in text and "solver.c:15 in descend" in text


def test_the_python_api_has_the_crash(tmp_path):
    result = api.run([build(tmp_path, "-g"), "null"], np=1, cwd=tmp_path, backtrace=True)
    place = result.failures[0].crash.place
    assert (place.function, place.line, place.source) == SMOOTH
    with pytest.raises(api.JobError, match=r"SIGSEGV at solver\.c:12 in smooth"):
        result.check_returncode()


# Rank 1 is the first to exit. Rank 0 has said why, and then does what it is told.
SAYS_WHY = """
    [ $PYRUN_RANK = 0 ] || { until [ -e said ]; do sleep 0.02; done; echo $$ >pid; exit 1; }
    echo "Step 1"; echo "$1"; echo "Last command: pair_style foo"; touch said
    until [ -s pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.02; done; eval "$2"
"""


def test_the_rank_that_said_why_is_preferred(pyrun, tmp_path):
    program = shell(SAYS_WHY, "ERROR: Unrecognized pair style", "exit 1")
    result = pyrun(pretend("a,b"), "-n", 2, REPORT, "--keep-going", program)
    result.expect(1, "its stdout ended with: | ERROR: Unrecognized pair style | Last command")
    cause = cause_in(tmp_path)
    assert (cause["ranks"], cause["hosts"]) == ([0, 1], ["a", "b"])
    assert sorted(cause["reason"]) == ["host", "rank", "stream", "text"]
    assert "Step" not in result.stderr


def test_a_rank_that_said_why_and_was_then_stopped_is_quoted(pyrun):
    program = shell(SAYS_WHY, "ERROR: Unrecognized pair style", "exec sleep 600")
    result = pyrun(pretend("a,b"), "-n", 2, program)
    result.expect(1, "pyrun: rank 1 on b", "rank 0 on a wrote to stdout: | ERROR: Unrecognized")


@pytest.mark.parametrize("words", ["L2 error = 3.1e-05", "Error: Connection reset by peer"])
def test_results_and_fallout_are_no_reason(pyrun, tmp_path, words):
    program = shell(SAYS_WHY, words, "exit 1")
    pyrun(pretend("a,b"), "-n", 2, REPORT, "--keep-going", program).expect(1)
    assert (cause_in(tmp_path)["ranks"][0], cause_in(tmp_path)["reason"]) == (1, None)


def test_a_sanitized_program_keeps_its_status_and_its_own_stack_is_read(undumping, tmp_path):
    text = "#include <stdlib.h>\nint main(int n, char **v) { char *p = calloc(1, 1);\n"
    text += "n = p[n - 1];\nfree(p); return n; }\n"
    program = build(tmp_path, "-g", "-fsanitize=address", text=text)
    undumping.ok("-n", 1, "--backtrace", program)
    result = undumping("-n", 1, program, "too far").expect(1, "at solver.c:3 in main")
    assert "heap-buffer-overflow" in result.stderr.rpartition("pyrun: rank")[2]
