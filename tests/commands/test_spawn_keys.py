"""The info keys by which MPI_Comm_spawn says where its children go."""

import os
import signal

import pytest

from support.mpi_checks import DYNAMIC
from support.programs import shell
from support.spawning import spawner
from support.ways import ways

TWO_NODES = ["--launcher", "local", "-H", "ash:4,birch:4"]


@pytest.fixture
def spawn(pyrun, tmp_path):
    def spawn(mpi, flags, *spawns, env=DYNAMIC):
        return pyrun.ok(flags, "-n", 1, spawner(mpi, tmp_path, *spawns), env=env)

    return spawn


@pytest.mark.slow
def test_a_host_file_gives_the_hosts_their_order_and_counts(spawn, mpi, tmp_path):
    (tmp_path / "h").write_bytes(b"\xef\xbb\xbfbirch:2\r\nash:1\r\n")
    spawns = (3, {"hostfile": "h"}), (1, {"hostfile": "h", "host": "ash"})
    assert spawn(mpi, TWO_NODES, *spawns).stdout == "birch birch ash\nash\n"


@pytest.mark.slow
def test_the_counts_in_host_are_obeyed(spawn, mpi):
    assert spawn(mpi, TWO_NODES, (3, {"host": "birch:1,ash:2"})).stdout == "birch ash ash\n"


@pytest.mark.slow
def test_mpich_is_dealt_round_the_hosts_which_may_be_new(spawn, mpich, tmp_path):
    (tmp_path / "h").write_text("cedar\nash\n")
    assert spawn(mpich, TWO_NODES, (3, {"hostfile": "h"})).stdout == "cedar ash cedar\n"


def test_open_mpi_is_told_how_to_add_a_host(spawn, openmpi):
    result = spawn(openmpi, TWO_NODES, (1, {"host": "cedar"}))
    assert result.expect(0, "names cedar", "add-host").stdout == "refused\n"


@pytest.mark.slow
@pytest.mark.parametrize("first", [["-H", "ash:2"], []], ids=["from a tree", "from one host"])
def test_the_universe_grows(pyrun, spawn, mpi, tmp_path, first):
    (tmp_path / "h").write_text("cedar slots=2\nbirch slots=1\n")
    spawns = (1, {"add-host": "birch"}), (3, {"add-hostfile": "h"}), (1, {"host": "birch"})
    result = spawn(mpi, ["--launcher", "local", *first], *spawns)
    assert result.stdout == "birch\ncedar cedar birch\nbirch\n"
    pyrun.until_nothing_is_left()


def test_adding_the_jobs_own_host_starts_no_daemon(spawn, mpi):
    result = spawn(mpi, ["--ssh-command", "false"], (1, {"add-host": "localhost"}))
    assert result.lines == [os.uname().nodename]


def test_a_daemon_that_does_not_start_fails_only_the_spawn(spawn, openmpi):
    flags = ["--ssh-command", "false", "--interface", "lo"]
    result = spawn(openmpi, flags, (1, {"add-host": "kim@ash"}), (1, {}))
    result.expect(0, "cannot spawn", "No daemon started on ash")
    assert result.stdout == f"refused\n{os.uname().nodename}\n"


def test_a_job_restarts_without_the_hosts_that_it_added(pyrun, openmpi, tmp_path):
    program = spawner(openmpi, tmp_path, (1, {"add-host": "birch"}))
    script = 'echo of $OMPI_UNIVERSE_SIZE; "$@"; test $PYRUN_RESTART_COUNT = 1'
    flags = ["--launcher", "local", "-H", "ash:2", "-n", 1, "--max-restarts", 1]
    assert pyrun.ok(flags, shell(script), program, env=DYNAMIC).stdout == "of 2\nbirch\n" * 2


@ways("universe")
def test_a_resident_universe_does_not_grow(spawn, openmpi):
    result = spawn(openmpi, [], (1, {"add-host": "127.0.0.1"}), (1, {"add-host": "birch"}))
    result.expect(0, "cannot add birch", "pyorted serve --join")
    assert result.stdout == f"{os.uname().nodename}\nrefused\n"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"hostfile": "absent"}, "/absent' cannot be read"),
        ({"host": "ash:many"}, "The info key host"),
        ({"bind_to": "mast"}, "bind_to 'mast'"),
    ],
)
def test_a_bad_value_is_named(spawn, openmpi, keys, cause):
    assert spawn(openmpi, [], (1, keys)).expect(0, cause).stdout == "refused\n"


def test_a_host_file_that_hangs_does_not_hold_up_the_head(pyrun, openmpi, tmp_path):
    os.mkfifo(tmp_path / "h")
    program = spawner(openmpi, tmp_path, (1, {"hostfile": "h"}))
    job = pyrun.start("-n", 1, program, env=DYNAMIC)
    with open(tmp_path / "h", "w"):  # Returns once the head is reading.
        job.send_signal(signal.SIGTERM)
        job.finished().expect(143)


@pytest.mark.slow
def test_mapping_keys_are_obeyed(spawn, mpi):
    spawns = (3, {"map_by": "node"}), (2, {"npernode": "1"})
    assert spawn(mpi, TWO_NODES, *spawns).stdout == "ash birch ash\nash birch\n"


def test_children_are_bound(spawn, mpi):
    result = spawn(mpi, [], (1, {"bind_to": "hwthread"}), env=DYNAMIC | {"SHOW_CPUS": 1})
    assert result.lines == [f"{os.uname().nodename}/1"]


def test_a_key_that_has_no_effect_is_named_once(spawn, mpi):
    result = spawn(mpi, [], *[(1, {"ompi_prefix": "/opt/mpi"})] * 2)
    assert result.stderr.count("The info key ompi_prefix") == 1
    assert "refused" not in result.stdout
