"""Our daemons on the test cluster admit nobody without the key, and keep it to themselves."""

import base64
import sys

import pytest

from support import processes
from support.programs import REPORT_AND_WAIT, python, script

# Connects to the one address it is given, in each wrong way, and then holds idle connections.
STRANGER = """
import random, socket, ssl, struct, sys, time
from pyrun.protocol import frames, tls
from pyrun.protocol.hello import Hello
from pyrun.protocol.membership import Join, Shutdown

def connect():
    return socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=30)

def answer(data, context=None):
    try:
        with context.wrap_socket(connect()) if context else connect() as connection:
            connection.sendall(data)
            return connection.recv(100)
    except (ConnectionError, ssl.SSLError):
        return b""

polite = b"".join(b"".join(frames.encode(each)) for each in (Hello(), Join("node03"), Shutdown()))
oversized = struct.pack("!II", 2**32 - 1, 2**32 - 1) + bytes(1 << 20)
for data in polite, oversized, random.Random(4).randbytes(1 << 16), b"GET / HTTP/1.0\\r\\n\\r\\n":
    assert answer(data)[:1] in (b"", b"\\x15")  # Nothing, or a TLS alert.
for context in ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), tls.context(tls.make_key(), server=False):
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    assert answer(polite, context) == b""
idle = [connect() for _ in range(200)]
print("turned away", flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("host", ["head", "node01"])
def test_garbage_wrong_keys_and_idle_connections_do_not_disturb_a_launch(cluster, tmp_path, host):
    # The daemon under test still waits for its child, which must get in past the idle connections.
    child = "node01" if host == "head" else "node02"
    cluster.write(child, "bashrc", f"until [ -e {tmp_path}/go ]; do sleep 0.1; done")
    job = cluster.one_rank_each(2, "--fanout", 1).start("hostname")
    port = job.until(lambda: cluster.listening(host), "a port")[0][1]
    outside = cluster.pyrun.under(cluster.enter("node04"))
    stranger = outside.spawn(sys.executable, "-c", STRANGER, cluster.address(host), port)
    stranger.until_output("turned away")
    (tmp_path / "go").touch()
    result = job.finished().expect(0)
    assert (result.lines, result.stderr) == (["node01", "node02"], "")


def test_a_job_on_one_host_opens_no_port(cluster):
    cluster.pyrun.start("-np", 1, REPORT_AND_WAIT).until_ranks_report(1)
    assert cluster.listening("head") == []


@pytest.mark.parametrize("launcher", ["ssh", "slurm"])
def test_the_key_travels_on_stdin_and_is_in_no_argv_or_environment(slurm, tmp_path, launcher):
    tap = script(tmp_path / "python", f'tee -a {tmp_path}/stdin | {sys.executable} "$@"')
    pyrun = slurm.pyrun.under("salloc", "-N2").using("--launcher", launcher, "--fanout", 1)
    job = pyrun.start("--remote-python", tap, python("report(); wait_for('go')"))
    job.until_ranks_report(2)
    sent = (tmp_path / "stdin").read_bytes().replace(b"\\n", b"\n")
    secret = sent.partition(b"PRIVATE KEY-----\n")[2].splitlines()[1]
    assert len(base64.b64decode(secret)) == 48
    for _, pid, command in slurm.processes():
        assert secret not in b"".join([command.encode(), *processes.environ(pid)]), command
    (tmp_path / "go").touch()
    job.finished().expect(0)


def test_another_user_is_turned_away_from_our_unix_sockets(cluster):
    cluster.pyrun.start("-np", 1, REPORT_AND_WAIT).until_ranks_report(1)
    # The head of the test cluster has its own table of sockets, with this job's alone in it.
    other_user = """
import os, socket
rows = [line.split() for line in open("/proc/net/unix") if "@pyrun/" in line]
names = {row[-1] for row in rows if int(row[4]) == socket.SOCK_STREAM}
os.setuid(65534)
for name in names:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\\0" + name[1:])
        print(connection.recv(100))
"""
    assert set(cluster.run("head", sys.executable, "-c", other_user).split()) == {"b''"}
