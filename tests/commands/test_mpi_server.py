"""The PMIx server's process and port, and the shared memory of ranks that are killed."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from support import processes
from support.mpi_checks import CHECKS, QUICK, sum_of
from support.needs import need
from support.programs import REPORT_AND_WAIT
from support.waiting import until
from support.ways import ways

NOBODY = 65534


def servers(pyrun):
    return [pid for pid in pyrun.survivors() if "pmix.host" in " ".join(processes.argv(pid))]


def variable(pid, name):
    entries = (entry.decode().partition("=") for entry in processes.environ(pid))
    return next(value for key, _, value in entries if key == name)


def waiting_job(pyrun, mpi):
    job = pyrun.start("-np", 2, mpi.compile(CHECKS), "wait", env=QUICK)
    return job, job.until_ranks_report(2)


def shared_memory(pid):
    """The entries of /dev/shm that a process has mapped, or has mapped something in."""
    paths = (line.split(None, 5)[-1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    named = (Path(path) for path in paths if path.startswith("/dev/shm/") and Path(path).exists())
    return {Path(*path.parts[:4]) for path in named}


def test_a_job_that_does_not_connect_starts_no_server(pyrun):
    [pid, _] = pyrun.start("-np", 2, REPORT_AND_WAIT).until_ranks_report(2)
    assert servers(pyrun) == []
    assert not Path(variable(pid, "OMPI_MCA_btl_sm_backing_directory")).parent.exists()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank", "shepherd", "daemon"])
def test_no_shared_memory_outlives_a_kill(pyrun, mpi, victim):
    job, [rank, _] = waiting_job(pyrun, mpi)
    segments = shared_memory(rank)
    assert segments
    shepherd = processes.parent(rank)
    pids = {"rank": rank, "shepherd": shepherd, "daemon": processes.parent(shepherd)}
    os.kill(pids[victim], signal.SIGKILL)
    assert job.finished().status != 0
    pyrun.until_nothing_is_left()
    assert [path for path in segments if path.exists()] == []


def test_a_crash_of_libpmix_fails_its_own_job_and_no_other(pyrun, openmpi):
    name = f"pmix-{os.getpid()}"
    head = pyrun.spawn(Path(sys.executable).with_name("pyorted"), "start", name)
    head.finished().expect(0)
    try:
        inside = pyrun.using("--universe", name, "--oversubscribe")
        job, [rank, _] = waiting_job(inside, openmpi)
        segments, [server] = shared_memory(rank), servers(pyrun)
        os.kill(server, signal.SIGSEGV)
        job.finished().expect(125, "PMIx server", "SIGSEGV")
        until(lambda: not any(path.exists() for path in segments), "its segments to go")
        again = inside.ok("-np", 2, openmpi.compile(CHECKS), "allreduce", env=QUICK)
        assert again.stdout == sum_of(2)
    finally:
        pyrun.pyorted("stop", name).expect(0)


def test_a_library_can_be_named(pyrun, openmpi, tmp_path):
    job = ["-np", 2, openmpi.compile(CHECKS), "allreduce"]
    library = openmpi.prefix / "lib/openmpi/libpmix.so.2"
    assert pyrun.ok("--pmix-library", library, job, env=QUICK).stdout == sum_of(2)
    (wrong := tmp_path / "libpmix.so").write_text("no library")
    pyrun("--pmix-library", wrong, job, env=QUICK).expect(125, "cannot be loaded", "--pmix-library")


def test_libpmix_has_no_port_and_only_we_can_enter_its_folder(pyrun, openmpi):
    _, [rank, _] = waiting_job(pyrun, openmpi)
    [server] = servers(pyrun)
    held = {os.readlink(link) for link in Path(f"/proc/{server}/fd").iterdir()}
    table = Path("/proc/net/tcp").read_text().splitlines()[1:]
    assert held.isdisjoint(f"socket:[{line.split()[9]}]" for line in table)
    [folder] = shared_memory(rank)
    assert folder.stat().st_mode & 0o777 == 0o700


@ways("plain")
def test_another_users_connection_is_closed_and_starts_nothing(pyrun):
    need(os.geteuid() == 0, "only root can make a socket as another user")
    job = pyrun.start("-np", 1, REPORT_AND_WAIT)
    [pid] = job.until_ranks_report(1)
    port = int(variable(pid, "PMIX_SERVER_URI41").rpartition(":")[2])
    with socket.socket() as stranger:
        os.fchown(stranger.fileno(), NOBODY, NOBODY)
        stranger.settimeout(30)
        stranger.connect(("127.0.0.1", port))
        assert stranger.recv(1) == b""
    assert servers(pyrun) == []
    assert job.running
