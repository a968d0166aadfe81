"""`pyorted serve`: a head and nodes in the foreground, as a service manager runs them."""

import configparser
import shlex
import signal
import socket
import stat
from contextlib import contextmanager

import pytest

from support import processes
from support.programs import EXAMPLES, RANK_AND_NODE, REPORT_AND_WAIT, python, shell
from support.runner import BIN
from support.universes import Universe, new_name
from support.waiting import DEADLINE, until

LOOPBACK = "--interface", "lo"


def serve_head(pyrun, *options):
    head = pyrun.spawn(BIN / "pyorted", "serve", "--contact-file", "contact", LOOPBACK, options)
    head.until_output("is ready", stream="stderr")
    return head


def join(pyrun, name, slots=1):
    options = "--join", "contact", "--node-name", name, "--slots", slots
    return pyrun.spawn(BIN / "pyorted", "serve", options)


def until_joined(head, name, count=1):
    head.until_output(f"Joined: {name}", count, stream="stderr")


@pytest.mark.slow
def test_nodes_join_and_leave_at_any_time(pyrun, tmp_path):
    early = join(pyrun, "a")
    early.until_output("Trying again", stream="stderr")
    head = serve_head(pyrun, "--head-only")
    assert stat.S_IMODE((tmp_path / "contact").stat().st_mode) == 0o600
    universe = Universe(pyrun, tmp_path / "contact")
    until_joined(head, "a")
    job, pids = universe.running(REPORT_AND_WAIT)
    waiting = universe.queued("-np", 1, RANK_AND_NODE)

    late = join(pyrun, "b", slots=2)
    assert waiting.finished().expect(0).stdout == "0 b\n"
    join(pyrun, "b").until_output("has a node called b already", stream="stderr")

    early.send_signal(signal.SIGTERM)
    early.finished().expect(0)
    assert not processes.alive(*pids)
    job.finished().expect(143, "SIGTERM")
    assert universe.states() == {"a": "lost", "b": "up"}
    assert late.running and head.stdout == ""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_node_rejoins_empty_when_the_head_restarts(pyrun, tmp_path, number):
    head, node = serve_head(pyrun, "--head-only"), join(pyrun, "a")
    # A copy, as on a host that shares no files with the head.
    (tmp_path / "copy").write_bytes((tmp_path / "contact").read_bytes())
    universe = Universe(pyrun, tmp_path / "copy")
    until_joined(head, "a")
    job, pids = universe.running(REPORT_AND_WAIT)

    head.send_signal(number)
    head.finished().expect(0 if number == signal.SIGTERM else -number)
    job.finished().expect(143 if number == signal.SIGTERM else 125)
    until(lambda: not processes.alive(*pids), "the rank to end")

    until_joined(serve_head(pyrun, "--head-only"), "a")
    assert universe.pyrun.ok(RANK_AND_NODE).stdout == "0 a\n"
    assert node.running


@pytest.mark.slow
def test_a_node_preloads_for_a_new_head_whatever_the_last_ones_jobs_did(pyrun, tmp_path):
    (tmp_path / "mod.py").write_text("import os; importer = os.getpid()")
    program = python("import mod; say(mod.importer == os.getpid())")
    head, _ = serve_head(pyrun, "--head-only"), join(pyrun, "a")
    until_joined(head, "a")
    pyrun.ok("--universe", "contact", "--max-restarts", 1, "true")  # It has nothing to preload.
    head.send_signal(signal.SIGTERM)
    head.finished()

    until_joined(serve_head(pyrun, "--head-only"), "a")  # Its jobs are numbered from 1 again.
    assert pyrun.ok("--universe", "contact", "--preload", "mod", program).stdout == "False\n"


def test_a_head_is_a_node_too_and_a_second_one_does_not_take_its_file(pyrun, tmp_path):
    name = new_name()
    head = serve_head(pyrun, name, "--slots", 3)
    contact = (tmp_path / "contact").read_text()
    pyrun.pyorted("serve", "--contact-file", "contact", LOOPBACK).expect(125, "already")
    assert (tmp_path / "contact").read_text() == contact

    assert len(pyrun.ok("--universe", name, RANK_AND_NODE).lines) == 3
    pyrun.pyorted("stop", tmp_path / "contact").expect(0)
    head.finished().expect(0, "Job 1 ended with status 0")


def test_a_job_for_a_universe_without_nodes_is_refused(pyrun):
    serve_head(pyrun, "--head-only")
    pyrun("--universe", "contact", "true").expect(125, "no nodes", "join")


@pytest.mark.parametrize(
    ("words", "facts"),
    [
        ([], ["--contact-file", "--join"]),
        (["--join", "notes"], ["not a contact file"]),
        (["--contact-file", "notes"], ["not a contact file", "remove it"]),
        (["--join", "file", "--head-only"], ["--head-only", "leave it out"]),
        (["--join", "file", "--heartbeat-timeout", "5"], ["--heartbeat-timeout", "head"]),
        (["--join", "file", "--node-name", "a,b"], ["one host"]),
    ],
    ids=" ".join,
)
def test_a_mistake_is_refused(pyrun, tmp_path, words, facts):
    (tmp_path / "notes").write_text("mine")
    assert "Traceback" not in pyrun.pyorted("serve", words).expect(125, *facts).stderr
    assert (tmp_path / "notes").read_text() == "mine"


@contextmanager
def service_manager():
    """The socket of systemd's readiness protocol, and its value for NOTIFY_SOCKET."""
    name = new_name()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        manager.settimeout(DEADLINE)
        yield manager, f"@{name}"


def test_the_systemd_units_commands_run_and_say_when_they_are_ready(pyrun, tmp_path):
    name = new_name()

    def start(file, *options):
        unit = configparser.ConfigParser(interpolation=None)
        unit.read_string((EXAMPLES / "systemd" / file).read_text())
        assert unit["Service"]["Type"] == "notify"
        line = unit["Service"]["ExecStart"].replace("%h/.local/bin", str(BIN))
        line = line.replace("%h", str(tmp_path)).replace("%i", name)
        with service_manager() as (manager, address):
            pyrun.spawn(shlex.split(line), options, env={"NOTIFY_SOCKET": address})
            assert manager.recv(100) == b"READY=1"

    start("pyorted-head@.service", LOOPBACK, "--slots", 1)
    start("pyorted-node@.service", "--node-name", "a")
    universe = Universe(pyrun, name)
    universe.until_states(**{socket.gethostname(): "up", "a": "up"})
    assert universe.pyrun.ok("-H", "a", "-np", 1, shell("echo $PYRUN_NODE")).stdout == "a\n"
