"""The words on the screen after a failure, and the file of --report."""

import json
import os
import signal

import pytest

from support.programs import REPORT_AND_WAIT, python, shell
from support.ways import every_way

ONE_FAILS = shell("""
    [ $PYRUN_RANK = 0 ] && { echo $$ >draft; mv draft pid; exit 0; }
    [ $PYRUN_RANK = 1 ] || exec sleep 600
    until [ -e pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.02; done
    echo "pid $$"; seq 100 >&2; exit 3
""")


def report_of(result):
    """Without the line that tells of the cause at once, if the job was slow to end."""
    lines = result.stderr[result.stderr.index("pyrun: ") :].splitlines()
    return [line for line in lines if not line.endswith(("Stopping the job.", "ranks go on."))]


def read(pyrun):
    return json.loads((pyrun.cwd / "out.json").read_text())


def test_the_report_is_last_and_sets_the_cause_apart_from_the_stopped(pyrun):
    result = pyrun("--launcher", "local", "-H", "n1:2,n2:2", ONE_FAILS).expect(3)
    assert report_of(result) == [
        f"pyrun: rank 1 on n1 ({result.stdout.strip()}) exited with status 3.",
        *(f"  | {number}" for number in range(95, 101)),
        "  pyrun then stopped ranks 2-3 on n2.",
    ]


def test_ranks_that_fail_alike_are_folded(pyrun):
    program = shell('echo "no file input.$PYRUN_RANK at 0x$(printf %x $$)" >&2; exit 2')
    result = pyrun("--keep-going", "--launcher", "local", "-H", "n1:32,n2:32", program).expect(2)
    _, tail, alike = report_of(result)
    assert "no file input." in tail
    assert "ranks 0-63 on n[1-2]" in alike


def test_the_report_stays_short_when_every_rank_fails_differently(pyrun):
    result = pyrun("--keep-going", "-np", 100, shell("exit $((PYRUN_RANK + 1))"))
    assert len(report_of(result)) == 5
    result.expect(result.status, "later still")


@pytest.mark.parametrize(
    ("jobs", "stopped"), [(1, "rank 0 of spawned job 2 on a"), (3, "5 ranks of spawned jobs on a")]
)
def test_the_ranks_of_spawned_jobs_are_accounted_for(pyrun, jobs, stopped):
    program = python(f"""
        import pyrun
        me = pyrun.init()
        child = "[ $PYRUN_JOB$PYRUN_RANK = 21 ] || exec sleep 600; "
        child += "until [ -e go ]; do sleep 0.02; done; exit 3"
        for _ in range({jobs}): me.spawn(["sh", "-c", child], np=2)
        open("go", "w").close()
        time.sleep(600)
    """)
    result = pyrun("--launcher", "local", "-H", "a:8", "-np", 1, "--report", "out.json", program)
    result.expect(3, "rank 1 of spawned job 2 on a", f"stopped rank 0 on a, and {stopped}.")
    states = [each["state"] for each in read(pyrun)["spawned"]]
    assert states == ["stopped", "failed", *["stopped"] * (2 * jobs - 2)]


def test_a_stall_after_a_failure_is_not_the_cause(pyrun):
    program = shell("""
        [ $PYRUN_RANK = 0 ] && exit 4
        until [ -e quiet ]; do echo; sleep 0.05; done; exec sleep 600
    """)
    job = pyrun.start("-v", "--keep-going", "--stall-timeout", 1, "-np", 2, program)
    job.until_output("tells of a failure", stream="stderr")
    (pyrun.cwd / "quiet").touch()
    assert " later, the job printed nothing" in job.finished().expect(4).stderr


def test_a_rank_that_has_to_be_killed_is_named(pyrun):
    program = shell("""
        [ $PYRUN_RANK = 0 ] && { trap "" TERM; touch ready; exec sleep 600; }
        until [ -e ready ]; do sleep 0.02; done; exit 1
    """)
    pyrun("--grace", 0.1, "-np", 2, program).expect(1, "had to kill rank 0")


def test_a_traceback_behind_a_wrapper_script_is_shown_whole(pyrun):
    program = python("""
        print("chatter", file=sys.stderr)
        def one(): two()
        def two(): three()
        def three(): raise KeyError("first")
        try: one()
        except KeyError: one()
    """)
    result = pyrun("-np", 1, shell('"$@"; exit $?', program)).expect(1)
    lines = report_of(result)
    assert lines[1] == "  | Traceback (most recent call last):"
    assert lines.count("  | KeyError: 'first'") == 2


def test_a_long_report_ends_with_the_cause(pyrun):
    result = pyrun("-np", 1, python("raise ValueError('line\\n' * 40)"))
    assert "rank 0" in result.expect(1).stderr.splitlines()[-1]


