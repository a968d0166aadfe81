"""An exported MASTER_PORT and MASTER_ADDR are obeyed where they can work."""

import socket

import pytest

from support.programs import python, shell

SHOW = shell("echo $MASTER_ADDR $MASTER_PORT")
SERVE = python("""
import os, socket
with socket.create_server(("", int(os.environ["MASTER_PORT"]))) as server:
    with socket.create_connection(("127.0.0.1", server.getsockname()[1])):
        server.accept()[0].close()  # The side that closes first lingers.
print(os.environ["MASTER_PORT"])
""")


@pytest.fixture
def port():
    """Held as pyrun holds its own, so that the kernel gives it to no other test."""
    with socket.socket() as holder:
        holder.bind(("", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


def test_both_are_obeyed_on_an_mpirun_line_and_not_on_torchruns(pyrun, port):
    env = {"MASTER_PORT": port, "MASTER_ADDR": "127.0.0.9"}
    done = pyrun.ok("-np", 2, SHOW, env=env)
    assert (done.lines, done.stderr) == ([f"127.0.0.9 {port}"] * 2, "")
    done = pyrun.ok("--nproc-per-node", 1, "--no-python", SHOW, env=env)
    assert {"127.0.0.9", str(port)}.isdisjoint(done.stdout.split())


def test_one_run_after_another_gets_the_same_port(pyrun, port):
    for _ in range(2):
        assert pyrun.ok("-np", 1, SERVE, env={"MASTER_PORT": port}).lines == [str(port)]


def test_a_port_that_another_job_has_is_replaced_though_nobody_listens_yet(pyrun, port):
    env = {"MASTER_PORT": port}
    first = pyrun.start("-np", 1, shell("echo $MASTER_PORT; exec sleep 600"), env=env)
    first.until_output(str(port))
    second = pyrun("-np", 1, SERVE, env=env)
    second.expect(0, f"MASTER_PORT='{port}' is not a free port", f"get {second.lines[0]}")
    assert second.lines != [str(port)]
    first.process.terminate()
    first.finished()


def test_a_port_in_use_is_replaced_unless_it_is_insisted_on(pyrun):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        pyrun("-np", 1, SERVE, env={"MASTER_PORT": port}).expect(0, "--master-port")
        done = pyrun.ok("-np", 1, "-x", "MASTER_PORT", SHOW, env={"MASTER_PORT": port})
        assert (done.stdout, done.stderr) == (f"127.0.0.1 {port}\n", "")


def test_values_that_cannot_work_are_replaced(pyrun):
    done = pyrun("-np", 1, SHOW, env={"MASTER_PORT": "99999", "MASTER_ADDR": "192.0.2.1"})
    done.expect(0, "MASTER_PORT='99999'", "MASTER_ADDR='192.0.2.1'", "--master-addr")
    address, port = done.stdout.split()
    assert address == "127.0.0.1" and 0 < int(port) < 65536
