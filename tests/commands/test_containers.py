"""Ranks inside an image whose MPI this machine lacks at that path, and ranks with other ids."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from pyrun.orted.wireup.pmi.port import MAX_WRONG_IDS
from support import images, processes
from support.images import apptainer, bwrap, checks, closing_runtime
from support.kept import kept
from support.mpi_checks import CHECKS, QUICK, eager_output, sum_of
from support.needs import need, need_program
from support.pmi2 import exchange_output, pmi2_checks
from support.programs import REPORT_AND_WAIT, python, script, shell
from support.ranks import rank_program
from support.ways import ways

NOBODY = 65534
REMAPPED = ["--unshare-user", "--uid", 1234, "--gid", 567]
CLOSING = python("import subprocess; sys.exit(subprocess.call(sys.argv[1:]))")


def variable(pid, name):
    entries = (entry.decode().partition("=") for entry in processes.environ(pid))
    return next(value for key, _, value in entries if key == name)


def copied_libraries(pyrun):
    """What the PMIx server has mapped that came out of an image."""
    [server] = [pid for pid in pyrun.survivors() if "pmix.host" in " ".join(processes.argv(pid))]
    maps = Path(f"/proc/{server}/maps").read_text()
    return set(map(Path, re.findall(r"/\S+/pyrun-libpmix-\S+", maps)))


@ways("plain", "universe")
def test_open_mpi_runs_on_the_images_own_libpmix(pyrun, openmpi):
    assert not os.path.exists("/opt/openmpi/lib")
    result = pyrun.ok("-np", 2, bwrap(), checks(openmpi), "allreduce", env=QUICK)
    assert (result.stdout, result.stderr) == (sum_of(2), "")


def test_the_server_needs_nothing_of_the_image_once_it_runs_and_leaves_no_copy(pyrun, openmpi):
    job = pyrun.start("-np", 2, bwrap(), checks(openmpi), "wait", env=QUICK)
    job.until_ranks_report(2)
    copies = copied_libraries(pyrun)
    assert {"libpmix.so.2", "libhwloc.so.15"} <= {path.name for path in copies}
    assert "libc.so.6" not in {path.name for path in copies}
    assert not any(path.parent.exists() for path in copies)


def test_an_image_with_a_newer_glibc_lends_that_to_the_server(pyrun, openmpi, tmp_path):
    root = shutil.copytree(images.image_folder(), tmp_path / "image", symlinks=True)
    [libc] = (path for path in root.rglob("libc.so.6") if not path.is_symlink())
    libc.write_bytes(libc.read_bytes().replace(b"release version 2.", b"release version 3."))
    job = pyrun.start("-np", 2, bwrap(root=root), checks(openmpi), "wait", env=QUICK)
    job.until_ranks_report(2)
    assert {"loader", "libc.so.6", "libm.so.6"} <= {path.name for path in copied_libraries(pyrun)}


def test_open_mpi_takes_ranks_with_other_ids_beside_those_with_ours(pyrun, openmpi):
    job = [checks(openmpi), "allreduce"]
    line = ["-np", 1, bwrap(*REMAPPED), job, ":", "-np", 1, bwrap(), job]
    assert pyrun.ok(line, env=QUICK).stdout == sum_of(2)


def test_a_named_library_serves_an_image(pyrun, openmpi):
    library = ["--pmix-library", openmpi.prefix / "lib/openmpi/libpmix.so.2"]
    result = pyrun.ok(library, "-np", 2, bwrap(), checks(openmpi), "allreduce", env=QUICK)
    assert result.stdout == sum_of(2)


@pytest.mark.parametrize(("size", "kind"), [(2, "terminal"), (1, "pipe")])
def test_ranks_in_an_image_get_a_terminal_so_that_a_crash_loses_no_line(pyrun, size, kind):
    program = ["/bin/sh", "-c", "[ -t 1 ] && echo terminal || echo pipe"]
    assert pyrun.ok("-np", size, bwrap(), program).lines == [kind] * size


def test_a_container_need_not_descend_from_its_rank_as_under_docker(pyrun, openmpi):
    [pid] = pyrun.start("-np", 1, REPORT_AND_WAIT).until_ranks_report(1)
    entries = (entry.decode().partition("=") for entry in processes.environ(pid))
    env = {name: value for name, _, value in entries if name.startswith(("PMIX_", "OMPI_"))}
    container = pyrun.spawn(bwrap("--die-with-parent"), checks(openmpi), "wait", env=env | QUICK)
    container.until_ranks_report(1)
    assert "libpmix.so.2" in {path.name for path in copied_libraries(pyrun)}


def test_an_image_whose_library_cannot_be_had_fails_with_the_reason(pyrun, openmpi, tmp_path):
    root = shutil.copytree(images.image_folder(), tmp_path / "image", symlinks=True)
    [libc] = (path for path in root.rglob("libc.so.6") if not path.is_symlink())
    libc.symlink_to(libc.rename(libc.with_name("ld-musl.so.1")).name)
    result = pyrun("-np", 1, bwrap(root=root), checks(openmpi), "allreduce", env=QUICK)
    result.expect(125, "of the ranks' container", "not built on glibc", "--pmix-library")


def test_the_rank_api_under_a_remapped_uid(pyrun):
    program = rank_program("say(os.getuid(), me.allgather(me.rank))")
    result = pyrun.ok("-np", 2, bwrap(*REMAPPED, root="/"), program)
    assert result.lines == ["1234 [0, 1]"] * 2


def test_a_rank_that_really_is_another_user_is_told_so(pyrun):
    need(os.geteuid() == 0, "only root can become another user")
    program = python(f"import pyrun.rank.joining as j; os.setuid({NOBODY}); j.init()")
    pyrun("-np", 1, program).expect(1, "runs as another user", "keep-id")


@pytest.mark.slow
def test_apptainer(pyrun, mpi):
    result = pyrun.ok("-np", 2, apptainer("--sharens"), checks(mpi), "eager", env=QUICK)
    assert (result.stdout, result.stderr) == (eager_output(2), "")


@pytest.mark.slow
def test_apptainer_with_an_image_that_only_its_user_namespace_can_read(pyrun, openmpi):
    result = pyrun("-np", 2, apptainer("--underlay"), checks(openmpi), "abort", env=QUICK)
    result.expect(42, "rank 1", "MPI_ABORT was invoked")


# PMI_PORT.


@pytest.mark.slow
@pytest.mark.parametrize("way", ["command", "script", "shell's script", "shell's string"])
def test_mpich_needs_no_flag_where_the_runtime_closes_descriptors(pyrun, mpich, tmp_path, way):
    runtime = closing_runtime(tmp_path)
    text = f'exec "{runtime[0]}" run "$@"'
    wrapper = script(tmp_path / "wrapper", text)
    words = {"command": runtime, "script": wrapper, "shell's script": ["sh", wrapper]}
    result = pyrun.ok("-np", 2, words.get(way, shell(text)), checks(mpich), "allreduce")
    assert result.stdout == sum_of(2)


@pytest.mark.parametrize(
    "text", ["# As under podman.", ": podman run --preserve-fds 5", ": docker run -e PMI_FD"]
)
def test_other_scripts_keep_the_descriptor(pyrun, tmp_path, text):
    wrapper = script(tmp_path / "wrapper", f"{text}\nenv | grep -Eo '^PMI_(FD|PORT|ID)'")
    assert pyrun.ok("-np", 1, wrapper).stdout == "PMI_FD\n"


def test_another_wrapper_that_closes_descriptors_is_told_of_the_flag(pyrun, mpich):
    job = ["-np", 2, CLOSING, mpich.compile(CHECKS)]
    assert "--pmi-port" in pyrun(job, "allreduce").stderr
    pyrun("--pmi-port", job, "abort").expect(42, "rank 1")


def test_pmi_2_by_the_port_one_program_after_another(pyrun):
    twice = shell('"$1" exchange && "$1" exchange', pmi2_checks())
    once = exchange_output([0, 1], "(vector,(0,2,1))")
    result = pyrun.ok("--pmi-port", "--launcher", "local", "-H", "a,b", "-np", 2, twice)
    assert result.lines == sorted(once * 2)


def introduce(pid, number=None, uid=None):
    """A connection to the port of the rank `pid`, and the answer to its first line."""
    host, _, port = variable(pid, "PMI_PORT").partition(":")
    assert host == "127.0.0.1"
    connection = socket.socket()
    if uid:
        os.fchown(connection.fileno(), uid, uid)
    connection.settimeout(30)
    connection.connect((host, int(port)))
    try:
        connection.sendall(f"cmd=initack pmiid={number or variable(pid, 'PMI_ID')}\n".encode())
        return connection, connection.recv(1000)
    except ConnectionError:
        return connection, b""


def answer_to(*arguments, **keywords):
    connection, answer = introduce(*arguments, **keywords)
    connection.close()
    return answer


def test_the_port_admits_only_our_user(pyrun):
    need(os.geteuid() == 0, "only root can make a socket as another user")
    [pid] = pyrun.start("--pmi-port", "-np", 1, REPORT_AND_WAIT).until_ranks_report(1)
    assert answer_to(pid, uid=NOBODY) == b""
    assert b"cmd=set rank=0\n" in answer_to(pid)


def test_a_rank_that_is_in_mpi_keeps_its_connection(pyrun):
    [pid] = pyrun.start("--pmi-port", "-np", 1, REPORT_AND_WAIT).until_ranks_report(1)
    first, _ = introduce(pid)
    with first:
        first.sendall(b"cmd=init pmi_version=1 pmi_subversion=1\n")
        assert b"rc=0" in first.recv(1000)
        assert answer_to(pid) == b""
        first.sendall(b"cmd=get_appnum\n")
        assert first.recv(1000) == b"cmd=appnum rc=0 appnum=0\n"


def test_wrong_ids_get_no_answer_and_a_run_of_them_ends_the_job(pyrun):
    job = pyrun.start("--pmi-port", "-np", 1, REPORT_AND_WAIT)
    [pid] = job.until_ranks_report(1)
    assert {answer_to(pid, "-1") for _ in range(MAX_WRONG_IDS)} == {b""}
    job.finished().expect(125, "PMI_ID")


# Hosts whose kernel tells less.

NO_SOCK_DIAG = """
#include <errno.h>
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
int socket(int family, int type, int protocol) {
    if (family == AF_NETLINK && protocol == NETLINK_SOCK_DIAG) return errno = EPROTONOSUPPORT, -1;
    return syscall(SYS_socket, family, type, protocol);
}
"""


@pytest.fixture
def no_sock_diag():
    def build(path):
        gcc = [need_program("gcc"), "-shared", "-fPIC", "-o", path, "-x", "c", "-"]
        subprocess.run(gcc, input=NO_SOCK_DIAG.encode(), check=True)

    return {"LD_PRELOAD": kept("no_sock_diag.so", NO_SOCK_DIAG, build)}


def test_open_mpi_runs_without_sock_diag(pyrun, openmpi, no_sock_diag):
    result = pyrun.ok("-np", 2, openmpi.compile(CHECKS), "allreduce", env=QUICK | no_sock_diag)
    assert result.stdout == sum_of(2)


def test_without_sock_diag_the_port_still_admits_only_our_user(pyrun, no_sock_diag):
    need(os.geteuid() == 0, "only root can make a socket as another user")
    job = pyrun.start("--pmi-port", "-np", 1, REPORT_AND_WAIT, env=no_sock_diag)
    [pid] = job.until_ranks_report(1)
    assert answer_to(pid, uid=NOBODY) == b""
    assert b"cmd=set rank=0\n" in answer_to(pid)


@pytest.mark.slow
def test_under_gvisor(pyrun, tmp_path):
    need(os.geteuid() == 0, "gVisor needs root")
    sandbox = [need_program("runsc"), f"--root={tmp_path}/runsc", "--ignore-cgroups"]
    inside = pyrun.under(sandbox, "--network=none", "do")
    job = shell('umask && exec "$1" exchange', pmi2_checks())
    line = "umask 027; " + pyrun.line("--pmi-port", "-np", 1, job)
    result = inside.run("sh", "-c", line, env={"TMPDIR": None})  # It works there as nobody.
    assert result.expect(0).lines == [*exchange_output([0], "(vector,(0,1,1))"), "0027"]
