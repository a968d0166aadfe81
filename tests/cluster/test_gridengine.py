"""Jobs under Debian's Grid Engine."""

import re
import sys

import pytest

from support.programs import EXAMPLES, script, send_modes_output, shell
from support.waiting import until

WAY_IN = shell('echo "$(hostname) ${SSH_CONNECTION:+ssh}:${SGE_JOB_SPOOL_DIR-}"')


@pytest.fixture
def grid(make_cluster):
    return make_cluster(3, slurm="gridengine")


def submit(grid, text, environment="tight", slots=3):
    (grid.pyrun.cwd / "job.sh").write_text(f"set -e\n{text}\n")
    flags = "-sync", "y", "-terse", "-cwd", "-j", "y", "-o", "out", "-pe", environment, slots
    return grid.pyrun.spawn("qsub", flags, "job.sh")


def output(grid):
    path = grid.pyrun.cwd / "out"
    return path.read_text() if path.exists() else ""


def test_an_mpi_job_fills_its_slots_without_ssh(grid, mpich):
    for node in grid.nodes:
        grid.write(node, "bashrc", "exit 1\n")
    line = grid.pyrun.line("--fanout", 1, mpich.compile(EXAMPLES / "send_modes.c"))
    submit(grid, line, slots=4).finished().expect(0)
    assert output(grid) == send_modes_output(4)


def test_each_host_has_its_own_variables_in_one_run_after_another(grid):
    line = grid.pyrun.line(shell('echo "$(hostname) $SGE_JOB_SPOOL_DIR [$CUDA_VISIBLE_DEVICES]"'))
    submit(grid, f"export CUDA_VISIBLE_DEVICES=3\n{line}\n{line}").finished().expect(0)
    rows = [row.split() for row in output(grid).splitlines()]
    assert sorted(host for host, _, _ in rows) == sorted(grid.nodes * 2)
    assert all(f"/execd/{host}/" in spool for host, spool, _ in rows)
    assert sorted(gpus for _, _, gpus in rows) == ["[3]"] * 2 + ["[]"] * 4


def test_ssh_serves_where_the_parallel_environment_allows_no_tasks(grid):
    submit(grid, grid.pyrun.line(WAY_IN), "loose").finished().expect(0)
    assert len(re.findall(r"(?m)^node\d+ ssh:$", output(grid))) == 2


def test_a_host_that_neither_way_reaches_is_named_with_the_words_of_both(grid):
    line = grid.pyrun.line("--ssh-args", "-o PubkeyAuthentication=no", "true")
    submit(grid, line, "loose").finished().expect(125)
    assert "didn't accept task" in output(grid) and "Permission denied" in output(grid)


def test_qdel_leaves_nothing(grid):
    job = submit(grid, grid.pyrun.line(shell("setsid sleep 600 & echo up; sleep 600")))
    until(lambda: output(grid).count("up") == 3, "three ranks", seen=lambda: output(grid))
    grid.run("head", "qdel", "-u", "root")
    job.finished()
    grid.until_empty()


def test_a_python_that_needs_the_jobs_search_paths_starts(grid):
    """As one from a module does."""
    module = grid.pyrun.cwd / "a, module"
    module.mkdir()
    script(module / "python-x", f'test "$LD_LIBRARY_PATH" = /x && exec {sys.executable} "$@"')
    line = grid.pyrun.line("--remote-python", "python-x", "hostname")
    submit(grid, f'export PATH="{module}:$PATH" LD_LIBRARY_PATH=/x\n{line}').finished().expect(0)
    assert sorted(output(grid).split()) == grid.nodes


def test_results_that_stay_on_their_hosts_outlive_the_job(grid):
    line = grid.pyrun.line("--fetch", "none", shell("hostname >result"))
    submit(grid, line).finished().expect(0)
    kept = dict(re.findall(r"On (node\d+): .* kept in (\S+)", output(grid)))
    assert len(kept) == 2
    for host, folder in kept.items():
        until(lambda host=host: ".main" not in grid.run(host, "ls", "/run/tmp"), "the job's end")
        assert grid.run(host, "sh", "-c", f"cat {folder}/result; rm -r {folder}") == f"{host}\n"
