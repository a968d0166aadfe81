"""Our user id and our network are not enough to get in, as a pod on the host's network has them."""

import os
import signal
import stat
import sys
import uuid
from pathlib import Path

import pytest

from support import processes
from support.mpi_checks import CHECKS, QUICK
from support.needs import need, need_program
from support.programs import REPORT_AND_WAIT, python, shell
from support.ranks import aio_program, rank_program
from support.runner import BIN
from support.universes import Universe, new_name, resident

# Sends some records to one socket, and prints the kinds of those that come back.
SEND = """
import sys
from pyrun.launcher.options.command_line import parse
from pyrun.protocol import admission, calls, client, local, rank
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError

channel = Channel(local.connect(*sys.argv[1:3]), "the daemon")
challenge = admission.Challenge(bytes(32))
submit = client.Submit(1, parse(["-np", "1", "touch", "intruded"], {"PATH": "/bin"}).spec)
abort = calls.Call(1, rank.Abort(9, "intruded"), 1, 0)
try:
    exec(sys.argv[3])
    while True:
        print(type(channel.receive()).__name__)
except DisconnectedError:
    print("closed")
"""
# Holds a universe's name, plays the head as well as it can, and prints what it is sent.
SQUAT = """
import sys
from pyrun.protocol import admission, local
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError

listener = local.listen("head", sys.argv[1])
print("listening", flush=True)
channel = Channel(listener.accept()[0], "the client")
try:
    while message := channel.receive():
        print(type(message).__name__)
        if sys.argv[2:]:
            real = Channel(local.connect("head", sys.argv[2]), "the head")
            real.send(message)
            channel.send(real.receive())
        else:
            channel.send(admission.Response(bytes(32), bytes(32)))
except DisconnectedError:
    pass
"""


@pytest.fixture
def pod(pyrun):
    """Runs commands in other mount and pid namespaces, with an empty configuration folder."""
    need(os.geteuid() == 0, "only root can make namespaces")
    folder = Path(pyrun.env["XDG_CONFIG_HOME"])
    folder.mkdir(exist_ok=True)
    unshare = need_program("unshare"), "--mount", "--pid", "--mount-proc", "--kill-child"
    return pyrun.under(unshare, shell('mount -t tmpfs none "$1"; shift; "$@"', folder))


@pytest.fixture
def newcomer(pyrun, tmp_path):
    """`pyrun` is now run by a user who never has. Gives the path that the secret will have."""
    (home := tmp_path / "home").mkdir()
    pyrun.env |= {"HOME": home, "XDG_CONFIG_HOME": None}
    return home / ".config/pyrun/secret"


def variable(pid, name):
    return dict(entry.decode().split("=", 1) for entry in processes.environ(pid))[name]


@pytest.mark.slow
def test_a_container_can_neither_submit_nor_look_nor_stop(pyrun, pod, tmp_path):
    with resident(pyrun) as universe:
        outsider = Universe(pod, universe.address)
        outsider.pyrun("-np", 1, "touch", "intruded").expect(125, "secret", "XDG_CONFIG_HOME")
        outsider.tool("ps").expect(125, "secret")
        outsider.tool("stop").expect(125, "secret")
        outsider.tool("stop", "--force").expect(125, "--force")
        universe.pyrun.ok("-np", 1, "true")
    assert not (tmp_path / "intruded").exists()


def test_a_container_that_is_given_the_secret_gets_in(pyrun, pod, tmp_path):
    given = {"XDG_CONFIG_HOME": tmp_path / "config"}
    pyrun.env |= given
    with resident(pyrun) as universe:
        assert pod.ok("--universe", universe.address, "-np", 1, "echo", "in").stdout == "in\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attempt", "answers"),
    [
        ("channel.send(submit)", []),
        ("channel.send(admission.Proof(b''), submit)", []),
        ("channel.send(challenge, submit)", ["Response"]),
        ("channel.send(challenge); channel.send(admission.Proof(channel.receive().proof))", []),
        ("channel.send(); channel.connection.send(b'\\x10' + bytes(20_000))", []),
    ],
    ids=["no challenge", "empty proof", "no proof", "the head's own proof", "a huge frame"],
)
def test_the_head_hangs_up_on_a_client_without_the_proof(pyrun, pod, tmp_path, attempt, answers):
    with resident(pyrun) as universe:
        result = pod.run(sys.executable, "-c", SEND, "head", universe.address, attempt, timeout=30)
        assert result.expect(0).stdout.split() == [*answers, "closed"]
        assert universe.json("ps")["jobs"] == []
    assert not (tmp_path / "intruded").exists()


