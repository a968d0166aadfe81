"""--ship with folders and large files."""

import hashlib
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from support.programs import shell
from support.universes import pretend, resident

ELSEWHERE = "--wdir", "/no/such/folder"
LARGE = 40 << 20  # More than is read at once.


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def sparse(path, size):
    path.touch()
    os.truncate(path, size)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, LARGE])
def test_a_folder_arrives_as_it_is(pyrun, tmp_path, size):
    data = tmp_path / "data"
    (data / "deep/empty").mkdir(parents=True)
    (data / "deep/random").write_bytes(content := os.urandom(size))
    (data / "none").touch(0o600)
    os.utime(data / "none", (1000, 1000))
    (data / "inside").symlink_to("deep/random")
    (tmp_path / "far").write_text("far\n")
    (data / "outside").symlink_to("../far")
    os.mkfifo(data / "pipe")
    script = """
        cd data; echo $(md5sum <inside) $(readlink inside) $(stat -c '%F %a %Y' none) \
            $(cat outside) $(ls -d * deep/empty)
    """
    flags = pretend("a:1,b:1,c:1"), "--fanout", 1, ELSEWHERE, "--ship", "data/"
    result = pyrun.ok(flags, shell(script))
    facts = "- deep/random regular empty file 600 1000 far deep deep/empty inside none outside"
    assert (result.lines, result.stderr) == (
        [f"{hashlib.md5(content).hexdigest()} {facts}"] * 3,
        "",
    )
    pyrun.until_nothing_is_left()


def test_arguments_get_the_copies_and_other_words_stay(pyrun, tmp_path):
    for name in "echo", "data":
        (tmp_path / name).mkdir()
    (tmp_path / "data/in").touch()
    words = "data", "data/in", tmp_path / "data/new", "-m", "data", "other", "data/a/b", ""
    result = pyrun.ok("--ship", "data", "--ship", "echo", "-n", 1, "echo", words)
    said = re.sub(r"\S*pyrun-ship-\w+", "COPY", result.stdout)
    assert said == "COPY/data COPY/data/in COPY/data/new -m data other data/a/b \n"


def test_ranks_start_in_the_copy_of_a_directory_that_is_shipped(pyrun, tmp_path):
    (tmp_path / "solver").write_text('#!/bin/sh\necho "$PWD" "$@"; echo 42 >result\n')
    (tmp_path / "solver").chmod(0o755)
    result = pyrun.ok("--ship", ".", "--ship", "solver", "-n", 1, "./solver", "solver", "word")
    assert re.fullmatch(r"\S+/pyrun-ship-\w+ solver word\n", result.stdout)
    assert (tmp_path / "result").read_text() == "42\n"


def test_what_comes_from_a_pipe_is_shipped(pyrun):
    line = pyrun.line("-n", 1, ELSEWHERE) + " --ship <(echo piped) sh -c 'cat *'"
    assert pyrun.run("bash", "-c", line).expect(0).stdout == "piped\n"


@pytest.mark.slow
def test_a_stalled_node_holds_up_the_stream_and_no_daemon_grows(pyrun, tmp_path):
    size = 192 << 20
    sparse(tmp_path / "large", size)
    with resident(pyrun, pretend("a:1,b:1"), "--fanout", 1) as universe:
        nodes = universe.nodes()
        daemons = [universe.json("status")["pid"], nodes["a"]["pid"], nodes["b"]["pid"]]
        before = list(map(peak_memory, daemons))
        line = "--ship", "large", "-n", 2, "stat", "-c", "%s", "large"
        job = universe.pyrun.start(line, terminal=(24, 80))
        job.until(lambda: len(list(pyrun.tmpdir.glob("*/.pyrun-partial"))) == 2)
        os.kill(daemons[2], signal.SIGSTOP)
        try:
            assert universe.json("ps")["jobs"][0]["state"] == "starting"
            universe.nodes()
        finally:
            os.kill(daemons[2], signal.SIGCONT)
        shown = job.finished().expect(0).stdout
        assert re.search(r"\rpyrun: shipping \[#* +\] +\d+% of 192 MiB, .*/s", shown)
        assert shown.rpartition("\r\x1b[K")[2].split() == [str(size)] * 2
        assert all(
            peak_memory(pid) - idle < 48 << 20 for pid, idle in zip(daemons, before, strict=True)
        )


