"""A log that is a file or a pipe holds each line that a rank printed before it died."""

import signal
import subprocess
import sys

import pytest

from support.needs import need_program
from support.programs import script, shell
from support.ways import every_way, every_way_of_python

PYTHON = "import os; print('printed'); os.kill(os.getpid(), 9)"
MAIN = r"""
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
void begin(void);
int main(int argc, char **argv) {
    begin();
    printf("terminal %d\n", isatty(1));
    for (int step = 0; argc > 1 && step < 20; step++) { printf("step\n"); usleep(200000); }
    return argc > 1 ? 0 : raise(SIGKILL);
}
"""
BEGIN = "#include <mpi.h>\nvoid begin(void) { MPI_Init(0, 0); }\n"


def test_the_tests_do_not_hide_buffering(pyrun):
    assert "PYTHONUNBUFFERED" not in pyrun.env


@every_way_of_python
def test_python_keeps_its_lines(pyrun):
    assert pyrun("-np", 1, sys.executable, "-c", PYTHON).expect(137).stdout == "printed\n"


@pytest.mark.parametrize(
    "words",
    [
        [shell('"$@"; exit $?'), sys.executable],
        [sys.executable, "-I"],
        ["--envnone", sys.executable],
    ],
    ids=["wrapped", "isolated", "without our variables"],
)
def test_python_keeps_them_however_it_is_started(pyrun, words):
    assert pyrun("-np", 1, words, "-c", PYTHON).expect(137).stdout == "printed\n"


def test_a_user_may_have_python_buffer(pyrun):
    line = "-np", 1, sys.executable, "-c", PYTHON
    assert pyrun(line, env={"PYTHONUNBUFFERED": ""}).expect(137).stdout == ""


def test_gfortran_keeps_its_lines(pyrun, tmp_path):
    (tmp_path / "a.f90").write_text("print '(a)', 'printed'\ncall kill(getpid(), 9)\nend\n")
    subprocess.run([need_program("gfortran"), "a.f90"], cwd=tmp_path, check=True)
    assert pyrun("-np", 1, "./a.out").expect(137).stdout == "printed\n"


@every_way
@pytest.mark.parametrize("wrapper", [[], ["nice", "-n", 1]], ids=["bare", "wrapped"])
def test_open_mpis_programs_get_a_raw_terminal(pyrun, openmpi, wrapper):
    result = pyrun("-np", 1, wrapper, openmpi.compile(BEGIN + MAIN)).expect(137)
    assert result.stdout_bytes == b"terminal 1\n"
    assert "--output-pty" not in result.stderr


@pytest.mark.slow
def test_so_do_those_in_a_shells_string(pyrun, openmpi):
    (pyrun.cwd / "my solver").symlink_to(openmpi.compile(BEGIN + MAIN))
    for words in (
        ["sh", "-c", "'./my solver' 2>&2"],
        ["bash", "-lc", "true;./my\\ solver;exit"],
        ["nice", "/bin/bash", "-o", "pipefail", "-ec", "true\n'./my solver'\nit's unbalanced"],
    ):
        assert "terminal 1" in pyrun("-np", 1, words).expect(137).lines
    pyrun.ok("-np", 1, shell("[ -p /dev/stdout ]; exit\nit's unbalanced"))


def test_so_do_those_that_link_it_through_a_library(pyrun, openmpi, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "begin.c").write_text(BEGIN)
    (tmp_path / "main.c").write_text(MAIN)
    library = ["-shared", "-fPIC", "-o", "lib/libbegin.so", f"-Wl,-rpath,{openmpi.prefix}/lib"]
    pyrun.run(openmpi.prefix / "bin/mpicc", "begin.c", library).expect(0)
    pyrun.run("gcc", "main.c", "-Llib", "-lbegin", "-Wl,-rpath,$ORIGIN/lib").expect(0)
    assert pyrun("-np", 1, "./a.out").expect(137).stdout == "terminal 1\n"


def test_more_ranks_than_a_terminal_would_give_ptys_to(pyrun, openmpi):
    line = shell("[ -t 1 ] && echo yes", openmpi.compile(BEGIN + MAIN))
    assert pyrun.ok("-np", 300, line).lines == ["yes"] * 300


def test_a_hidden_open_mpi_program_that_crashes_has_the_option_named(pyrun, openmpi):
    wrapper = script(pyrun.cwd / "wrapper", f"exec {openmpi.compile(BEGIN + MAIN)}")
    pyrun("-np", 1, wrapper).expect(137, "--output-pty on")
    assert pyrun("--output-pty", "on", "-np", 1, wrapper).stdout == "terminal 1\n"


def test_other_programs_keep_their_pipes_unless_told(pyrun, mpich, openmpi):
    result = pyrun("-np", 1, mpich.compile(BEGIN + MAIN))
    assert (result.stdout, "--output-pty" in result.stderr) == ("terminal 0\n", False)
    line = "--output-pty", "off", "-np", 1
    pyrun.ok(line, shell("[ -p /dev/stdout ]", openmpi.compile(BEGIN + MAIN)))
    pyrun.ok(line, shell("[ -p /dev/stdout ]"), terminal=(24, 80))


def test_a_terminal_passes_every_byte(pyrun, tmp_path):
    data = bytes(range(256)) * 4096
    (tmp_path / "data").write_bytes(data)
    assert pyrun.ok("--output-pty", "on", "-np", 1, "cat", "data").stdout_bytes == data


@pytest.mark.parametrize("call", ["print('step')", "print(end='.')"], ids=["lines", "dots"])
@pytest.mark.slow
def test_a_python_job_that_prints_has_not_stalled(pyrun, call):
    code = f"import time\nfor _ in range(50): {call}; time.sleep(0.1)"
    pyrun.ok("--stall-timeout", 3, "-np", 1, sys.executable, "-c", code)


@pytest.mark.parametrize("wrapper", [[], ["env", "-i"]], ids=["switched off", "stripped"])
@pytest.mark.slow
def test_nor_has_a_python_that_buffers(pyrun, wrapper):
    code = "import time\nfor _ in range(40): print('step'); time.sleep(0.1)"
    line = "--stall-timeout", 3, "-np", 1, wrapper, sys.executable, "-c", code
    assert pyrun.ok(line, env={"PYTHONUNBUFFERED": ""}).lines == ["step"] * 40


@pytest.mark.slow
def test_nor_has_one_in_c(pyrun, tmp_path):
    (tmp_path / "main.c").write_text(MAIN + "void begin(void) {}")
    pyrun.run(need_program("gcc"), "main.c").expect(0)
    assert pyrun.ok("--stall-timeout", 2, "-np", 1, "./a.out", "steps").stdout.count("step") == 20


def test_the_lines_of_ranks_that_pyrun_kills_are_kept_too(pyrun):
    code = "import time; print('printed'); open('up', 'w'); time.sleep(600)"
    with open(pyrun.cwd / "log", "w") as log:
        job = pyrun.start("-np", 1, sys.executable, "-c", code, stdout=log)
    job.until((pyrun.cwd / "up").exists)
    job.send_signal(signal.SIGTERM)
    job.finished().expect(143)
    assert (pyrun.cwd / "log").read_text() == "printed\n"