@pytest.mark.parametrize("relays", [False, True], ids=["guesses", "asks another head"])
@pytest.mark.slow
def test_whoever_holds_a_name_first_is_sent_only_a_challenge(pyrun, pod, relays):
    name = new_name()
    with resident(pyrun) as real:
        squatter = pod.spawn(sys.executable, "-c", SQUAT, name, [real.address] * relays)
        squatter.until_output("listening")
        pyrun("--universe", name, "-np", 1, "true").expect(125, name, "secret")
        assert squatter.finished().expect(0).stdout.split() == ["listening", "Challenge"]


@pytest.mark.parametrize(
    "first", ["", "admission.Password(''), ", "admission.Password('0' * 32), "]
)
def test_the_rank_api_needs_the_password(pyrun, pod, tmp_path, first):
    job = pyrun.start("-np", 1, rank_program("report(); wait_for('go'); me.barrier()"))
    [pid] = job.until_ranks_report(1)
    name = variable(pid, "PYRUN_RANK_SOCKET").split(".")[0]
    result = pod.run(sys.executable, "-c", SEND, "node", name, f"channel.send({first}abort)")
    assert result.expect(0).stdout == "closed\n"
    (tmp_path / "go").touch()
    job.finished().expect(0)


@pytest.mark.parametrize(("password", "heard"), [("", True), ("0" * 32, False)])
def test_a_notice_of_failure_needs_the_password(pyrun, password, heard):
    program = python(f"""
        import socket
        _, name, password = os.environ["PYRUN_RANK_SOCKET"].split(".")
        notice = f"{{{password!r} or password}} 1 0 exception 3 {{time.time()}}\\n"
        notice += "python\\0ForgedError"
        line = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        line.sendto(notice.encode(), f"\\0pyrun/{{os.geteuid()}}/notices/{{name}}")
        os._exit(3)
    """)
    assert ("ForgedError" in pyrun("-np", 1, program).expect(3).stderr) == heard


def test_the_password_is_in_no_sockets_name(pyrun):
    [pid] = pyrun.start("-np", 1, REPORT_AND_WAIT).until_ranks_report(1)
    table = Path("/proc/net/unix").read_text(errors="replace")
    parts = variable(pid, "PYRUN_RANK_SOCKET").split(".")
    assert [part in table for part in parts] == [True, True, False]


@pytest.mark.parametrize(
    "program",
    [rank_program("me.barrier(); say('in')"), aio_program("await me.barrier(); say('in')")],
)
def test_ranks_in_containers_need_none_of_the_users_files(pyrun, pod, program):
    assert pyrun.ok("-np", 2, pod.prefix, program).lines == ["in", "in"]


def test_pmix_needs_the_jobs_name(pyrun, pod):
    job = pyrun.start("-np", 1, REPORT_AND_WAIT)
    [pid] = job.until_ranks_report(1)
    port = variable(pid, "PMIX_SERVER_URI41").rpartition(":")[2]
    knock = f"""if True:
        import socket
        connection = socket.create_connection(("127.0.0.1", {port}))
        connection.send(b"pyrun-{uuid.uuid4().hex}-0@1\\0")
        print(connection.recv(1))
    """
    assert pod.run(sys.executable, "-c", knock).expect(0).stdout == "b''\n"
    assert not any("pmix.host" in " ".join(processes.argv(pid)) for pid in pyrun.survivors())
    assert job.running


def test_shared_memory_shows_neither_libpmixs_socket_nor_the_jobs_name(pyrun, openmpi):
    job = pyrun.start("-np", 2, openmpi.compile(CHECKS), "wait", env=QUICK)
    [pid, _] = job.until_ranks_report(2)
    found = list(Path(variable(pid, "OMPI_MCA_btl_sm_backing_directory")).parent.rglob("*"))
    assert found
    name = variable(pid, "PMIX_NAMESPACE")
    assert [path for path in found if path.is_socket() or name in str(path)] == []


