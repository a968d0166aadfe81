"""pyrun --detach, the tools that follow such jobs, and a head that has them again after its end."""

import json
import os
import signal
from pathlib import Path

import pytest

from support.programs import shell
from support.sweeps import JOURNAL, lines_of, recorded
from support.universes import Universe, new_name, pretend, resident

HOLDS = shell('echo "$0" >> ran; until [ -e go ]; do sleep 0.02; done')[:3]
KEPT = "--journal", "head.jsonl"


def detach(universe, *args):
    return int(universe.pyrun.ok("--detach", args).stdout)


def history(universe):
    return {
        job["job"]: (job["state"], job["status"])
        for job in universe.json("ps", "--history")["jobs"]
    }


@pytest.fixture
def universe(pyrun):
    with resident(pyrun, *pretend("a:2")) as started:
        yield started


@pytest.mark.slow
def test_a_job_outlives_its_command_and_is_followed_by_its_number(pyrun, universe):
    program = shell("echo out; until [ -e go ]; do sleep 0.02; done; echo err >&2; exit 3")
    job = detach(universe, "-n", 1, program)
    follower, waiter = universe.start_tool("logs", "-f", job), universe.start_tool("wait", job)
    follower.until_output("out")
    assert history(universe) == {job: ("running", None)}
    (pyrun.cwd / "go").touch()
    waiter.finished().expect(3, f"Job {job} ended with status 3")
    for result in follower.finished(), universe.tool("logs", job):
        assert result.expect(0, "err", "exited with status 3").stdout == "out\n"
    assert "exited with status 3" in universe.tool("ps", "--history").expect(0).stdout
    universe.tool("wait", 99).expect(125, "no detached job 99")


def test_what_cannot_run_is_refused_at_once(pyrun, universe):
    assert universe.pyrun("--detach", "-n", 5, "true").expect(125, "slots").stdout == ""
    pyrun("--detach", "true").expect(125, "pyorted start")


@pytest.mark.slow
def test_a_sweep_is_detached_and_killed_as_one_job(pyrun, universe):
    line = "--journal", JOURNAL, "--resume", "--sweep", "i=1..5", HOLDS, "{i}"
    job = detach(universe, line)
    universe.start_tool("wait", job).until(lambda: len(lines_of(pyrun, "ran")) == 2)
    universe.tool("kill", job).expect(0)
    universe.tool("wait", job).expect(143, "pyorted kill")
    (pyrun.cwd / "go").touch()
    universe.tool("wait", again := detach(universe, line)).expect(0)
    universe.tool("logs", again).expect(0, "5 cases")
    assert len(recorded(pyrun.cwd / JOURNAL)) == 5


@pytest.mark.slow
@pytest.mark.parametrize("end", ["killed", "stopped"])
def test_a_restarted_head_has_its_history_and_its_queue(pyrun, end):
    name, start = (name := new_name()), ("start", name, *pretend("a:3"), *KEPT)
    pyrun.pyorted(start).expect(0)
    universe = Universe(pyrun, name)
    try:
        universe.tool("wait", done := detach(universe, "-n", 1, "echo", "kept")).expect(0)
        lost = detach(universe, "-n", 1, HOLDS, "lost")
        again = detach(universe, "-n", 1, "--max-restarts", 1, HOLDS, "again")
        sweep = detach(universe, "--journal", JOURNAL, "--sweep", "i=1..2", HOLDS, "case{i}")
        queued = detach(universe, "-n", 3, "-x", "A=é b", shell('echo "$A"'))
        waiter = universe.start_tool("wait", queued)
        waiter.until(lambda: len(lines_of(pyrun, "ran")) == 3)
        waiter.until(lambda: (pyrun.cwd / "head.jsonl").read_text().count('"launched"') == 4)
        if end == "killed":
            os.kill(universe.json("status")["pid"], signal.SIGKILL)
        else:
            pyrun.pyorted("stop", name).expect(0)
        waiter.finished().expect(125)
        pyrun.until_no_survivors()
        (pyrun.cwd / "go").touch()
        pyrun.pyorted(start).expect(0)
        universe.tool("wait", again, sweep, queued).expect(0)
        universe.tool("wait", lost).expect(125, "Its head ended while it ran")
        assert history(universe) == dict.fromkeys((done, again, sweep, queued), ("ended", 0)) | {
            lost: ("lost", 125)
        }
        assert universe.tool("logs", done).stdout == "kept\n"
        assert universe.tool("logs", queued).stdout == "é b\n" * 3
        assert sorted(lines_of(pyrun, "ran")) == [
            "again",
            "again",
            "case1",
            "case1",
            "case2",
            "lost",
        ]
        assert detach(universe, "true") > queued
    finally:
        pyrun.pyorted("stop", name)


