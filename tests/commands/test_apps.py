"""What the command line starts: counts, programs, directories and variables, and pyrun nested."""

import os
import sys

import pytest

from support.programs import EXAMPLES, RANK_AND_NODE, shell
from support.ways import every_way, every_way_of_python


def show(*names):
    """Each rank prints its rank and these variables, with - for one that is not set."""
    return shell("echo $PYRUN_RANK " + " ".join(f'"${{{name}--}}"' for name in names))


@every_way_of_python
def test_the_first_example_runs(pyrun):
    lines = pyrun.ok("-np", 4, EXAMPLES / "hello.py").lines
    assert [line.split(" on ")[0] for line in lines] == [
        f"Hello from rank {rank} of 4" for rank in range(4)
    ]


def test_every_rank_is_told_who_it_is(pyrun):
    names = "PYRUN_SIZE", "PYRUN_LOCAL_RANK", "PYRUN_LOCAL_SIZE", "PYRUN_APPNUM", "PYRUN_JOB"
    lines = pyrun.ok("-np", 3, show(*names, "PYRUN_NODE")).lines
    assert lines == [f"{rank} 3 {rank} 3 0 1 {os.uname().nodename}" for rank in range(3)]


def test_pretend_nodes_have_their_names_and_local_ranks(pyrun):
    program = show("PYRUN_NODE", "PYRUN_LOCAL_RANK", "PYRUN_LOCAL_SIZE")
    lines = pyrun.ok("--launcher", "local", "-H", "a:2,b:1", program).lines
    assert lines == ["0 a 0 2", "1 a 1 2", "2 b 0 1"]


def test_without_a_count_each_core_gets_a_rank(pyrun):
    one_cpu = pyrun.under("taskset", "-c", min(os.sched_getaffinity(0)))
    assert len(one_cpu.ok(RANK_AND_NODE).lines) == 1


@every_way
def test_several_apps_share_one_world(pyrun, tmp_path):
    (tmp_path / "ocean").mkdir()
    program = shell('echo $PYRUN_RANK $PYRUN_SIZE $PYRUN_APPNUM $1 "${PWD##*/}" ${A--} $B')
    first = "-genv", "B", "both", "-np", 1, program, "air"
    second = "-np", 2, "-wdir", "ocean", "-env", "A", "own", program, "sea"
    assert pyrun.ok(first, ":", second).lines == [
        f"0 3 0 air {tmp_path.name} - both",
        "1 3 1 sea ocean own both",
        "2 3 1 sea ocean own both",
    ]


@pytest.mark.parametrize("flag", ["--app", "-configfile"])
def test_an_app_file_names_the_programs(pyrun, tmp_path, flag):
    (tmp_path / "apps").write_bytes(b"# coupled\r\n-n 1 echo 'a  b'\r\n\r\n-n 2 echo c")
    assert pyrun.ok(flag, "apps").lines == ["a  b", "c", "c"]


@every_way
def test_variables_are_forwarded_and_set(pyrun):
    flags = "-x", "B=set", "-x", "C", "-genv", "D=4", "--mca", "btl", "self,sm"
    program = show("A", "B", "C", "D", "OMPI_MCA_btl")
    result = pyrun.ok(flags, "-np", 2, program, env={"A": "1", "B": "2", "C": "3"})
    assert result.lines == [f"{rank} 1 set 3 4 self,sm" for rank in (0, 1)]


def test_genvlist_passes_on_only_what_it_names(pyrun):
    result = pyrun.ok("-genvlist", "A", "-np", 1, show("A", "B"), env={"A": "1", "B": "2"})
    assert result.lines == ["0 1 -"]


@every_way
def test_the_program_is_looked_for_on_the_jobs_own_path(pyrun, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/greet").symlink_to("/bin/sh")
    result = pyrun.ok("-x", f"PATH={tmp_path}/bin", "-np", 1, "greet", "-c", "echo found")
    assert result.lines == ["found"]


def test_a_missing_directory_is_named(pyrun):
    pyrun("-wdir", "nowhere", "-np", 4, "true").expect(125, "nowhere", "--wdir")


@every_way_of_python
@pytest.mark.parametrize("program", [["tool.py"], ["-m", "tool"]], ids=["script", "module"])
def test_a_script_or_module_runs_under_our_python(pyrun, tmp_path, program):
    (tmp_path / "tool.py").write_text("import sys; print(__name__, sys.prefix, *sys.argv[1:])")
    result = pyrun.ok("-np", 2, program, "--help", "-np")
    assert result.lines == [f"__main__ {sys.prefix} --help -np"] * 2


def test_a_setting_may_come_from_a_variable(pyrun):
    assert pyrun.ok("-np", 1, "echo", "hi", env={"PYRUN_LABEL": "1"}).stdout == "[0] hi\n"


def test_an_unknown_flag_is_refused_with_the_nearest_and_nothing_runs(pyrun):
    pyrun("--tag-outptu", "-np", 1, "touch", "ran").expect(125, "--tag-outptu", "--tag-output")
    pyrun.until_nothing_is_left()
    assert not (pyrun.cwd / "ran").exists()


def test_an_unknown_launcher_is_refused_even_where_none_is_needed(pyrun, tmp_path):
    pyrun("--launcher", "shh", "-np", 1, "touch", "ran").expect(125, "shh", "slurm", "ssh, local")
    assert not (tmp_path / "ran").exists()
    pyrun.ok("--launcher", "slurm", "-np", 1, "true")


def test_help_and_version_leave_no_head_behind(pyrun):
    assert "--timeout" in pyrun.ok("--help").stdout
    assert "pyrun" in pyrun.ok("--version").stdout
    pyrun.until_nothing_is_left()


def test_an_outer_launchers_rank_state_is_dropped_or_overwritten(pyrun):
    overwritten = "PMI_RANK", "OMPI_COMM_WORLD_RANK", "RANK", "LOCAL_RANK", "MPI_LOCALRANKID"
    dropped = "PMI_PORT", "PMIX_ID", "OMPI_MCA_orte_launch", "TORCHELASTIC_USE_AGENT_STORE"
    stale = dict.fromkeys([*overwritten, *dropped, "PMIX_MCA_kept"], "77")
    lines = pyrun.ok("-np", 2, show(*stale), env=stale).lines
    assert lines == [" ".join([str(rank)] * 6 + ["-"] * 4 + ["77"]) for rank in (0, 1)]


@every_way
def test_pyrun_nests_inside_itself(pyrun):
    inner = shell('outer=$PYRUN_RANK pyrun -np 3 "$@"', show("outer", "PYRUN_SIZE", "PMI_SIZE"))
    lines = pyrun.ok("-np", 2, inner).lines
    assert lines == [f"{rank} {outer} 3 3" for rank in range(3) for outer in range(2)]


def test_a_nested_job_dies_with_the_outer_one(pyrun):
    job = pyrun.start("-np", 1, "pyrun", "-np", 2, shell("echo up; exec sleep 600"))
    job.until_output("up", 2)
    job.process.kill()
    pyrun.until_nothing_is_left()