@pytest.mark.parametrize("home", [None, "", "missing", "/proc"])
def test_a_job_needs_no_home(pyrun, tmp_path, home):
    env = {"HOME": tmp_path / home if home else home, "XDG_CONFIG_HOME": None}
    result = pyrun.ok("-np", 2, rank_program("me.barrier(); say(rank)"), env=env)
    assert (result.lines, result.stderr) == (["0", "1"], "")
    assert not (tmp_path / "missing").exists()


def test_a_job_without_a_home_admits_no_tool_and_runs_on(pyrun, tmp_path):
    env = {"HOME": tmp_path / "missing", "XDG_CONFIG_HOME": None}
    job = pyrun.start("-np", 1, python("report(); wait_for('go')"), env=env)
    job.until_ranks_report(1)
    pyrun.pyorted("status", job.process.pid).expect(125, "secret")
    pyrun.pyorted("status", job.process.pid, env=env).expect(125, "missing", "XDG_CONFIG_HOME")
    (tmp_path / "go").touch()
    assert job.finished().expect(0).stderr == ""


@pytest.mark.slow
def test_a_universe_without_a_home_needs_a_contact_file(pyrun, tmp_path):
    pyrun.env |= {"HOME": tmp_path / "missing", "XDG_CONFIG_HOME": None}
    pyrun.pyorted("start", name := new_name()).expect(125, "missing", "XDG_CONFIG_HOME")
    pyrun.pyorted("start", name, "--contact-file", "contact").expect(0)
    try:
        pyrun.ok("--universe", "./contact", "-np", 1, "true")
    finally:
        pyrun.pyorted("stop", "./contact").expect(0)


def test_the_secret_is_made_once_however_many_need_it_first(pyrun, newcomer):
    job = pyrun.start("-np", 1, REPORT_AND_WAIT)
    job.until_ranks_report(1)
    assert not newcomer.parent.exists()
    tools = [pyrun.spawn(BIN / "pyorted", "status", job.process.pid) for _ in range(6)]
    for tool in tools:
        tool.finished().expect(0)
    assert list(newcomer.parent.iterdir()) == [newcomer]
    assert [stat.S_IMODE(each.stat().st_mode) for each in (newcomer, newcomer.parent)] == [
        0o600,
        0o700,
    ]


@pytest.mark.slow
def test_a_universe_is_reached_from_another_login_and_leaves_nothing_after_a_crash(pyrun, tmp_path):
    (long := tmp_path / ("x" * 200)).mkdir()
    name, cron = new_name(), {"TMPDIR": long, "XDG_RUNTIME_DIR": long}
    for _ in range(2):
        pyrun.pyorted("start", name, env=cron).expect(0)
        universe = Universe(pyrun, name)
        universe.pyrun.ok("-np", 1, "true", env={"XDG_RUNTIME_DIR": None})
        os.kill(universe.json("status")["pid"], signal.SIGKILL)
        pyrun.until_nothing_is_left()
        assert list(long.iterdir()) == []


def test_a_universe_whose_secret_was_deleted_can_still_be_ended(pyrun, newcomer):
    with resident(pyrun) as universe:
        newcomer.unlink()
        universe.tool("stop").expect(125, str(newcomer), "--force")
        universe.tool("stop", "--force").expect(0)
    pyrun.until_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "mode", "facts"),
    [
        (f"pyrun-secret 1 {'ab' * 32}\n", 0o644, ["Other users", "Delete"]),
        ("pyrun-secret 2 something else\n", 0o600, ["version 2", "Upgrade"]),
        ("pyrun-secret 1 abab\n", 0o600, ["damaged", "Delete"]),
        ("", 0o600, ["damaged", "Delete"]),
    ],
)
def test_a_secret_that_cannot_be_used_is_named(pyrun, newcomer, text, mode, facts):
    newcomer.parent.mkdir(parents=True)
    newcomer.write_text(text)
    newcomer.chmod(mode)
    pyrun.pyorted("start", new_name()).expect(125, str(newcomer), *facts)
    pyrun.ok("-np", 1, "true")