@pytest.mark.slow
@pytest.mark.parametrize("how", ["interrupt", "kill", "change"])
def test_shipping_that_is_cut_short_leaves_nothing(pyrun, tmp_path, how):
    large = sparse(tmp_path / "large", 2 << 30)
    job = pyrun.start(pretend("a:1,b:1"), "--ship", "large", "echo", "started")
    job.until(lambda: list(pyrun.tmpdir.glob("*/.pyrun-partial")))
    if how == "change":
        os.truncate(large, 0)
        job.finished().expect(125, "large changed while it was being shipped")
    else:
        job.send_signal(signal.SIGINT if how == "interrupt" else signal.SIGKILL)
    assert job.finished().stdout == ""
    pyrun.until_nothing_is_left()


def test_what_cannot_fit_is_refused_before_it_is_sent_and_check_says_so(pyrun, tmp_path):
    sparse(tmp_path / "huge", 2 * shutil.disk_usage(pyrun.tmpdir).free)
    pyrun("--ship", "huge", "-n", 1, "true").expect(125, "has only", "set TMPDIR")
    assert "iB to ship." in pyrun("--check", "--ship", "huge", "true").expect(125).stdout
    pyrun.until_nothing_is_left()


@pytest.mark.slow
def test_check_looks_into_a_small_folder_and_says_that_it_skips_a_large_one(pyrun, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/job").write_text("#!/bin/sh\n")
    (tmp_path / "bin/job").chmod(0o755)
    line = "--check", pretend("a,b"), "--ship", "bin", "bin/job"
    assert "(shipped)/bin/job, the same on each" in pyrun.ok(line).stdout
    sparse(tmp_path / "bin/large", LARGE)
    said = pyrun.ok(line).stdout
    assert "bin/job was not looked at" in said and "has room for the 40 MiB" in said
    pyrun.until_nothing_is_left()


def test_search_paths_options_and_pwd_get_the_copies(pyrun, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/helper.py").touch()
    (tmp_path / "job.py").write_text(
        "import os, sys, helper\n"
        "print(helper.__file__, os.environ['PWD'], os.environ['LD_LIBRARY_PATH'], *sys.argv[1:])"
    )
    flags = "--ship", ".", "-n", 1, "-x", f"LD_LIBRARY_PATH=/lib:{tmp_path}/src"
    words = f"--out={tmp_path}/new", "--name=src", "--other=/src"
    result = pyrun.ok(flags, "job.py", words, env={"PYTHONPATH": f"{tmp_path}/src"})
    said = re.sub(r"/[^\s:]*pyrun-ship-\w+", "COPY", result.stdout)
    assert said == "COPY/src/helper.py COPY /lib:COPY/src --out=COPY/new --name=src --other=/src\n"


def test_pyruns_own_python_is_not_run_from_a_copy(pyrun, tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(sys.executable)")
    plain = pyrun.ok("-n", 1, "job.py").stdout
    assert pyrun.ok("--ship", plain.strip(), "-n", 1, "job.py").stdout == plain


def test_a_sweep_makes_its_directories_only_in_the_copy(pyrun, tmp_path):
    """On a host that lacked the caller's directory, later jobs would start in it."""
    flags = "--ship", ".", "--sweep", "x=1,2", "--wdir", "runs/{x}"
    pyrun.ok(flags, shell('case $PWD in "$PYRUN_SHIPPED"/runs/?) ;; *) exit 1; esac'))
    assert not (tmp_path / "runs").exists()
    for folder in pyrun.tmpdir.glob("pyrun-ship-*"):
        shutil.rmtree(folder)
