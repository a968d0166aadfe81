"""Ranks that start MPI as worlds of one fail the job; other uses of MPI programs do not."""

import json
import os
import re

import pytest

from support.mpi_checks import QUICK
from support.programs import python, script, shell
from support.ways import every_way

# Its arguments are steps, in order; without any it starts MPI and ends.
STEPS = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
int main(int argc, char **argv) {
    char *plain[] = {"", "init", NULL};
    int size = 0;
    for (char **step = (argc > 1 ? argv : plain) + 1; *step; step++) {
        if (!strcmp(*step, "init")) {
            MPI_Init(0, 0);
            MPI_Comm_size(MPI_COMM_WORLD, &size);
            printf("world of %d\n", size);
        }
        if (!strcmp(*step, "forget")) clearenv(), setenv("HOME", "/", 1);
        if (!strcmp(*step, "work")) usleep(300000);
        if (!strcmp(*step, "toil")) sleep(3);
        if (!strcmp(*step, "maps")) {
            char line[999];
            for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, 999, maps);) puts(line);
        }
        fflush(stdout);
        if (!strcmp(*step, "stay")) pause();
        if (!strcmp(*step, "fail")) exit(3);
        if (!strcmp(*step, "-h")) puts("usage");
    }
    return size ? MPI_Finalize() : 0;
}
"""
BARE = ["env", "-i", "HOME=/", *map("=".join, QUICK.items())]
IN_A_SCRIPT = " ".join(BARE)
TWO_NODES = ["--launcher", "local", "-H", "a,b"]
FACTS = "did not connect to pyrun", "--no-env pmi,pmix"


@pytest.fixture
def program(mpi):
    return mpi.compile(STEPS)


@every_way
def test_a_program_that_ends_at_once_fails_with_cause_and_remedy(pyrun, mpich):
    result = pyrun("-np", 2, BARE, mpich.compile(STEPS))
    result.expect(125, *FACTS, "lacks the variable PMI_FD", "must pass on")


@pytest.mark.slow
def test_a_long_program_is_ended_early_and_for_good(pyrun, program, tmp_path):
    flags = ["--max-restarts", 2, "--keep-going", "--report", "report.json"]
    result = pyrun(flags, "-np", 3, BARE, program, "init", "maps", "stay").expect(125, *FACTS)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["failures"][0]["kind"], report["restarts"]) == ("unconnected", 0)
    segments = re.findall(r"/dev/shm/(?:mpich_shm|sm_segment)\S+", result.stdout)
    assert segments
    assert not any(map(os.path.exists, segments))


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps", [["toil", "init", "work"], ["init", "fail"], ["-h", "init"]], ids=" ".join
)
def test_a_late_start_a_status_or_an_option_does_not_hide_it(pyrun, program, steps):
    pyrun("-np", 2, BARE, program, steps).expect(125, *FACTS)


def test_one_missing_variable_is_named(pyrun, mpi, program):
    name = "PMI_FD" if mpi.name == "mpich" else "PMIX_NAMESPACE"
    pyrun("-np", 2, "env", "-u", name, program, env=QUICK).expect(125, name, *FACTS)


@pytest.mark.slow
def test_a_library_that_has_all_it_needs_and_does_not_use_it(pyrun, program):
    pyrun("-np", 2, program, "forget", "init", "stay").expect(125, "without PMI or PMIx", *FACTS)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], TWO_NODES], ids=["one node", "two"])
@pytest.mark.parametrize(
    "text",
    ['exec {} "$@"', '{} "$@"; true', '{} "$1" init work; true'],
    ids=["exec", "args", "fixed"],
)
def test_a_wrapper_script(pyrun, program, tmp_path, text, flags):
    wrapper = script(tmp_path / "wrapper", text.format(IN_A_SCRIPT))
    pyrun(flags, "-np", 2, wrapper, program, "init", "stay").expect(125, *FACTS)


@pytest.mark.slow
def test_a_script_whose_program_runs_on_is_ended_too(pyrun, mpich):
    wrapper = shell('env -i "$1" init stay; true', mpich.compile(STEPS))
    pyrun("-np", 2, wrapper, timeout=90).expect(125, *FACTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [[], ["--launcher", "local", "-H", "a:4,b:1"]], ids=["one node", "two"]
)
@pytest.mark.parametrize("last", ["work", "stay"])
def test_one_rank_among_connected_ones(pyrun, program, flags, last):
    wrapper = shell(f'[ $PYRUN_RANK = 4 ] && exec {IN_A_SCRIPT} "$@"; exec "$@"', program)
    result = pyrun(flags, "-np", 5, wrapper, "init", "work", "work", last, env=QUICK)
    result.expect(125, "rank 4", *FACTS)


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.3, 600])
def test_mpi4py(pyrun, mpi, seconds):
    code = f"import time; from mpi4py import MPI; time.sleep({seconds})"
    pyrun("-np", 2, BARE, mpi.python, "-c", code).expect(125, *FACTS)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [[], BARE], ids=["plain", "bare"])
@pytest.mark.parametrize("step", ["-h", "toil"])
def test_a_program_that_does_not_start_mpi_succeeds(pyrun, mpich, wrapper, step):
    assert pyrun.ok("-np", 4, wrapper, mpich.compile(STEPS), step).stderr == ""


def test_a_program_may_start_mpi_to_print_its_help(pyrun, program):
    assert pyrun.ok("-np", 2, BARE, program, "init", "work", "-h").lines.count("usage") == 2


@pytest.mark.slow
def test_a_program_may_start_mpi_late(pyrun, program):
    assert pyrun.ok("-np", 2, program, "toil", "init", env=QUICK).lines == ["world of 2"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [[], BARE], ids=["plain", "bare"])
def test_a_library_may_be_loaded_and_left_unused(pyrun, mpi, wrapper):
    code = "import mpi4py, time; mpi4py.rc.initialize = False; from mpi4py import MPI; "
    code += "MPI.Is_initialized(); MPI.Info.Create(); time.sleep(3)"
    assert pyrun.ok("-np", 2, wrapper, mpi.python, "-c", code).stderr == ""


@pytest.mark.parametrize("wrapper", [[], ["env", "-i"]], ids=["plain", "bare"])
def test_merely_naming_an_mpi_program_is_no_failure(pyrun, mpich, wrapper):
    assert pyrun.ok("-np", 2, wrapper, "ls", mpich.compile(STEPS)).stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('env -i "$1" init toil; "$1"', ["world of 1"] * 2 + ["world of 2"] * 2),
        ('"$1"; env -i "$1" init work', ["world of 1"] * 2 + ["world of 2"] * 2),
        ('env -i "$1" init work; "$1" toil', ["world of 1"] * 2),
        ('env -i "$1" init work input.$PYRUN_RANK; true', ["world of 1"] * 2),
        ('[ $PYRUN_RANK = 1 ] || env -i "$1" init work; true', ["world of 1"]),
    ],
    ids=["before", "after", "first step", "own input", "one rank"],
)
def test_a_script_may_run_a_serial_tool(pyrun, mpich, text, lines):
    assert pyrun.ok("-np", 2, shell(text, mpich.compile(STEPS))).lines == lines


def test_a_python_rank_may_run_a_serial_tool(pyrun, mpich):
    driver = python("import subprocess; subprocess.run(sys.argv[1:], env={}, check=True)")
    result = pyrun.ok("-np", 2, driver, mpich.compile(STEPS), "init", "toil")
    assert result.lines == ["world of 1"] * 2


def test_a_rank_may_be_another_launcher(pyrun, mpich):
    inner = [mpich.mpiexec, "-n", 2, mpich.compile(STEPS), "init", "toil"]
    assert pyrun.ok("-np", 2, "env", "-i", "PATH=/usr/bin:/bin", inner).lines == ["world of 2"] * 4


@pytest.mark.slow
def test_a_rank_may_be_another_pyrun(pyrun, program):
    inner = shell(pyrun.line("-np", 2, program, "init", "toil"))
    assert pyrun.ok("-np", 2, inner, env=QUICK).lines == ["world of 2"] * 4


@pytest.mark.slow
def test_separate_copies_may_be_asked_for(pyrun, program):
    result = pyrun.ok("--no-env", "pmi,pmix", "-np", 2, program, "init", "toil", env=QUICK)
    assert result.lines == ["world of 1"] * 2


def test_a_job_of_one_rank_needs_no_connection(pyrun, mpich):
    assert pyrun.ok("-np", 1, BARE, mpich.compile(STEPS)).lines == ["world of 1"]
