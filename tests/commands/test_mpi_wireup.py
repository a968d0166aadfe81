"""The same command starts the programs of either MPI library, and ends them well."""

import pytest

from support.mpi_checks import CHECKS, OVER_LIBFABRIC, QUICK, eager_output, sum_of
from support.programs import EXAMPLES, python, send_modes_output, shell
from support.ways import every_way


@every_way
def test_open_mpi_runs_the_four_send_modes(pyrun, openmpi):
    result = pyrun.ok("-np", 3, openmpi.compile(EXAMPLES / "send_modes.c"), env=QUICK)
    assert (result.stdout, result.stderr) == (send_modes_output(3), "")
    pyrun.until_nothing_is_left()


def test_open_mpi_needs_no_settings_with_mpi4py(pyrun, openmpi):
    result = pyrun.ok("-np", 2, openmpi.python, EXAMPLES / "send_modes.py")
    assert (result.stdout, result.stderr) == (send_modes_output(2), "")


@pytest.mark.parametrize(
    "layout",
    [[], ["-H", "a:1,b:3,c:1"], ["-H", "w.1.lab:3,w.2.lab:2", "--map-by", "node"]],
    ids=["one node", "uneven", "cyclic"],
)
def test_an_allreduce_and_who_shares_a_node(pyrun, mpi, layout):
    flags = ["--launcher", "local", *layout] if layout else []
    assert pyrun.ok(flags, "-np", 5, mpi.compile(CHECKS), "allreduce", env=QUICK).stdout == sum_of(
        5
    )


def test_messages_around_the_eager_limits(pyrun, mpi):
    assert pyrun.ok("-np", 2, mpi.compile(CHECKS), "eager", env=QUICK).stdout == eager_output(2)


def test_mpich_over_libfabric(pyrun, mpich):
    flags = ["--launcher", "local", "-H", "a,b", "-np", 2]
    result = pyrun.ok(flags, mpich.compile(CHECKS), "eager", env=OVER_LIBFABRIC)
    assert result.stdout == eager_output(2)


@pytest.mark.slow
def test_sessions(pyrun, mpi):
    flags = ["--launcher", "local", "-H", "a:2,b:1"]
    assert pyrun.ok(flags, mpi.compile(CHECKS), "session", env=QUICK).stdout == sum_of(3)


def test_open_mpi_fetches_data_on_demand(pyrun, openmpi):
    lazy = ["--mca", "pmix_base_async_modex", 1, "--mca", "pmix_base_collect_data", 0]
    flags = ["--launcher", "local", "-H", "a:2,b:1", lazy]
    assert pyrun.ok(flags, openmpi.compile(CHECKS), "allreduce", env=QUICK).stdout == sum_of(3)


def test_open_mpi_knows_its_apps(pyrun, openmpi):
    code = """
        from mpi4py import MPI
        say(MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.Get_attr(MPI.APPNUM)))
    """
    program = python(code, openmpi.python)
    result = pyrun.ok("-np", 1, program, ":", "-np", 2, program, env=QUICK)
    assert result.lines == ["[0, 1, 1]"] * 3


def test_open_mpi_knows_where_bound_ranks_are(pyrun, openmpi):
    code = """
        from mpi4py import MPI
        same_core = 2  # OMPI_COMM_TYPE_CORE
        say(MPI.COMM_WORLD.Split_type(same_core).size, *sorted(os.sched_getaffinity(0)))
    """
    flags = ["-np", 3, "--map-by", "core:OVERSUBSCRIBE", "--bind-to", "core:overload-allowed"]
    lines = pyrun.ok(flags, python(code, openmpi.python), env=QUICK).lines
    assert [int(line.split()[0]) for line in lines] == [lines.count(line) for line in lines]


def test_a_script_may_run_one_mpi_program_after_another(pyrun, mpi):
    twice = shell('"$1" allreduce && "$1" allreduce', mpi.compile(CHECKS))
    assert pyrun.ok("-np", 2, twice, env=QUICK).stdout == sum_of(2) * 2


def test_open_mpis_abort_ends_the_job_with_its_code_and_its_own_words(pyrun, openmpi):
    result = pyrun("-np", 3, openmpi.compile(CHECKS), "abort", env=QUICK)
    result.expect(42, "rank 2", "MPI_ABORT was invoked")


def test_an_open_mpi_rank_that_does_not_finalize_fails_the_job(pyrun, openmpi):
    pyrun("-np", 2, openmpi.compile(CHECKS), "exit", env=QUICK).expect(1, "rank 1", "MPI_Finalize")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--launcher", "local", "-H", "a,b"]], ids=["one", "two"])
def test_a_rank_that_exits_while_others_wait_in_mpi_init_fails_the_job(pyrun, mpi, flags):
    program = shell('[ "$PYRUN_RANK" = 1 ] || exec "$1" allreduce', mpi.compile(CHECKS))
    pyrun(flags, "-np", 2, program, env=QUICK).expect(1, "rank 1", "wait")


def test_a_rank_that_talks_nonsense_on_pmi_fd_fails_its_job(pyrun):
    pyrun("-np", 1, shell('echo hello >&"$PMI_FD"; sleep 600')).expect(125, "not a PMI request")


def test_an_abort_with_an_error_stack_gives_its_own_status(pyrun):
    lines = "cmd=abort exitcode=876242694 message=Invalid rank, error stack:\nf(1): count=1 failed"
    result = pyrun("-np", 1, shell('echo "$1" >&"$PMI_FD"; sleep 600', lines))
    result.expect(6, "aborted the job with status 6", "Invalid rank")
    assert "error stack" not in result.stderr
