"""A resident universe: its life cycle, and many jobs in it at once."""

import json
import os
import signal
from pathlib import Path

import pytest

from support import processes
from support.programs import RANK_AND_NODE, REPORT, REPORT_AND_WAIT, python, shell
from support.universes import Universe, new_name, pretend, resident, until_told
from support.waiting import until


def until_gone(pids):
    until(lambda: not any(map(processes.alive, pids)), seen=lambda: processes.describe(pids))


def test_start_status_and_stop(pyrun):
    name = new_name()
    started = pyrun.pyorted("start", name, pretend("a:2,b:3")).expect(0)
    universe = Universe(pyrun, name)
    assert "5 slots on 2 nodes" in started.stdout
    assert universe.pyrun.ok(RANK_AND_NODE).lines == ["0 a", "1 a", "2 b", "3 b", "4 b"]

    job, _ = universe.running(REPORT_AND_WAIT, ranks=3)
    status = universe.json("status")
    assert (status["state"], status["resident"], status["running"]) == ("ready", True, 1)
    assert [(n["name"], n["used"], n["slots"]) for n in status["nodes"]] == [
        ("a", 2, 2),
        ("b", 1, 3),
    ]
    assert "3 of 5 slots in use" in pyrun.pyorted("status", name).expect(0).stdout
    assert "Job 1 ended with status 0" in Path(status["log"]).read_text()
    pyrun.pyorted("start", name).expect(125, "already running", f"pyorted stop {name}")

    assert universe.json("stop") == {"universe": name, "state": "stopped"}
    assert set(pyrun.survivors()) <= {job.pid}
    job.finished().expect(143, "universe was stopped")
    pyrun.pyorted("status", name).expect(125, "no universe named", f"pyorted start {name}")
    universe.pyrun("true").expect(125, "no universe named")


@pytest.mark.slow
def test_a_crash_fails_the_jobs_and_leaves_nothing_in_the_way_of_a_new_start(pyrun):
    with resident(pyrun, pretend("a:1,b:1")) as universe:
        job, _ = universe.running(REPORT_AND_WAIT, ranks=2)
        waiting = universe.queued("-np", 1, "true")
        os.kill(universe.json("status")["pid"], signal.SIGKILL)
        for client in job, waiting:
            client.finished().expect(125, "crashed")
        pyrun.until_nothing_is_left()

        again = pyrun.pyorted("start", universe.address, "--json").expect(0)
        assert Path(json.loads(again.stdout)["log"] + ".old").exists()
        universe.pyrun.ok("true")


@pytest.mark.slow
def test_force_stops_a_head_that_hangs(pyrun):
    with resident(pyrun) as universe:
        job, _ = universe.running(REPORT_AND_WAIT)
        os.kill(universe.json("status")["pid"], signal.SIGSTOP)
        universe.tool("stop", "--force").expect(0)
        job.finished().expect(125)
        pyrun.until_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "facts"),
    [
        (["start", "a/b"], ["cannot name a universe", "letters"]),
        (["start", "NAME", "-H", "a:x"], ["a:x"]),
        (["start", "NAME", "--log", "absent/log"], ["absent/log", "--log"]),
        (["start", "NAME", "-H", "a,b", "--ssh-command", "false"], ["a,b"]),
        (["start", "NAME", "--contact-file", "absent/file"], ["absent/file", "folder"]),
        (["stop"], ["no universe is named"]),
    ],
    ids=lambda words: words[-1],
)
def test_a_refusal_says_why_and_leaves_nothing(pyrun, words, facts):
    words = [new_name() if word == "NAME" else word for word in words]
    assert "Traceback" not in pyrun.pyorted(words).expect(125, *facts).stderr
    pyrun.until_nothing_is_left()


def test_a_job_gets_nothing_from_whoever_started_the_universe(pyrun, tmp_path):
    (tmp_path / "gone").mkdir()
    starter = pyrun.under("env", "-C", "gone", "STARTERS=1", "sh", "-c", 'umask 77; exec "$@"', "-")
    name = new_name()
    starter.pyorted("start", name).expect(0)
    try:
        (tmp_path / "gone").rmdir()
        program = shell('echo "$(pwd -P) $(umask) [$STARTERS] $MINE"')
        result = pyrun.ok("--universe", name, "-np", 1, program, env={"MINE": "x"}, umask=0o002)
        assert result.stdout == f"{tmp_path} 0002 [] x\n"
    finally:
        pyrun.pyorted("stop", name).expect(0)


@pytest.mark.slow
def test_a_killed_client_ends_its_own_job_with_its_strays_and_no_other(pyrun):
    stray = shell(f"(setsid sh -c '{REPORT}; exec sleep 600' &); exec sleep 600")
    with resident(pyrun, pretend("a:2")) as universe:
        (doomed, doomed_pids), (other, other_pids) = (
            universe.running("--grace", 1, stray) for _ in range(2)
        )
        waiting = universe.queued("-np", 1, "true")
        doomed.send_signal(signal.SIGKILL)
        waiting.finished().expect(0)
        until_gone(doomed_pids)
        assert other.running and processes.alive(*other_pids)


