"""Open MPI's parameter files steer pyrun as the same keys do from the environment."""

import json
import os

import pytest

from support.mpi_checks import QUICK
from support.programs import python, shell

OMPI, PRTE = ".openmpi/mca-params.conf", ".prte/mca-params.conf"


@pytest.fixture
def write(pyrun, tmp_path):
    """Writes a file in the home folder, which is the working one too."""
    pyrun.env["HOME"] = str(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())

    return write


def hosts(pyrun, *flags, **env):
    result = pyrun.ok("--dry-run", "--json", flags, "true", env=env)
    return "".join(rank["host"] for rank in json.loads(result.stdout)["ranks"])


@pytest.mark.parametrize(
    "text",
    [
        "mca_base_env_list = TONE=blue\n",
        '\ufeffmca_base_env_list="TONE=blue"\r\n',
        "# a\r\n// b\n/* c\nd */\n\tmca_base_env_list = 'TONE=blue' # e",
        "mca_base_env_list = TONE=red\nmca_base_env_list = TONE=blue",
        "-x TONE=blue\n",
    ],
)
def test_variables_are_set_and_the_keys_are_not_exported(pyrun, write, text):
    write(OMPI, text)
    result = pyrun.ok("-n", 1, shell("echo v=$TONE$OMPI_MCA_mca_base_env_list"))
    assert (result.stdout, result.stderr) == ("v=blue\n", "")


@pytest.mark.parametrize("file", [OMPI, PRTE])
def test_oversubscribing(pyrun, write, file):
    write(file, "rmaps_default_mapping_policy = :oversubscribe\n")
    assert pyrun.ok("-H", "localhost:1", "-n", 3, "echo", "x").lines == ["x"] * 3


def test_the_default_host_file(pyrun, write, tmp_path):
    write(PRTE, f"prte_default_hostfile = {tmp_path}/h\n")
    write("h", "localhost slots=1\n")
    assert pyrun.ok("echo", "x").lines == ["x"]


@pytest.mark.slow
def test_the_stronger_source_wins_whatever_name_it_has_for_the_setting(pyrun, write):
    for name in "abcde":
        write(name, f"{name} slots=1\n")
    write(PRTE, "prte_default_hostfile = a\n")
    assert hosts(pyrun) == "a"
    write(OMPI, "orte_default_hostfile = b\n")
    assert hosts(pyrun) == "b"
    write("tuning", "--mca orte_default_hostfile c\n")
    assert hosts(pyrun, "--tune", "tuning") == "c"
    env = {"PRTE_MCA_prte_default_hostfile": "d"}
    assert hosts(pyrun, "--tune", "tuning", **env) == "d"
    assert hosts(pyrun, "--mca", "orte_default_hostfile", "e", **env) == "e"
    assert hosts(pyrun, "-H", "f", "-n", 1, **env) == "f"


def test_named_files_take_the_place_of_the_users(pyrun, write):
    write(OMPI, "orte_tag_output = 1\n")
    write("one", "mca_base_env_list = TONE=one\n")
    write("two", "mca_base_env_list = TONE=two\n")
    run = pyrun.using("-n", 1)
    assert run.ok("echo", "x").stdout == "[1,0]<stdout>:x\n"
    assert run.ok("--mca", "mca_base_param_files", "none", "echo", "x").stdout == "x\n"
    result = run(shell("echo $TONE"), env={"OMPI_MCA_mca_param_files": "one,gone,two"})
    assert result.expect(0, "'gone' cannot be read").stdout == "one\n"


@pytest.mark.parametrize("flag", ["--tune", "-am"])
def test_the_ranks_get_what_is_tuned_unless_they_are_told_otherwise(pyrun, write, flag):
    write("one", "-x A=1 --mca btl 'self,tcp'\r\npml = ob1\ncoll = basic\n-x B=1\n")
    write("two", "btl = sm\nosc = sm\n-x A = 2\n")
    show = shell("echo $A $B $OMPI_MCA_btl $OMPI_MCA_osc $OMPI_MCA_pml $OMPI_MCA_coll")
    flags = [flag, "one,two", "--mca", "pml", "ucx", "-x", "B=3", "-n", 1]
    result = pyrun.ok(flags, show, env={"OMPI_MCA_coll": "tuned"})
    assert result.stdout == "1 3 self,tcp sm ucx tuned\n"


def test_a_faulty_tuning_file_is_refused(pyrun, write):
    write("one", "btl = tcp\n--mca pml\n")
    pyrun("--tune", "one,gone", "true").expect(125, "one, line 2", "'gone' cannot be read")


def test_a_faulty_line_of_the_users_file_is_named_and_skipped(pyrun, write):
    write(OMPI, "btl tcp\nmca_base_env_list = TONE=blue\n")
    result = pyrun("-n", 1, shell("echo $TONE"))
    assert result.expect(0, "mca-params.conf, line 1").stdout == "blue\n"


@pytest.mark.parametrize(
    "line",
    [
        "rmaps_base_mapping_policy = node:sideways",
        "orte_tag_output = maybe",
        "orte_default_hostfile = gone",
    ],
)
def test_a_bad_value_is_traced_to_its_line(pyrun, write, line):
    write(OMPI, f"\n{line}\n")
    pyrun("-n", 1, "true").expect(125, "mca-params.conf, line 2")


def test_a_key_that_is_not_obeyed_is_named_once(pyrun, write):
    write(OMPI, "rmaps_base_n_pernode = 2\nrmaps_base_bynode = 0\nbtl = tcp\n")
    write(PRTE, "rmaps_base_n_pernode = 2\n")
    result = pyrun("-n", 2, "true").expect(0, "rmaps_base_n_pernode", "line 1", "-N COUNT")
    assert result.stderr.count("not pyrun") == 1
    pyrun("--mca", "ras", "^slurm", "-n", 1, "true").expect(0, "--allocation none")


def test_a_line_for_torchrun_is_not_steered(pyrun, write):
    write(OMPI, "orte_tag_output = 1\n")
    assert pyrun.ok("--nproc-per-node", 1, "--no-python", "echo", "x").stdout == "x\n"


def test_our_defaults_give_way_to_the_users_file(pyrun, write, openmpi, tmp_path):
    write(OMPI, f"btl_sm_backing_directory = {tmp_path}/shm\nmpi_yield_when_idle = 0\n")
    (tmp_path / "shm").mkdir()
    code = """
        from mpi4py import MPI
        say(os.environ.get("OMPI_MCA_mpi_yield_when_idle"), bool(os.listdir("shm")))
        MPI.COMM_WORLD.Barrier()
    """
    crowded = ["taskset", "-c", min(os.sched_getaffinity(0))]
    result = pyrun.under(*crowded).ok("-n", 2, python(code, openmpi.python), env=QUICK)
    assert result.lines == ["None True"] * 2