def test_a_ranks_text_is_neither_markup_nor_control_sequences(pyrun):
    text = r"10%%\r\033[31m[bold]red[/bold]\033[0m\033]0;title\007 \033c\010\302\233\377\n"
    lines = report_of(pyrun("-np", 1, shell(f"printf '{text}' >&2; exit 1")).expect(1))
    assert lines[1:] == ["  | [bold]red[/bold] \\x1bc\\x08\\x9b\ufffd"]


@pytest.mark.parametrize(
    ("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_on_a_terminal_the_report_is_wrapped_and_may_have_colour(pyrun, env, coloured):
    screen = pyrun("-np", 1, shell("kill -KILL $$"), terminal=(24, 40), env=env).expect(137).stdout
    assert ("\x1b[" in screen) == coloured
    assert coloured or max(map(len, screen.splitlines())) <= 40


def test_on_a_terminal_a_refusal_breaks_between_words(pyrun):
    line = ("-H", "a:2", "-np", 3, "--dry-run", "true")
    screen = pyrun(line, terminal=(24, 30)).expect(125).stdout
    assert max(map(len, screen.splitlines())) <= 30
    assert screen.split() == pyrun(line).stderr.split()


def test_a_sigkill_from_elsewhere_is_told_from_one_that_we_passed_on(pyrun):
    job = pyrun.start("-np", 2, REPORT_AND_WAIT)
    os.kill(job.until_ranks_report(2)[1], signal.SIGKILL)
    job.finished().expect(137, "rank 1", "SIGKILL", "memory")
    job = pyrun.start("-np", 1, REPORT_AND_WAIT)
    job.until_ranks_report(1)
    job.send_signal(signal.SIGUSR1)
    job.finished().expect(138, "SIGUSR1", "through pyrun")


@every_way
def test_the_file_has_every_rank(pyrun):
    result = pyrun("--report", "out.json", "--output-ranks", 0, "-np", 3, ONE_FAILS).expect(3)
    assert result.stdout == ""
    report = read(pyrun)
    assert (report["format"], report["status"], report["size"]) == (1, 3, 3)
    assert [(each["rank"], each["state"], each["returncode"]) for each in report["ranks"]] == [
        (0, "succeeded", 0),
        (1, "failed", 3),
        (2, "stopped", -signal.SIGTERM),
    ]
    [cause], failed = report["failures"], report["ranks"][1]
    assert (cause["kind"], cause["ranks"], cause["pid"]) == ("exit", [1], failed["pid"])
    assert cause["hosts"] == [failed["host"]] and cause["tail"].endswith("99\n100\n")
    assert failed["started"] <= failed["ended"] == cause["time"]


def test_the_file_has_each_ranks_peak_memory(pyrun):
    pyrun.ok("--report", "out.json", "-np", 2, python("b'x' * (rank * 100 << 20)"))
    small, large = (each["peak_memory"] for each in read(pyrun)["ranks"])
    assert small < 100 << 20 < large


@pytest.mark.parametrize(
    ("words", "status", "kind", "states"),
    [
        (["-np", 2, "no-such-program"], 127, "start", ["unstarted"] * 2),
        (["-np", 2, "--stdin", 5, "true"], 125, "refused", []),
        (["--ssh-command", "false", "-H", "a.invalid", "true"], 125, "refused", []),
    ],
)
def test_the_file_is_written_for_a_job_that_never_ran(pyrun, words, status, kind, states):
    (pyrun.cwd / "out.json").write_text("an old report" * 1000)
    pyrun("--report", "out.json", words).expect(status)
    report = read(pyrun)
    assert (report["status"], report["failures"][0]["kind"]) == (status, kind)
    assert [each["state"] for each in report["ranks"]] == states


def test_a_file_that_cannot_be_written_is_refused_before_the_launch(pyrun):
    pyrun("--report", "no/out.json", "-np", 1, "touch", "ran").expect(125, "no/out.json")
    assert not (pyrun.cwd / "ran").exists()


def test_a_report_that_is_lost_fails_the_command(pyrun):
    pyrun("--report", "/dev/full", "-np", 1, "true").expect(125, "No space left")


def test_verbose_gives_a_timed_account(pyrun):
    result = pyrun("-v", "--launcher", "local", "-H", "a,b", "-np", 2, "true")
    result.expect(0, "starting daemons", "daemons are up", "mapped", "have started", "have ended")
    result.expect(0, "style of pyrun")
    times = [float(line.split()[1]) for line in result.stderr.splitlines() if " s  " in line]
    assert times == sorted(times)
