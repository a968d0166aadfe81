"""A host that does not start, or is lost, is named with the step, and nothing is left anywhere."""

import os
import signal
import site
import venv

import pytest

from pyrun.protocol.version import PROTOCOL, RELEASE
from support import processes
from support.programs import REPORT, python, shell

# With a fan-out of 2, node01 and node03 serve node02 and node04.
LEAF, INNER = "node02", "node03"
DETACH_AND_WAIT = shell(f"(setsid sleep 600 >/dev/null 2>&1 &); {REPORT}; exec sleep 600")


def bare_python(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


def test_hosts_that_ssh_cannot_find_are_folded_with_its_words(cluster):
    result = cluster.pyrun("-H", "node01,ghost[1-3]", "-np", 4, "touch", "ran")
    result.expect(125, "ghost[1-3]", "ssh", "Could not resolve hostname")
    assert "node01" not in result.stderr
    assert not (cluster.pyrun.cwd / "ran").exists()


def test_a_host_that_refuses_ssh_is_named_from_deep_in_the_tree(cluster):
    cluster.crash("node03")
    result = cluster.one_rank_each(3, "--fanout", 1)("true")
    result.expect(125, "node03", "ssh", "Connection refused")


def test_a_login_that_is_denied_is_explained_and_never_prompts(cluster):
    pyrun = cluster.one_rank_each(2, "--ssh-args", "-o PubkeyAuthentication=no")
    pyrun("true").expect(125, "node[01-02]", "Permission denied")


def test_a_silent_host_is_named_within_the_start_timeout(cluster):
    cluster.cut("node02")
    result = cluster.one_rank_each(2, "--start-timeout", 5)("true", timeout=30)
    result.expect(125, "node02", "ssh")


def test_a_missing_ssh_is_named(cluster):
    cluster.one_rank_each(2, "--ssh-command", "no-such-ssh")("true").expect(125, "no-such-ssh")


def test_a_missing_interpreter_is_named_with_the_remedy(cluster):
    result = cluster.one_rank_each(2, "--remote-python", "/no/such/python")("true")
    result.expect(125, "node[01-02]", "/no/such/python", "--remote-python")


def test_a_command_that_does_not_pass_on_stdin_is_named_as_the_cause(cluster):
    result = cluster.one_rank_each(2, "--ssh-args", "-n")("true")
    assert "Traceback" not in result.expect(125, "node[01-02]", "stdin", "-i").stderr


def test_an_interpreter_without_pyrun_is_named_with_the_import_error(cluster, tmp_path):
    result = cluster.one_rank_each(2, "--remote-python", bare_python(tmp_path / "bare"))("true")
    result.expect(125, "node[01-02]", "import", "No module named 'pyrun'")


@pytest.mark.parametrize("verdict", ["drop", "reject with tcp reset"])
def test_a_daemon_that_cannot_connect_back_is_named_with_the_address(cluster, verdict):
    cluster.firewall("head", f"meta l4proto tcp {verdict}")
    result = cluster.one_rank_each(1, "--start-timeout", 8)("true", timeout=30)
    result.expect(125, "node01", "connect", cluster.address("head"), "--port-range")


def test_a_version_mismatch_names_both_sides(cluster, tmp_path):
    other = bare_python(tmp_path / "other")
    [packages] = (tmp_path / "other/lib").glob("*/site-packages")
    (packages / "future.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r}); "
        f"import pyrun.protocol.version as v; v.PROTOCOL, v.RELEASE = {PROTOCOL + 1}, '99.0'\n"
    )
    result = cluster.one_rank_each(1, "--remote-python", other)("true")
    result.expect(125, "node01", RELEASE, "99.0")


def slow_login(cluster, tmp_path):
    cluster.write(
        "node02", "bashrc", f"cd {tmp_path}; touch in; until [ -e go ]; do sleep .1; done"
    )


def test_a_slow_start_shows_progress_on_a_terminal(cluster, tmp_path):
    slow_login(cluster, tmp_path)
    job = cluster.one_rank_each(3).start("true", terminal=(24, 80))
    job.until_output(r"2(/| of )3")
    (tmp_path / "go").touch()
    job.finished().expect(0)


def test_ctrl_c_ends_a_slow_start(cluster, tmp_path):
    slow_login(cluster, tmp_path)
    job = cluster.one_rank_each(3, "--start-timeout", 600).start("touch", "ran")
    job.until((tmp_path / "in").exists)
    job.send_signal(signal.SIGINT)
    job.finished().expect(130)
    (tmp_path / "go").touch()
    cluster.until_empty()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "name", "status"),
    [(["/run/own/true"], "/run/own/true", 127), (["-wdir", "/run/own", "true"], "/run/own", 125)],
)
def test_a_missing_program_or_directory_names_the_hosts_that_lack_it(cluster, words, name, status):
    for host in "head", "node01":
        cluster.change(host, "mkdir /run/own; cp /bin/true /run/own", "rm -r /run/own")
    result = cluster.one_rank_each(4, "--fanout", 2)(words)
    result.expect(status, name, "node[02-04]")


