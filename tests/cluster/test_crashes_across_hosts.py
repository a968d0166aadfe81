"""Crashes and wrappers on real hosts, as a user sees them on a terminal of 80 columns."""

import re

from support.crashes import build_with, report_on
from support.needs import need_program
from support.programs import shell


def screen_of(cluster, status, *words):
    result = cluster.pyrun("-H", "node01:2,node02:2", words, terminal=(24, 80)).expect(status)
    lines = report_on(result.stdout)
    assert max(map(len, lines)) <= 80
    return " ".join(" ".join(lines).split())


def test_a_crash_of_a_c_program_names_its_line(cluster, mpi, tmp_path):
    flags = ["--backtrace"] * (mpi.name == "mpich")  # It prints no backtrace of its own.
    text = screen_of(cluster, 139, flags, build_with(mpi, tmp_path), "null", 3)
    assert text.startswith("pyrun: rank 3 on node02")
    assert "solver.c:29 in main smooth(0); solver.c:12 in smooth grid[0] = 0.5;" in text


def test_equal_crashes_of_a_python_program_are_folded(cluster, tmp_path):
    (tmp_path / "peek.py").write_text("import ctypes\nctypes.string_at(0)\n")
    text = screen_of(cluster, 139, "--keep-going", "peek.py")
    assert "SIGSEGV at peek.py:2" in text and "ranks 0-3 on node[01-02] failed in this way" in text


def test_lammps_error_on_stdout_is_quoted(cluster, tmp_path):
    (tmp_path / "in.melt").write_text("pair_style wrong 2.5\n")
    to_file = cluster.pyrun.under("sh", "-c", 'exec "$@" >out', "sh")
    line = "-H", "node01,node02", "-ppn", 1, need_program("lmp"), "-in", "in.melt"
    lines = report_on(to_file(line, terminal=(24, 80)).expect(1).stdout)
    assert "rank 0 on node01" in " ".join(lines[:2])
    assert any(line.startswith("  | ERROR: Unrecognized pair style 'wrong'") for line in lines)


def test_a_wrapper_is_filled_in_on_each_host(cluster):
    line = "--wrap", "1-2:env W={rank}@{host}", shell('echo "${W:-none}"')
    result = cluster.pyrun("-H", "node01:2,node02:2", line, terminal=(24, 80)).expect(0)
    seen = re.findall(
        r"\d@node\d+|none", result.stdout
    )  # A slow start shows its progress there too.
    assert sorted(seen) == ["1@node01", "2@node02", "none", "none"]
