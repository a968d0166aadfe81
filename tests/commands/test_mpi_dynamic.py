"""Jobs that spawn others, and jobs that find each other by name, with either MPI library."""

import signal

import pytest

from support.mpi_checks import CHECKS, DYNAMIC, meet
from support.programs import python
from support.universes import name_server
from support.ways import ways

TWO_NODES = ["--launcher", "local", "-H", "a:2,b:2"]


def outcomes(result):
    return [line for line in result.stdout.splitlines() if "together" in line]


@pytest.mark.slow
def test_slots_come_back_when_children_end(pyrun, mpi):
    result = pyrun.ok(TWO_NODES, "-np", 1, mpi.compile(CHECKS), "spawn", 2, 3, env=DYNAMIC)
    assert outcomes(result) == ["4 together, total 30"] * 2
    pyrun.until_nothing_is_left()


@pytest.mark.slow
def test_spawn_multiple(pyrun, mpi):
    result = pyrun.ok("-np", 2, mpi.compile(CHECKS), "spawn-multiple", env=DYNAMIC)
    assert outcomes(result) == ["5 together, total 212"]


def test_open_mpi_knows_that_children_share_their_parents_node(pyrun, openmpi):
    result = pyrun.ok("-np", 1, openmpi.compile(CHECKS), "spawn", 1, 2, env=DYNAMIC)
    assert "near 3" in result.lines


def test_the_universe_is_as_large_as_its_slots(pyrun, mpi):
    assert pyrun.ok(TWO_NODES, "-np", 1, mpi.compile(CHECKS), "universe", env=DYNAMIC).lines == [
        "4"
    ]


@pytest.mark.slow
def test_mpi4py_futures_fills_the_universe_with_workers(pyrun, mpi, tmp_path):
    (tmp_path / "pool.py").write_text(
        "from mpi4py.futures import MPIPoolExecutor\n"
        "if __name__ == '__main__':\n"
        "    with MPIPoolExecutor() as pool:\n"
        "        print(pool.num_workers, list(pool.map(abs, [-1, -2, -3])))\n"
    )
    result = pyrun.ok("-H", "localhost:3", "-np", 1, mpi.python, "pool.py", env=DYNAMIC)
    assert result.stdout == "2 [1, 2, 3]\n"


def test_pyrun_waits_for_a_child_that_outlives_its_parent(pyrun, mpi, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/child.py").write_text(
        "import os, sys, time\n"
        "from mpi4py import MPI\n"
        "MPI.Comm.Get_parent().Disconnect()\n"
        "while os.path.exists(f'/proc/{sys.argv[1]}'): time.sleep(0.02)\n"
        "MPI.Finalize()\n"
        "print('alone')\n"
        "sys.exit(7)\n"
    )
    code = """
        from mpi4py import MPI
        info = MPI.Info.Create({"wdir": os.path.abspath("sub")})
        MPI.COMM_SELF.Spawn(sys.executable, ["child.py", str(os.getpid())], 1, info).Disconnect()
    """
    assert pyrun("-np", 1, python(code, mpi.python), env=DYNAMIC).expect(7).lines == ["alone"]


def test_a_spawn_that_fails_says_why_and_returns_an_error(pyrun, mpi):
    code = """
        from mpi4py import MPI
        try:
            MPI.COMM_SELF.Spawn("no-such-program")
        except MPI.Exception:
            say("refused")
    """
    result = pyrun("-np", 1, python(code, mpi.python), env=DYNAMIC)
    assert result.expect(0, "cannot spawn", "no-such-program").lines == ["refused"]


@ways("universe")
def test_two_jobs_of_a_universe_connect_by_name(pyrun, mpi):
    assert "2 together, total 101" in meet(pyrun, mpi.compile(CHECKS), DYNAMIC)


def test_two_mpich_runs_connect_through_a_name_server(pyrun, mpich):
    with name_server(pyrun) as flags:
        assert "2 together, total 101" in meet(pyrun.using(flags), mpich.compile(CHECKS), DYNAMIC)


def test_two_open_mpi_runs_are_told_that_they_need_one_universe(pyrun, openmpi):
    with name_server(pyrun) as flags:
        run = pyrun.using(flags, "-np", 1, openmpi.compile(CHECKS))
        server = run.start("serve", "ocean", env=DYNAMIC)
        server.until_output("published")
        for _ in range(2):  # The server is not harmed.
            result = run("visit", "ocean", env=DYNAMIC)
            assert result.status != 0
            result.expect(result.status, "cannot connect", "--universe NAME")
        server.send_signal(signal.SIGTERM)
        server.finished().expect(128 + signal.SIGTERM)