@pytest.mark.slow
def test_jobs_wait_their_turn_and_small_ones_fill_gaps(pyrun, tmp_path):
    with resident(pyrun, pretend("a:2,b:2")) as universe:
        first, _ = universe.running(until_told("go"), ranks=3)
        large = universe.queued("-np", 4, "sh", "-c", "echo large >>order")
        assert "4 ranks, with 1 slot free" in large.stderr
        later = universe.queued("-np", 2, "sh", "-c", "echo later >>order")
        withdrawn = universe.queued("-np", 2, "sh", "-c", "echo withdrawn >>order")
        assert universe.pyrun.ok("-np", 1, RANK_AND_NODE).stdout == "0 b\n"
        universe.pyrun("-np", 5, "true").expect(125, "5 ranks", "4 slots")
        withdrawn.send_signal(signal.SIGINT)
        withdrawn.finished().expect(130)

        (tmp_path / "go").touch()
        for job in first, large, later:
            job.finished().expect(0)
        assert (tmp_path / "order").read_text().split() == ["large"] * 4 + ["later"] * 2


def test_without_stated_slots_a_job_larger_than_the_cores_runs_alone(pyrun, tmp_path):
    with resident(pyrun) as universe:
        (node,) = universe.nodes().values()
        universe.running(until_told("first"))
        large = universe.queued("-np", node["cores"] + 1, until_told("second"))
        (tmp_path / "first").touch()
        large.until_ranks_report(node["cores"] + 1)
        small = universe.queued("-np", 1, "true")
        (tmp_path / "second").touch()
        small.finished().expect(0)


def test_bound_jobs_share_no_cpu(pyrun):
    with resident(pyrun) as universe:
        (node,) = universe.nodes().values()
        if node["cores"] < 2:
            pytest.skip("this machine has one core")
        pids = [universe.running("--bind-to", "core", REPORT_AND_WAIT)[1][0] for _ in range(2)]
        assert os.sched_getaffinity(pids[0]).isdisjoint(os.sched_getaffinity(pids[1]))


def test_a_spawned_job_does_not_wait_for_the_slot_of_its_parent(pyrun):
    parent = python("""
        import pyrun
        pyrun.init().spawn(["touch", "spawned"], np=1)
        wait_for("spawned")
    """)
    with resident(pyrun, pretend("a:1")) as universe:
        universe.pyrun.ok("-np", 1, parent)


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_no_other_job(pyrun, tmp_path):
    with resident(pyrun, pretend("a:3")) as universe:
        unread, full = os.pipe()
        with open(unread, "rb") as output, open(full, "wb"):
            universe.pyrun.start("-np", 1, "yes", stdout=full)
            output.read(2)
            stopped, _ = universe.running(shell('"$@"; exec yes', *until_told("go")))
            stopped.send_signal(signal.SIGSTOP)
            (tmp_path / "go").touch()
            lines = universe.pyrun.ok("-np", 1, "seq", 200_000).stdout
            assert lines.count("\n") == 200_000
            universe.tool("kill", 1, 2).expect(0)
            assert universe.nodes()["a"]["used"] == 0
            stopped.send_signal(signal.SIGKILL)


@pytest.mark.slow
def test_a_stop_waits_for_a_slow_reader_of_a_job_that_has_ended(pyrun, tmp_path):
    with resident(pyrun, "--log", "log") as universe:
        slow = "until [ -e go ]; do sleep 0.05; done; wc -c"
        job = universe.pyrun.line("-np", 1, "head", "-c", 3_000_000, "/dev/zero")
        reader = pyrun.spawn(shell(f"({job}; echo status $? >&2) | ({slow})"))
        reader.until(lambda: "Job 1 ended" in (tmp_path / "log").read_text())
        stop = universe.start_tool("stop")
        reader.until(lambda: "Stopping" in (tmp_path / "log").read_text())
        pyrun.run(["sleep", "4"])  # The reader's slowness.
        (tmp_path / "go").touch()
        assert reader.finished().expect(0, "status 0").stdout == "3000000\n"
        stop.finished().expect(0)


def test_a_lost_node_fails_only_the_jobs_on_it(pyrun, tmp_path):
    with resident(pyrun, pretend("a:2,b:2")) as universe:
        safe, _ = universe.running("-H", "a", until_told("go"))
        struck, pids = universe.running(REPORT_AND_WAIT, ranks=3)
        fits_still = universe.queued("-np", 1, RANK_AND_NODE)
        fits_no_more = universe.queued("-np", 4, "true")
        os.kill(universe.nodes()["b"]["pid"], signal.SIGKILL)

        struck.finished().expect(125, "lost")
        until_gone(pids)
        assert fits_still.finished().expect(0).stdout == "0 a\n"
        fits_no_more.finished().expect(125, "4 ranks", "2 slots")
        assert universe.states() == {"a": "up", "b": "lost"}
        assert "Lost b" in universe.tool("status").stdout
        (tmp_path / "go").touch()
        safe.finished().expect(0)


@pytest.mark.slow
def test_more_nodes_than_a_plain_runs_fanout_all_hang_on_the_head(pyrun, tmp_path):
    with resident(pyrun, pretend("n[01-34]:1"), "--start-timeout", 300) as universe:
        job, _ = universe.running("-H", "n[02-34]", until_told("go"), ranks=33)
        os.kill(universe.nodes()["n01"]["pid"], signal.SIGKILL)
        until(lambda: universe.states()["n01"] == "lost")
        (tmp_path / "go").touch()
        job.finished().expect(0)


def test_the_daemons_below_a_lost_one_end_their_jobs_and_rejoin_empty(pyrun):
    with resident(pyrun, pretend("a:1,b:1,c:1"), "--fanout", 1) as universe:
        job, pids = universe.running("-H", "c", REPORT_AND_WAIT)
        os.kill(universe.nodes()["a"]["pid"], signal.SIGKILL)
        job.finished().expect(125, "lost")
        until_gone(pids)
        universe.until_states(a="lost", b="up", c="up")
        assert universe.pyrun.ok(RANK_AND_NODE).lines == ["0 b", "1 c"]
