"""A sweep that is cut off, in any way, loses no case and repeats only those that were in flight."""

import fcntl
import json
import os
import random
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from support import processes
from support.needs import need, need_program
from support.programs import script, shell
from support.sweeps import JOURNAL, cases_of, lines_of, output_of, recorded
from support.universes import pretend

SAMPLES = Path(__file__).with_name("journals")
COUNTS = shell("echo i-{i} >> ran")


@pytest.fixture
def sweep(pyrun):
    return pyrun.using("--journal", JOURNAL, "--resume")


def test_the_journals_name_follows_from_the_command_and_an_earlier_one_is_moved_aside(pyrun):
    line = "--sweep", "i=1..3", shell("echo out; echo i-{i} >> ran")
    pyrun.ok("--resume", line)
    pyrun.ok("--resume", "-H", "localhost:1", line)
    (journal,) = pyrun.cwd.glob("*.jsonl")
    assert len(lines_of(pyrun, "ran")) == 3
    before = journal.read_bytes()
    pyrun.ok(line).expect(0, f"{journal.stem}.1.jsonl")
    assert journal.with_suffix(".1.jsonl").read_bytes() == before
    assert (journal.with_suffix(".1.out") / "i-2/rank.0.stdout").read_text() == "out\n"
    assert len(lines_of(pyrun, "ran")) == 6


def test_a_changed_command_is_told_of_the_earlier_journal(pyrun):
    pyrun.ok("--resume", "--sweep", "i=1..2", "true")
    (journal,) = pyrun.cwd.glob("*.jsonl")
    pyrun.ok("--resume", "--sweep", "i=2..3", "true").expect(0, "all cases run", journal.name)
    result = pyrun.ok("--resume", "--journal", journal, "--sweep", "i=2..3", "true")
    result.expect(0, "1 case with other values")


def test_a_typed_value_of_a_variable_is_part_of_the_command(pyrun):
    line = "--resume", "--sweep", "i=1", "-x", "HOST", shell("echo $LR $HOST >> ran")
    for rate, host in ("1", "a"), ("1", "b"), ("2", "c"):
        pyrun.ok("-x", f"LR={rate}", line, env={"HOST": host})
    assert lines_of(pyrun, "ran") == ["1 a", "2 c"]


def test_a_table_may_be_reordered_and_extended(sweep):
    for rows in "1\n2\n", "3\n2\n1\n":
        (sweep.cwd / "t.csv").write_text(f"i\n{rows}")
        sweep.ok("--sweep", "t.csv", COUNTS)
    assert sorted(lines_of(sweep, "ran")) == ["i-1", "i-2", "i-3"]