def test_a_queued_job_that_the_next_head_cannot_place_says_what_it_waits_for(pyrun):
    with resident(pyrun, *pretend("a:2"), *KEPT) as universe:
        detach(universe, "-n", 2, HOLDS, "first")
        queued = detach(universe, "-n", 2, "true")
    with resident(pyrun, *pretend("a:1"), *KEPT) as universe:
        assert "waits for more nodes" in universe.json("ps", "--history")["jobs"][1]["cause"]
    (pyrun.cwd / "go").touch()
    with resident(pyrun, *pretend("a:2"), *KEPT) as universe:
        universe.tool("wait", queued).expect(0)


@pytest.mark.slow
def test_two_heads_cannot_share_a_journal(pyrun):
    with resident(pyrun, *KEPT):
        pyrun.pyorted("start", new_name(), *KEPT).expect(125, "in use by another run")


def test_a_heads_journal_of_version_1_is_read_and_its_queue_runs(pyrun):
    """The sample has an ended job, a running one, a queued one and a queued sweep, all in /DIR."""
    sample = Path(__file__).with_name("journals") / "universe-1.jsonl"
    (pyrun.cwd / "head.jsonl").write_text(sample.read_text().replace("/DIR", str(pyrun.cwd)))
    with resident(pyrun, *KEPT) as universe:
        universe.tool("wait", 3, 4).expect(0)
        assert history(universe) == {
            1: ("ended", 3),
            2: ("lost", 125),
            3: ("ended", 0),
            4: ("ended", 0),
        }
        assert universe.tool("logs", 3).stdout == "blue\n"
        results = pyrun.pyorted("results", JOURNAL, "--json").stdout
        assert [case["values"] for case in json.loads(results)["cases"]] == [{"v": "x"}, {"v": "y"}]


@pytest.mark.slow
def test_a_new_journal_does_not_add_to_the_output_that_a_deleted_one_left(pyrun):
    for word in "old", "new":
        with resident(pyrun, *KEPT) as universe:
            job = detach(universe, "-np", 1, "echo", word)
            universe.tool("wait", job).expect(0)
            assert universe.tool("logs", job).stdout == f"{word}\n"
        (pyrun.cwd / "head.jsonl").unlink()
    assert (pyrun.cwd / "head.out/1.stdout").read_text() == "old\n"


def damage_journal(pyrun, *entries):
    sample = Path(__file__).with_name("journals") / "universe-1.jsonl"
    lines = [*sample.read_text().splitlines()[:4], *map(json.dumps, entries), ""]
    (pyrun.cwd / "head.jsonl").write_text("\n".join(lines))


def test_lines_of_a_heads_journal_that_lack_their_facts_are_passed_over(pyrun):
    submitted = {"event": "submitted", "job": 2, "time": 1.0, "title": "no request"}
    damage_journal(pyrun, submitted, submitted | {"time": "noon", "request": {}})
    with resident(pyrun, *KEPT) as universe:
        assert history(universe) == {1: ("ended", 3)}


@pytest.mark.parametrize("stored", [{"type": "job.Novel"}, {"type": "hello.Hello", "fields": {}}])
def test_a_request_that_cannot_be_read_is_named_with_its_journal(pyrun, stored):
    entry = {"event": "submitted", "job": 2, "time": 1.0, "title": "odd", "request": stored}
    damage_journal(pyrun, entry)
    pyrun.pyorted("start", new_name(), *KEPT).expect(125, "Job 2 in", "head.jsonl", "--journal")