@pytest.mark.parametrize("host", [LEAF, INNER], ids=["leaf", "inner"])
def test_a_crashed_node_ends_the_job_at_once(cluster, host):
    job = cluster.one_rank_each(4, "--fanout", 2, "--heartbeat-timeout", 600).start(DETACH_AND_WAIT)
    job.until_ranks_report(4)
    cluster.cut(host)  # Or the order in which its processes die would show.
    cluster.crash(host)
    cluster.heal(host)
    assert job.finished(timeout=30).expect(125, host).stderr.startswith("pyrun:")


@pytest.mark.parametrize("host", [LEAF, INNER], ids=["leaf", "inner"])
def test_a_silently_cut_node_ends_the_job_and_its_ranks_die_too(cluster, host):
    job = cluster.one_rank_each(4, "--fanout", 2, "--heartbeat-timeout", 4).start(DETACH_AND_WAIT)
    job.until_ranks_report(4)
    cluster.cut(host)
    job.finished(timeout=19).expect(125, host)  # Sooner than the default would allow.
    cluster.pyrun.until_no_survivors()
    job.until(lambda: "python" not in str(cluster.processes()), "the daemons to leave")
    for each in {host, "node04"}:  # An sshd would wait for its lost connection for hours.
        cluster.crash(each)


def test_a_killed_daemon_ends_the_job_and_its_ranks_die_too(cluster):
    job = cluster.one_rank_each(4, "--fanout", 2).start(DETACH_AND_WAIT)
    shepherd = processes.parent(job.until_ranks_report(4)[2])
    os.kill(processes.parent(shepherd), signal.SIGKILL)
    job.finished().expect(125, INNER)
    cluster.until_empty()


def test_daemons_leave_when_the_head_crashes(cluster):
    job = cluster.one_rank_each(4, "--fanout", 2).start(DETACH_AND_WAIT)
    job.until_ranks_report(4)
    cluster.crash("head")
    cluster.until_empty()


def test_busy_cpus_and_a_stalled_reader_raise_no_false_alarm(cluster):
    program = python("""
        if not (child := os.fork()):
            while True: os.write(1, b"x" * 4095 + b"\\n")
        began = time.monotonic()
        while time.monotonic() < began + 7: pass
        open(f"done{rank}", "w").close()
        os.kill(child, signal.SIGKILL)
    """)
    reader, writer = os.pipe()
    pyrun = cluster.one_rank_each(2, "--fanout", 1, "--heartbeat-timeout", 3)
    job = pyrun.start(program, stdout=writer)
    os.close(writer)
    with open(reader, "rb") as output:
        job.until(lambda: len(list(pyrun.cwd.glob("done*"))) == 2 or not job.running)
        assert len(output.read()) > 0
    assert job.finished().expect(0).stderr == ""


def test_a_suspended_job_raises_no_false_alarm(cluster):
    pyrun = cluster.one_rank_each(2, "--heartbeat-timeout", 3)
    job = pyrun.start(python("report(); wait_for('go')"))
    job.until_ranks_report(2)
    job.send_signal(signal.SIGTSTP)
    job.until(lambda: processes.state(job.pid) == "T")
    pyrun.run("sleep", 5)  # Longer than the heartbeat timeout.
    (pyrun.cwd / "go").touch()
    job.send_signal(signal.SIGCONT)
    job.finished().expect(0)