def test_a_journal_in_use_is_refused(sweep):
    line = "--sweep", "i=1", shell("touch began; until [ -e go ]; do sleep 0.02; done")
    first = sweep.start(line)
    first.until((sweep.cwd / "began").exists)
    sweep(line).expect(125, "in use by another run")
    (sweep.cwd / "go").touch()
    first.finished().expect(0)
    assert recorded(sweep.cwd / JOURNAL) == ["i-1"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_after_a_signal_no_further_case_starts_and_the_cut_ones_run_again(sweep, number):
    program = shell("echo i-{i} >> ran; [ {i} = 1 -o -e go ] || exec sleep 600")
    line = "-H", "localhost:2", "--sweep", "i=1..6", program
    job = sweep.start(line)
    job.until(lambda: len(lines_of(sweep, "ran")) == 3)
    job.send_signal(number)
    job.finished().expect(128 + number, number.name, "5 ", "--resume")
    assert len(lines_of(sweep, "ran")) == 3 and recorded(sweep.cwd / JOURNAL) == ["i-1"]
    (sweep.cwd / "go").touch()
    sweep.ok(line)
    assert sorted(recorded(sweep.cwd / JOURNAL)) == [f"i-{n}" for n in range(1, 7)]


def test_a_case_that_saves_at_a_warning_and_exits_with_0_runs_again(sweep):
    saves = "trap 'exit 0' USR1; echo i-{i} >> ran; until [ -e go ]; do sleep 0.02; done"
    line = "--sweep", "i=1", shell(saves)
    job = sweep.start(line)
    job.until(lambda: lines_of(sweep, "ran"))
    job.send_signal(signal.SIGUSR1)
    job.finished().expect(128 + signal.SIGUSR1, "--resume")
    (sweep.cwd / "go").touch()
    sweep.ok(line)
    assert lines_of(sweep, "ran") == ["i-1", "i-1"]


def test_a_case_that_saves_before_its_own_time_limit_runs_again(sweep):
    saves = "trap 'exit 0' USR1; until [ {i} = 2 -o -e go ]; do sleep 0.02; done"
    line = "-H", "localhost:1", "--sweep", "i=1,2", shell(saves)
    result = sweep("--timeout", 62, "--warn-signal", "USR1@60", line)
    result.expect(128 + signal.SIGUSR1, "after SIGUSR1", "--resume")
    assert recorded(sweep.cwd / JOURNAL) == ["i-2"]
    (sweep.cwd / "go").touch()
    sweep.ok(line)
    assert recorded(sweep.cwd / JOURNAL) == ["i-2", "i-1"]


def test_the_case_of_a_lost_node_runs_again(sweep):
    program = shell("echo $PPID > pid.{i}; until [ -e go ]; do sleep 0.02; done")
    job = sweep.start(pretend("a:1,b:1"), "--sweep", "i=1..3", program)
    job.until(lambda: lines_of(sweep, "pid.1") and lines_of(sweep, "pid.2"))
    os.kill(processes.parent(int(*lines_of(sweep, "pid.2"))), signal.SIGKILL)
    job.until_output("run again", stream="stderr")
    (sweep.cwd / "go").touch()
    job.finished().expect(0, "3 cases")
    assert len({case["hosts"] for case in cases_of(sweep)}) == 1


@pytest.mark.slow
def test_killed_at_random_moments_with_its_journal_cut_short(sweep):
    kills = 100
    chance, journal, slots, total = random.Random(kills), sweep.cwd / JOURNAL, 2, 15 * kills
    line = "-H", f"localhost:{slots}", "--sweep", f"i=1..{total}", COUNTS
    for _ in range(kills):
        safe, begun = set(recorded(journal)), len(lines_of(sweep, "ran"))
        job, further = sweep.start(line), chance.choice([0, *range(12)])
        job.until(lambda: len(lines_of(sweep, "ran")) >= begun + further or not job.running)  # noqa: B023
        time.sleep(chance.uniform(0, 0.01 if further else 0.15))
        victims = sorted(sweep.processes())
        processes.kill(chance.choice([victims, victims[:1], victims[1:2]]))
        job.send_signal(signal.SIGKILL)
        sweep.until_no_survivors()
        ran, now = set(lines_of(sweep, "ran")[begun:]), set(recorded(journal))
        assert not ran & safe and safe <= now <= safe | ran
        assert len(ran - now) <= 2 * slots  # Those that ran, and the last that had ended.
        if journal.exists() and chance.random() < 0.3:  # A power loss: some file systems add zeros.
            kept = journal.read_bytes()[: -chance.randrange(1, 400)]
            journal.write_bytes(kept + bytes(chance.choice([0, 100])))
    sweep.ok(line)
    assert Counter(recorded(journal)) == Counter(f"i-{n + 1}" for n in range(total))
    assert set(lines_of(sweep, "ran")) == set(recorded(journal))
    assert len(cases_of(sweep)) == total


@pytest.mark.slow
@pytest.mark.parametrize("prints", [False, True])
def test_a_full_disk_stops_it_and_loses_no_case(pyrun, prints):
    sweep = pyrun.using("--resume")
    need(os.geteuid() == 0, "only root can mount a small disk")
    (sweep.cwd / "disk").mkdir()
    line = "--journal", "disk/j.jsonl", "--sweep", "i=1..200", "seq", 2000 if prints else 0
    steps = f"""
        mount -t tmpfs -o size=24k none disk
        {sweep.line(line)}; echo $?
        mount -o remount,size=20m disk
        {sweep.line(line)}; echo $?
        cp -r disk/* .
    """
    result = sweep.run(need_program("unshare"), "--mount", shell(steps))
    assert result.expect(0, "No space left on device", "--resume").stdout == "125\n0\n"
    assert Counter(recorded(sweep.cwd / JOURNAL)) == Counter(f"i-{n + 1}" for n in range(200))
    whole = "".join(f"{n + 1}\n" for n in range(2000))
    assert not prints or all(output_of(sweep, f"i-{n + 1}").endswith(whole) for n in range(200))


def test_a_journal_of_version_1_is_read_and_resumed(sweep):
    shutil.copy(SAMPLES / "sweep-1.jsonl", sweep.cwd / JOURNAL)
    found = [(c["values"], c["status"], c["result"]) for c in cases_of(sweep)]
    assert found == [
        ({"i": "1", "mesh": "a b.msh"}, 0, {"loss": 0.5}),
        ({"i": "2", "mesh": "a b.msh"}, 3, {}),
    ]
    sweep("--sweep", "i=1..3", "--sweep", "mesh=a b.msh", COUNTS).expect(1, "2 succeeded")
    assert lines_of(sweep, "ran") == ["i-3"]


def test_a_journal_of_a_later_version_is_left_alone(sweep):
    text = '{"format":"pyrun-journal","version":2,"kind":"sweep"}\n'
    (sweep.cwd / JOURNAL).write_text(text)
    sweep("--sweep", "i=1", "true").expect(125, "version 2", "Upgrade")
    assert (sweep.cwd / JOURNAL).read_text() == text


def test_sigterm_ends_a_sweep_whose_reports_nobody_reads(sweep):
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as full:
        full.write(bytes(fcntl.fcntl(full, fcntl.F_GETPIPE_SZ)))
        job = sweep.start("--grace", 0.2, "--sweep", "i=1,2", "false", stderr=full)
        job.until(lambda: len(recorded(sweep.cwd / JOURNAL)) == 2)
        job.send_signal(signal.SIGTERM)
        job.finished().expect(143)
    sweep.until_nothing_is_left()


def test_results_pass_over_lines_that_have_lost_their_shape(sweep):
    sweep.ok("--sweep", "i=1", "true")
    sound = json.loads(lines_of(sweep, JOURNAL)[1]) | {"case": "other"}
    changes = {"values": {"i": 2}}, {"seconds": "1"}, {"peak_memory": None}, {"result": 3}
    with open(sweep.cwd / JOURNAL, "a") as file:
        file.writelines(f"{json.dumps(sound | change)}\n" for change in changes)
    assert len(sweep.pyorted("results", JOURNAL).expect(0).lines) == 2


@pytest.mark.parametrize("command", ["./sim.sh", "sh -e sim.sh", "--wdir runs/{case} sh sim.sh"])
def test_a_resumed_sweep_says_that_its_script_has_changed(sweep, command):
    program = script(sweep.cwd / "sim.sh", "echo >> $1")
    line = "--sweep", "i=1", command.split(), sweep.cwd / "log"
    sweep.ok(line)
    assert "has changed" not in sweep.ok(line).stderr
    program.touch()
    sweep.ok(line).expect(0, "sim.sh has changed", "earlier results are kept")
