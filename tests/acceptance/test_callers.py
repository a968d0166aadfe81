"""Tools that call mpiexec or mpirun by name, and get pyrun through `pyorted links`.

Their environment has MPICH's own mpiexec too, so each rank shows who started it.
"""

from textwrap import dedent

import pytest

PACKAGES = "mpich", "mpi4py", "mpi-pytest", "executorlib", "ipyparallel", "parsl"
WHO = """
def who():
    import os
    from mpi4py import MPI
    return int(os.environ["PYRUN_RANK"]), MPI.COMM_WORLD.allreduce(1)
"""
PARSL = """
import parsl
from parsl.executors import HighThroughputExecutor, MPIExecutor
from parsl.launchers import MpiExecLauncher, MpiRunLauncher, SimpleLauncher
from parsl.providers import LocalProvider
"""


@pytest.fixture
def call(pyrun, environment, tmp_path):
    """Runs a script with the links first on the PATH."""
    tools = environment("callers", *PACKAGES) / "bin"
    pyrun.pyorted("links", "links").expect(0)
    settings = {"PATH": f"{tmp_path}/links:{tools}:{pyrun.env['PATH']}", "HOME": tmp_path}

    def call(*parts, through=(), status=0, env=None):
        (tmp_path / "script.py").write_text("".join(map(dedent, (WHO, *parts))))
        result = pyrun.run(tools / "python", through, "script.py", env=settings | (env or {}))
        return result.expect(status).stdout

    return call


def test_mpi_pytest_hears_of_success_and_of_one_ranks_failure(call):
    script = """
        import pytest

        @pytest.mark.parallel(3)
        def test_together():
            assert who()[1] == 3

        @pytest.mark.parallel(2)
        def test_rank_1_fails():
            assert who()[0] == 0
    """
    output = call(script, through=["-m", "pytest"], status=1)
    assert "FAILED script.py::test_rank_1_fails" in output
    assert "1 failed, 1 passed" in output.splitlines()[-1]


def test_executorlib(call):
    script = """
        from executorlib import SingleNodeExecutor

        with SingleNodeExecutor(max_cores=2, hostname_localhost=True) as executor:
            print(executor.submit(who, resource_dict={"cores": 2}).result())
    """
    assert call(script) == "[(0, 2), (1, 2)]\n"


def test_ipyparallel(call):
    script = """
        import ipyparallel

        with ipyparallel.Cluster(engines="mpi", n=2) as client:
            print(client[:].apply_sync(who))
    """
    assert "[(0, 2), (1, 2)]" in call(script)


@pytest.mark.parametrize("launcher", ["MpiRunLauncher", "MpiExecLauncher"])
def test_parsl_starts_its_workers(call, launcher):
    script = f"""
        provider = LocalProvider(launcher={launcher}(), nodes_per_block=2)
        executor = HighThroughputExecutor(
            address="127.0.0.1", provider=provider, max_workers_per_node=1
        )

        @parsl.python_app
        def meet():
            import glob, os, time
            open("here." + os.environ["PYRUN_RANK"], "w").close()
            while len(glob.glob("here.*")) < 2:
                time.sleep(0.05)
            return os.environ["PYRUN_RANK"]

        with parsl.load(parsl.Config([executor])):
            print(sorted(future.result() for future in [meet(), meet()]))
    """
    assert call(PARSL, script) == "['0', '1']\n"


def test_parsl_runs_an_mpi_app(call, tmp_path):
    (tmp_path / "nodes").write_text("localhost\n")
    (tmp_path / "app.py").write_text(f"{WHO}print(who())")
    script = """
        provider = LocalProvider(launcher=SimpleLauncher())
        executor = MPIExecutor(address="127.0.0.1", provider=provider, max_workers_per_block=1)

        @parsl.bash_app
        def solve(parsl_resource_specification, stdout="out", stderr="errors"):
            return "$PARSL_MPI_PREFIX python app.py"

        with parsl.load(parsl.Config([executor])):
            solve(parsl_resource_specification={"num_nodes": 1, "ranks_per_node": 2}).result()
    """
    call(PARSL, script, env={"PBS_NODEFILE": tmp_path / "nodes", "PBS_JOBID": "1.server"})
    assert sorted((tmp_path / "out").read_text().splitlines()) == ["(0, 2)", "(1, 2)"]
