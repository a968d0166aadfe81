"""`pyrun --check` on one machine. tests/cluster/test_diagnosis.py has hosts that differ."""

import json
import subprocess
from pathlib import Path

import pytest

from support.mounts import with_mounts, with_quota_of_one_cpu
from support.needs import need_hwloc, need_program
from support.programs import script
from support.ways import every_way


def problems(result):
    findings = json.loads(result.expect(125).stdout)["findings"]
    return [each for each in findings if each["verdict"] == "failed"]


@every_way
def test_a_sound_job_passes_and_no_rank_starts(pyrun, tmp_path):
    (tmp_path / "job.py").write_text("open('started', 'w')")
    result = pyrun.ok("--check", "-np", 2, "job.py")
    topics = {line.split()[1] for line in result.stdout.splitlines() if line.startswith("ok")}
    assert topics >= {"hosts", "map", "python", "directory", "program", "libraries", "limits"}
    assert ("network" in topics) == (pyrun.way == "nodes")
    assert f"{tmp_path}/job.py" in result.stdout and "No problems" in result.stdout
    assert result.stderr == "" and not (tmp_path / "started").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "topic", "cause", "remedy"),
    [
        ("no-such-program", "program", "not found", "PATH"),
        ("./data", "program", "permission denied", "chmod +x"),
        ("./from-windows", "program", "interpreter was not found", "carriage return"),
        ("./by-env", "program", "no-such-shell is not on PATH", "#!"),
        ("python absent.py", "program", "absent.py: no such file", "--ship"),
        ("-m absent.main", "program", "no module absent", "PYTHONPATH"),
        ("python -W ignore absent", "program", "absent: no such file", "--ship"),
        ("python -um absent", "program", "no module absent", "PYTHONPATH"),
        ("--preload json,absent.part python -c pass", "program", "no module absent", "Install"),
        ("--preload json true", "program", "true is not one", "drop --preload"),
        ("--wdir /no/such true", "directory", "/no/such", "--wdir"),
        ("-H localhost:1 -np 3 true", "map", "3 ranks", "--oversubscribe"),
    ],
)
def test_each_failure_has_its_remedy(pyrun, tmp_path, words, topic, cause, remedy):
    (tmp_path / "data").touch()
    script(tmp_path / "from-windows", "").write_text("#!/bin/sh\r\n")
    script(tmp_path / "by-env", "").write_text("#!/usr/bin/env no-such-shell\n")
    [problem] = problems(pyrun("--check", "--json", words.split()))
    assert problem["topic"] == topic and cause in problem["text"] and remedy in problem["remedy"]


def test_a_python_command_is_read_as_the_interpreter_reads_it(pyrun, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/convert").touch()
    (tmp_path / "tools/beside.py").touch()
    result = pyrun.ok("--check", "--preload", "beside", "python", "tools/convert", "to-write.py")
    assert "tools/convert" in result.stdout and "module beside" in result.stdout


def test_libraries_are_looked_for_with_the_jobs_variables(pyrun, tmp_path):
    for source, *options in (
        ("int f(void) { return 0; }", "-shared", "-olibmesh.so"),
        ("int f(void); int main() { return f(); }", "-osolver", "-L.", "-lmesh"),
    ):
        gcc = [need_program("gcc"), "-xc", "-", *options]
        subprocess.run(gcc, input=source, text=True, cwd=tmp_path, check=True)
    [problem] = problems(pyrun("--check", "--json", "./solver"))
    assert problem["text"] == "libmesh.so is not found." and "LD_LIBRARY_PATH" in problem["remedy"]
    pyrun.ok("--check", "-x", f"LD_LIBRARY_PATH={tmp_path}", "./solver")


def test_too_few_descriptors_for_the_ranks(pyrun):
    limited = pyrun.under("sh", "-c", 'ulimit -n 256; exec "$@"', "sh")
    [problem] = problems(limited("--check", "--json", "-np", 200, "true"))
    assert problem["topic"] == "limits" and "ulimit -Hn" in problem["remedy"]


def warnings(result, topic):
    findings = json.loads(result.expect(0).stdout)["findings"]
    return [each for each in findings if (each["topic"], each["verdict"]) == (topic, "warning")]


@pytest.mark.parametrize(
    ("limit", "env", "remedy"),
    [
        ("ulimit -Sl 64", {}, "ulimit -l hard"),
        ("ulimit -l 64", {"INVOCATION_ID": None}, "limits.conf"),
        ("ulimit -l 64", {"INVOCATION_ID": "1"}, "LimitMEMLOCK"),
    ],
)
def test_too_little_locked_memory_for_infiniband(pyrun, limit, env, remedy):
    devices = "mount -n -t tmpfs tmpfs /dev; mknod -m 666 /dev/null c 1 3; mkdir /dev/infiniband"
    limited = with_mounts(pyrun, f"{devices}; {limit}")
    [warning] = warnings(limited("--check", "--json", "-np", 1, "true", env=env), "limits")
    assert "64K" in warning["text"] and remedy in warning["remedy"]


def test_more_threads_than_the_cpu_quota(pyrun):
    limited = with_quota_of_one_cpu(pyrun).using("--check", "--json")
    assert warnings(limited("true"), "limits") == []
    [warning] = warnings(limited("true", env={"OMP_NUM_THREADS": 8}), "limits")
    assert "1 rank of 8 threads" in warning["text"]


@pytest.mark.parametrize(
    ("listed", "cause"),
    [("1,0", None), ("0,0", "repeats an entry"), ("0,x,1", "only 0 counts"), ("3,4", "not found")],
)
def test_a_list_of_gpus_that_does_not_mean_what_it_seems_to(pyrun, listed, cause):
    need_hwloc()
    env = {"HWLOC_XMLFILE": Path(__file__).parents[1] / "mappers/gpus.xml"}
    result = pyrun("--check", "--json", "true", env=env | {"CUDA_VISIBLE_DEVICES": listed})
    assert "4 NVIDIA GPUs, of which" in result.stdout
    assert [cause in each["text"] for each in warnings(result, "gpus")] == [True] * bool(cause)


def test_shipped_files_are_checked_as_shipped_and_removed(pyrun, tmp_path):
    script(tmp_path / "job", "true")
    result = pyrun.ok("--check", "--launcher", "local", "-H", "a,b", "--ship", "job", "./job")
    assert "(shipped)/job, the same on each" in result.stdout
    pyrun.until_nothing_is_left()


def test_it_is_not_a_dry_run(pyrun):
    pyrun("--check", "--dry-run", "true").expect(125, "give one of them")
