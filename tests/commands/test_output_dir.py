"""--output-dir and --report lose nothing: not an earlier run's, nor another's, nor their own."""

import json
import os
import signal

import pytest

from support.needs import need_program
from support.programs import python, shell
from support.ways import every_way

LOGS = "--output-dir", "logs"
UNTIL = 'until_there() { until [ -s "$1" ]; do sleep 0.02; done; }\n'


def says_and_waits(word):
    return shell(UNTIL + f"echo {word}; until_there go; echo {word} again")


def go(pyrun):
    (pyrun.cwd / "go").write_text("go")


def files(pyrun):
    """What the folder holds, apart from empty files of stderr."""
    top = pyrun.cwd / "logs"
    found = {str(path.relative_to(top)): path for path in top.rglob("*") if path.is_file()}
    texts = {name: path.read_text() for name, path in found.items()}
    return {name: text for name, text in texts.items() if text or not name.endswith(".stderr")}


def status_in(path):
    return json.loads(path.read_text())["status"]


@every_way
def test_earlier_runs_move_into_subfolders_and_other_files_stay(pyrun):
    pyrun.ok(LOGS, "-np", 2, "echo", "first")
    (pyrun.cwd / "logs/job.2").mkdir()
    theirs = {"notes": "a", "rank.0.stdout.gz": "b", "job.2/model": "c", "run.1": "d"}
    for name, text in (theirs | {"job.2/rank.0.stdout": "spawned"}).items():
        (pyrun.cwd / "logs" / name).write_text(text)
    pyrun(LOGS, "-np", 1, "echo", "second").expect(0, "earlier run", "logs/run.2")
    pyrun(LOGS, "-np", 1, "true").expect(0, "logs/run.3")
    assert files(pyrun) == theirs | {
        "rank.0.stdout": "",
        "run.2/rank.0.stdout": "first\n",
        "run.2/rank.1.stdout": "first\n",
        "run.2/job.2/rank.0.stdout": "spawned",
        "run.3/rank.0.stdout": "second\n",
    }


def test_a_spawned_job_has_a_folder_which_moves_with_its_run(pyrun, mpich):
    code = """
        from mpi4py import MPI
        child = "from mpi4py import MPI; print('child'); MPI.Comm.Get_parent().Disconnect()"
        MPI.COMM_SELF.Spawn(sys.executable, ["-c", child]).Disconnect()
    """
    pyrun.ok(LOGS, "--oversubscribe", "-np", 1, python(code, mpich.python))
    assert files(pyrun)["job.2/rank.0.stdout"] == "child\n"
    pyrun.ok(LOGS, "-np", 1, "true")
    assert files(pyrun)["run.1/job.2/rank.0.stdout"] == "child\n"
    assert not (pyrun.cwd / "logs/job.2").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["-np", 3, "no-such-program"], 127),
        (["-np", 3, "no-such-script.py"], 127),
        (["-np", 2, "--stdin", 5, "true"], 125),
        (["-np", 50000, "true"], 125),
        (["--ssh-command", "false", "-H", "a.invalid", "true"], 125),
    ],
)
def test_a_job_that_never_starts_leaves_the_folder_as_it_was(pyrun, words, status):
    pyrun.ok(LOGS, "-np", 1, "echo", "first")
    pyrun.under("prlimit", "--nofile=1024")(LOGS, words).expect(status)
    assert sorted(os.listdir(pyrun.cwd / "logs")) == ["rank.0.stderr", "rank.0.stdout"]
    assert files(pyrun) == {"rank.0.stdout": "first\n"}


def test_each_rank_of_a_large_and_silent_job_has_its_files(pyrun):
    pyrun.ok(LOGS, "-np", 140, "true")
    assert len(os.listdir(pyrun.cwd / "logs")) == 280


def test_a_folder_that_cannot_be_made_is_refused_before_the_launch(pyrun):
    (pyrun.cwd / "logs").touch()
    pyrun(LOGS, "-np", 1, "touch", "ran").expect(125, "Cannot write to logs", "--output-dir")
    assert not (pyrun.cwd / "ran").exists()


@pytest.fixture(params=["this host", "another host"])
def somewhere(pyrun, request):
    """From another pid namespace, as from another host, only the files tell that a run lives."""
    if request.param == "this host":
        return pyrun
    return pyrun.under(need_program("unshare"), "-r", "--pid", "--kill-child", "--mount-proc")


def test_a_run_keeps_out_of_the_files_of_one_that_is_running(pyrun, somewhere):
    first = somewhere.start(LOGS, "-np", 1, says_and_waits("first"))
    first.until_output("first")
    pyrun(LOGS, "-np", 1, "echo", "second").expect(0, "Another run is using logs", "logs/run.1")
    go(pyrun)
    assert first.finished().expect(0).stderr == ""
    assert files(pyrun) == {
        "rank.0.stdout": "first\nfirst again\n",
        "run.1/rank.0.stdout": "second\n",
    }


def kill_a_run(pyrun):
    killed = pyrun.start(LOGS, "-np", 1, says_and_waits("killed"))
    killed.until_output("killed")
    killed.send_signal(signal.SIGKILL)
    pyrun.until_no_survivors()


@pytest.mark.slow
def test_a_killed_run_is_an_earlier_run(pyrun, somewhere):
    kill_a_run(somewhere)
    pyrun(LOGS, "-np", 1, "echo", "next").expect(0, "earlier run")
    assert files(pyrun) == {"rank.0.stdout": "next\n", "run.1/rank.0.stdout": "killed\n"}


