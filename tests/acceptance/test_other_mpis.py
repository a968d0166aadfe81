"""The MPI libraries that CI does without: Debian's Open MPI 4.1 and MPICH 4, and Intel MPI.

Debian's are in the packages openmpi-bin, libopenmpi-dev, mpich and libmpich-dev.
"""

import subprocess
from pathlib import Path

import pytest

from support.images import bwrap
from support.mpi_checks import CHECKS, eager_output, meet, sum_of
from support.needs import need_program
from support.programs import EXAMPLES, send_modes_output, shell
from support.universes import name_server, resident

LIBRARIES = ["debian-openmpi", "debian-mpich", "intel"]
INTEL = "intel", "impi-rt", "impi-devel"
# Intel MPI can open a port only with this, under its own launcher too.
SETTINGS = {"I_MPI_FABRICS": "shm:ofi"}
THREE_HOSTS = ["-H", "node01:2,node02:2,node03:2"]


@pytest.fixture(scope="module", params=LIBRARIES)
def library(request):
    return request.param


@pytest.fixture(scope="module")
def build(library, environment, tmp_path_factory):
    """Compiles a C file with the library."""
    if library == "intel":
        prefix = environment(*INTEL)
        compiler, lib = need_program("gcc"), prefix / "lib"
        flags = [f"-I{prefix}/include", f"-L{lib}", "-lmpi", f"-Wl,-rpath,{lib}"]
    else:
        compiler, flags = need_program(library.replace("debian-", "mpicc.")), []
    folder = tmp_path_factory.mktemp(library)

    def build(source):
        if not (program := folder / source.stem).exists():
            subprocess.run([compiler, "-o", program, source, *flags], check=True)
        return program

    return build


@pytest.fixture(scope="module")
def fabric(library, environment):
    """Flags by which Intel MPI finds the libfabric of its wheel, as its own launcher needs too."""
    return ["-x", f"LD_LIBRARY_PATH={environment(*INTEL)}/lib"] if library == "intel" else []


def test_the_four_send_modes(pyrun, build):
    result = pyrun.ok("-np", 3, build(EXAMPLES / "send_modes.c"))
    assert (result.stdout, result.stderr) == (send_modes_output(3), "")


def test_messages_around_the_eager_limits(pyrun, build):
    assert pyrun.ok("-np", 2, build(CHECKS), "eager").stdout == eager_output(2)


@pytest.mark.parametrize(("how", "status"), [("abort", 42), ("exit", 1)])
def test_a_failure_is_named_and_leaves_no_shared_memory(pyrun, build, how, status):
    before = segments()
    pyrun("-np", 3, build(CHECKS), how).expect(status, "rank 2")
    pyrun.until_nothing_is_left()
    assert segments() <= before


def test_a_rank_that_never_reaches_mpi_init_fails_the_job_and_leaves_nothing(pyrun, build):
    before = segments()
    program = shell('[ "$PYRUN_RANK" = 1 ] && exec sleep 1; exec "$1" allreduce', build(CHECKS))
    pyrun("-np", 2, program).expect(1, "rank 1", "wait")
    assert segments() <= before


def segments():
    starts = ("Intel_MPI_", "mpich_shar_", "vader_")
    return {path for path in Path("/dev/shm").iterdir() if path.name.startswith(starts)}


def test_spawn(pyrun, library, build, fabric):
    if library == "debian-mpich":
        pytest.skip("this build cannot spawn under its own launcher either")
    result = pyrun.ok(fabric, "-np", 2, build(CHECKS), "spawn-multiple", env=SETTINGS)
    assert "5 together, total 212" in result.lines


def test_two_jobs_of_a_universe_connect_by_name(pyrun, library, build, fabric):
    if library == "debian-mpich":
        pytest.skip("this build cannot open a port under its own launcher either")
    with resident(pyrun, "-H", "localhost:2") as universe:
        lines = meet(universe.pyrun.using(fabric), build(CHECKS), SETTINGS)
    assert "2 together, total 101" in lines


def test_two_runs_connect_through_a_name_server(pyrun, library, build, fabric):
    if library != "intel":
        pytest.skip("Open MPI needs one universe, and this MPICH cannot open a port")
    with name_server(pyrun) as flags:
        assert "2 together, total 101" in meet(pyrun.using(flags, fabric), build(CHECKS), SETTINGS)


def test_a_port_in_place_of_the_descriptor(pyrun, library, build):
    if library == "debian-openmpi":
        pytest.skip("Open MPI uses neither")
    assert pyrun.ok("--pmi-port", "-np", 3, build(CHECKS), "allreduce").stdout == sum_of(3)


def test_open_mpi_4_in_a_container_with_a_remapped_uid(pyrun, library, build):
    if library != "debian-openmpi":
        pytest.skip("only this library has PMIx plug-ins to copy")
    runtime = bwrap("--unshare-user", "--uid", 1234, "--tmpfs", "/var/tmp", root="/")
    assert pyrun.ok("-np", 2, runtime, build(CHECKS), "allreduce").stdout == sum_of(2)


def test_intel_mpi_through_slurms_pmi_2_client(cluster, library, build, fabric):
    if library != "intel":
        pytest.skip("only Intel MPI can be told to use another client")
    [client] = Path("/usr/lib").glob("*/libpmi2.so.0")
    pyrun = cluster.pyrun.using(fabric, THREE_HOSTS, "-np", 5, "-x", "I_MPI_PMI=pmi2")
    pyrun = pyrun.using("-x", f"I_MPI_PMI_LIBRARY={client}")
    assert pyrun.ok(build(CHECKS), "allreduce").stdout == sum_of(5)
    pyrun(build(CHECKS), "abort").expect(42, "rank 4")


def test_sessions(pyrun, library, build):
    if library == "debian-openmpi":
        pytest.skip("Sessions came with Open MPI 5")
    assert pyrun.ok("-np", 3, build(CHECKS), "session").stdout == sum_of(3)


@pytest.mark.parametrize("order", ["slot", "node"])
def test_an_allreduce_on_three_uneven_hosts(cluster, library, build, fabric, order):
    pyrun = cluster.pyrun.using(fabric, THREE_HOSTS, "-np", 5, "--map-by", order)
    check_allreduce(pyrun, library, build, 5)


def test_an_allreduce_under_slurm(slurm, library, build, fabric):
    pyrun = slurm.pyrun.using(fabric).under("salloc", "--quiet", "-N3", "-n3")
    check_allreduce(pyrun, library, build, 3)


def check_allreduce(pyrun, library, build, size):
    result = pyrun("--timeout", 20, build(CHECKS), "allreduce")
    assert result.stdout == sum_of(size)
    if library == "debian-mpich" and result.status:  # Its own race: see docs/tested.md.
        result.expect(124, "MPI_Finalize")
    else:
        result.expect(0)