def test_runs_that_start_together_after_a_kill_each_have_their_own_files(pyrun):
    kill_a_run(pyrun)
    jobs = {word: pyrun.start(LOGS, "-np", 1, says_and_waits(word)) for word in "abcd"}
    for word, job in jobs.items():
        job.until_output(word)
    go(pyrun)
    for job in jobs.values():
        job.finished().expect(0)
    found = files(pyrun)
    assert sorted(found.values()) == [*(f"{word}\n{word} again\n" for word in jobs), "killed\n"]
    assert found["rank.0.stdout"] != "killed\n"


def test_a_suspended_run_that_was_taken_for_dead_keeps_its_output_apart(pyrun):
    first = pyrun.start(LOGS, "-np", 1, says_and_waits("first"))
    first.until_output("first")
    first.send_signal(signal.SIGSTOP)
    (pyrun.cwd / "logs/.pyrun-claim").unlink()  # As a run on another host would, after its wait.
    pyrun.ok(LOGS, "-np", 1, "echo", "second")
    first.send_signal(signal.SIGCONT)
    go(pyrun)
    first.finished().expect(0)
    found = files(pyrun)
    assert found["rank.0.stdout"] == "first\nfirst again\n"
    assert found["run.2/rank.0.stdout"] == "second\n"


def test_nested_runs_keep_out_of_the_outer_runs_files(pyrun):
    inner = pyrun.line("-np", 1, "echo")
    program = shell(f"echo outer; {inner} inner $PYRUN_RANK >/dev/null 2>&1; echo end")
    pyrun.ok("-np", 2, program, env={"PYRUN_OUTPUT_DIR": "logs"})
    found = files(pyrun)
    assert found.pop("rank.0.stdout") == found.pop("rank.1.stdout") == "outer\nend\n"
    assert sorted(found) == ["run.1/rank.0.stdout", "run.2/rank.0.stdout"]
    assert sorted(found.values()) == ["inner 0\n", "inner 1\n"]


def test_attempts_are_marked(pyrun):
    program = shell("""
        case $PYRUN_RESTART_COUNT in
            0) printf unfinished; exit 1;;
            1) echo second; echo error >&2; exit 1;;
        esac
    """)
    pyrun.ok(LOGS, "--max-restarts", 2, "-np", 1, program)
    one, two = (f"--- pyrun: Restart {count} of 2 ---\n" for count in (1, 2))
    assert files(pyrun) == {
        "rank.0.stdout": f"unfinished\n{one}second\n{two}",
        "rank.0.stderr": f"{one}error\n{two}",
    }


@pytest.mark.parametrize(
    ("removal", "then"),
    [("rm -r logs", "mkdir logs"), ("rm -r logs", "true"), ("rm logs/*", "true")],
)
def test_a_job_that_removes_the_files_loses_neither_output_nor_report(pyrun, removal, then):
    (pyrun.cwd / "logs").mkdir()
    program = shell(f"""{UNTIL}
        set -e; echo before; until_there logs/rank.0.stdout
        {removal}; echo between >&2; until_there go; {then}; echo after
    """)
    job = pyrun.start(LOGS, "--report", "logs/out.json", "-np", 1, program)
    job.until_output("between", stream="stderr")
    go(pyrun)
    job.finished().expect(0, "removed during the job")
    found = files(pyrun)
    assert json.loads(found.pop("out.json"))["status"] == 0
    assert found == {"rank.0.stdout": "before\nafter\n", "rank.0.stderr": "between\n"}


def test_removed_files_are_back_while_the_job_still_runs(pyrun):
    program = shell(f"""{UNTIL}
        echo before; until_there logs/rank.0.stdout; rm -r logs; mkdir logs
        until_there logs/rank.0.stdout; echo after
    """)
    pyrun.ok(LOGS, "-np", 1, program)
    assert files(pyrun) == {"rank.0.stdout": "before\nafter\n"}


def test_output_that_cannot_be_put_back_is_named(pyrun):
    program = shell(f"{UNTIL} echo hi; [ $PYRUN_RANK != 0 ] || {{ until_there go; rm -r logs; }}")
    job = pyrun.under("prlimit", "--nofile=32:").start(LOGS, "-np", 20, program)
    job.until_output("hi", 20)
    go(pyrun)
    job.finished().expect(0, "is missing in rank.", "and 3 more")
    assert sorted(files(pyrun).values()) == [""] * 4 + ["hi\n"] * 16


def test_the_report_may_go_into_a_folder_that_is_yet_to_be_made(pyrun):
    pyrun.ok(LOGS, "--report", "logs/out.json", "-np", 1, "true")
    assert status_in(pyrun.cwd / "logs/out.json") == 0


@pytest.mark.parametrize(
    "flags",
    [
        ("--output-dir", "logs", "--profile-to", "missing/profile.json"),
        ("--redirects", 3, "--profile-to", "missing/profile.json"),
        ("--redirects", 3, "--output-dir", "/dev/null/logs"),
    ],
)
def test_a_run_that_is_refused_one_file_leaves_nothing_of_the_others(pyrun, flags):
    pyrun("--nproc-per-node", 1, "--no-python", flags, "true").expect(125, "Cannot write")
    assert not list(pyrun.cwd.glob("logs/.*")) and not list(pyrun.tmpdir.iterdir())
