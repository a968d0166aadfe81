"""What ranks write in the folder of --ship comes back; the shipped files do not."""

import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

import pyrun as api
from support import copies
from support.programs import shell
from support.ranks import rank_program
from support.standby import standing_by
from support.universes import pretend, resident
from support.ways import every_way

ELSEWHERE = "--wdir", "/no/such/folder", "--ship", "../in.dat"
TWO = pretend("a:1,b:1")


@pytest.fixture(autouse=True)
def home(pyrun, tmp_path):
    """The caller's directory, which is empty."""
    (tmp_path / "in.dat").write_text("input\n")
    pyrun.cwd = tmp_path / "home"
    pyrun.cwd.mkdir()
    return pyrun.cwd


def files(folder):
    return {
        str(path.relative_to(folder)): f"-> {os.readlink(path)}"
        if path.is_symlink()
        else path.read_text()
        for path in Path(folder).rglob("*")
        if path.is_symlink() or path.is_file()
    }


def kept(text):
    folders = set(re.findall(r"kept in (/\S+)", text))
    return sorted(each for folder in folders for each in files(folder).items())


@every_way
def test_a_result_comes_back_with_its_mode_and_time(pyrun, home):
    program = shell("mkdir -p out/empty; cp in.dat out/x; chmod 640 out/x; touch -d @1000 out/x")
    pyrun(ELSEWHERE, "-np", 1, program).expect(0, f"Fetched 1 file (6 bytes) to {home}")
    assert files(home) == {"out/x": "input\n"} and (home / "out/empty").is_dir()
    found = (home / "out/x").stat()
    assert (found.st_mode & 0o777, found.st_mtime) == (0o640, 1000)
    assert not list(pyrun.tmpdir.glob("pyrun-ship-*"))


def test_after_a_failure_the_files_of_all_hosts_come_back(pyrun, home):
    program = shell("""
        mkdir out; cp in.dat out/$PYRUN_NODE; echo $PYRUN_NODE >log.txt; ln -s $PWD/log.txt last
        if [ $PYRUN_NODE = a ]; then echo file >mixed; else mkdir mixed; echo in >mixed/x; fi
        mkfifo pipe; exit 3
    """)
    flags = "--keep-going", "--report", "../report.json"
    pyrun(TWO, flags, ELSEWHERE, program).expect(3, "On a,b: Fetched 8 files", "log.a.txt")
    assert files(home) == {
        "out/a": "input\n",
        "out/b": "input\n",
        "log.a.txt": "a\n",
        "log.b.txt": "b\n",
        "last.a": "-> log.a.txt",
        "last.b": "-> log.b.txt",
        "mixed.a": "file\n",
        "mixed/x": "in\n",
    }
    assert json.loads((home / "../report.json").read_text())["notes"][0]["hosts"] == ["a", "b"]
    pyrun.until_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["timeout", "SIGINT", "SIGTERM"])
def test_what_ranks_save_as_they_are_stopped_comes_back(pyrun, home, how):
    program = shell("trap 'echo saved >state; exit' INT TERM; echo up; sleep 600")
    job = pyrun.start(pretend("a:1"), ELSEWHERE, ["--timeout", 3] * (how == "timeout"), program)
    job.until_output("up")
    if how != "timeout":
        job.send_signal(getattr(signal, how))
    status = {"timeout": 124, "SIGINT": 130, "SIGTERM": 143}[how]
    job.finished().expect(status, "Fetched 1 file")
    assert files(home) == {"state": "saved\n"}


def test_what_is_in_the_way_is_moved_aside_and_no_link_is_followed(pyrun, home, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_text("theirs\n")
    for name, text in {"plain": "old\n", "plain.~1~": "older\n", "same": "new\n"}.items():
        (home / name).write_text(text)
    (home / "same").chmod(0o644)
    (home / "file").symlink_to(outside / "secret")
    (home / "folder").symlink_to(outside)
    (home / "taken").mkdir()
    script = """
        umask 022; mkdir folder; echo new | tee plain same file folder/secret taken
        ln -s "$1" absolute; ln -s ../../x folder/up
    """
    result = pyrun.ok(pretend("a:1"), ELSEWHERE, shell(script, outside))
    result.expect(0, "Moved aside", "plain to plain.~2~", "a link may not lead out")
    assert files(outside) == {"secret": "theirs\n"}
    new = dict.fromkeys(["plain", "same", "file", "folder/secret", "taken.a"], "new\n")
    assert files(home) == new | {
        "plain.~1~": "older\n",
        "plain.~2~": "old\n",
        "file.~1~": f"-> {outside}/secret",
        "folder.~1~": f"-> {outside}",
    }
    assert kept(result.stderr) == [("absolute", f"-> {outside}"), ("folder/up", "-> ../../x")]


def test_what_is_not_chosen_or_too_large_stays_and_is_named(pyrun, home):
    program = shell("mkdir d; echo 1 | tee d/a.h5 b.txt; seq 1000 >large.h5")
    result = pyrun(ELSEWHERE, "--fetch", "*.h5", "--fetch-limit", "1K", "-n", 1, program)
    result.expect(0, "--fetch chooses others: b.txt", "1 KiB at most (--fetch-limit): large.h5")
    assert files(home) == {"d/a.h5": "1\n"}
    assert [name for name, _ in kept(result.stderr)] == ["b.txt", "large.h5"]


@pytest.mark.slow
def test_fetch_needs_no_ship_and_takes_many_files_and_odd_names(pyrun, home):
    program = shell(r"""
        mkdir many; cd many; seq 2100 | xargs touch; printf x >"$(printf -- '-\377 \n\033.')"
    """)
    pyrun.ok("--wdir", "/no/such/folder", "--fetch", "many", "-n", 1, program)
    assert len(files(home)) == 2101
    assert (home / os.fsdecode(b"many/-\xff \n\033.")).read_text() == "x"
    pyrun.until_nothing_is_left()


def test_a_directory_that_is_gone_leaves_the_files_on_their_host(pyrun, home):
    result = pyrun(ELSEWHERE, "-n", 1, shell('echo 42 >result; rmdir "$1"', home))
    result.expect(125, f"Cannot fetch the ranks' files to {home}")
    assert kept(result.stderr) == [("result", "42\n")]


def test_a_node_that_starts_late_does_not_get_the_folder_of_one_that_has_ended(pyrun):
    with resident(pyrun, TWO) as universe:
        late = universe.nodes()["b"]["pid"]
        os.kill(late, signal.SIGSTOP)
        try:
            job = universe.pyrun.start(ELSEWHERE, "-n", 2, "pwd")
            job.until_output("pyrun-ship.*\n")
            job.until(lambda: not os.path.exists(job.stdout.strip()))
        finally:
            os.kill(late, signal.SIGCONT)
        assert len(set(job.finished().expect(0).lines)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "words"),
    [(signal.SIGINT, "the time for copying was over"), (None, "the link to the host")],
)
def test_copying_that_is_cut_short_leaves_the_files_on_their_host(
    pyrun, home, tmp_path, number, words
):
    """b's daemon is stopped once it has said that its rank has ended."""
    script = """
        echo $PYRUN_NODE >r$PYRUN_NODE
        [ $PYRUN_NODE = b ] || until [ -e "$1" ]; do sleep 0.05; done; echo $PWD
    """
    with resident(pyrun, TWO) as universe:
        daemon = universe.nodes()["b"]["pid"]
        job = universe.pyrun.start(ELSEWHERE, "-n", 2, shell(script, tmp_path / "go"))
        job.until_output("pyrun-ship.*\n")
        folder = job.stdout.strip()
        job.until(lambda: os.listdir(folder) == ["rb"] and is_idle(daemon))
        os.kill(daemon, signal.SIGSTOP)
        try:
            (tmp_path / "go").touch()
            job.until(lambda: [each["state"] for each in universe.json("ps")["jobs"]] == ["ended"])
            os.kill(*(job.process.pid, number) if number else (daemon, signal.SIGKILL))
            result = job.finished().expect(130 if number else 125, words, f"kept in {folder}")
        finally:
            if number:
                os.kill(daemon, signal.SIGCONT)
    assert sorted([*kept(result.stderr), *files(home).items()]) == [("ra", "a\n"), ("rb", "b\n")]


def is_idle(daemon):
    """It has no thread that clears a folder, and sleeps, at two looks."""
    looks = []
    for _ in range(2):
        status = Path(f"/proc/{daemon}/status").read_text()
        looks.append(re.findall(r"State:\tS|Threads:\t1\n|voluntary_ctxt_switches:\t\d+", status))
        time.sleep(0.2)
    return looks[0] == looks[1] and len(looks[0]) == 4


def test_a_shipped_file_that_a_rank_has_changed_or_replaced_is_a_result(pyrun, home, tmp_path):
    for name in "first", "second":
        (tmp_path / name).write_text(name[:5])
        os.utime(tmp_path / name, (1000, 1000))
    program = shell("echo INPUT >in.dat; mv first second")
    pyrun.ok(ELSEWHERE, "--ship", "../first", "--ship", "../second", "-np", 1, program)
    assert files(home) == {"in.dat": "INPUT\n", "second": "first"}


def test_a_shipped_folder_that_a_rank_has_moved_away_and_linked_to_is_spared(pyrun, home, tmp_path):
    (home / "mesh/fine").mkdir(parents=True)
    for name in "mesh/a", "mesh/fine/b":
        (home / name).write_text("cells\n")
    program = shell('mv mesh "$1"; ln -s "$1" mesh', tmp_path / "cache")
    pyrun.ok(ELSEWHERE, "--ship", "mesh", "-np", 1, program)
    assert files(tmp_path / "cache") == {"a": "cells\n", "fine/b": "cells\n"}


def test_a_job_that_writes_nothing_leaves_nothing(pyrun, home):
    (home / "package").mkdir()
    (home / "package/module.py").touch()
    line = "--ship", "package", "-np", 1, sys.executable, "-m", "package.module"
    assert pyrun.ok(ELSEWHERE, line).stderr == ""
    pyrun.until_nothing_is_left()


def test_results_outlast_a_pyrun_that_is_killed(pyrun):
    job = pyrun.start(ELSEWHERE, "-np", 1, shell("echo 42 >result; echo up; exec sleep 600"))
    job.until_output("up")
    job.process.kill()
    pyrun.until_no_survivors()
    assert [path.name for path in pyrun.tmpdir.glob("*/*")] == ["result"]


def test_each_attempt_finds_what_the_last_one_wrote_on_its_node(pyrun, home, tmp_path):
    (tmp_path / "streamed").write_bytes(bytes(1 << 20))
    program = shell("""
        echo $PYRUN_NODE$PYRUN_RESTART_COUNT | tee -a checkpoint >>in.dat
        stat -c %a .; chmod 755 .; stat -c %s streamed
        [ $PYRUN_RESTART_COUNT = 2 ]
    """)
    flags = "--keep-going", "--max-restarts", 2, "--ship", "../streamed"
    result = pyrun.ok(TWO, flags, ELSEWHERE, program)
    assert result.lines == ["1048576"] * 6 + ["700"] * 6 and "kept" not in result.stderr
    assert files(home) == {
        "checkpoint.a": "a0\na1\na2\n",
        "checkpoint.b": "b0\nb1\nb2\n",
        "in.a.dat": "input\na0\na1\na2\n",
        "in.b.dat": "input\nb0\nb1\nb2\n",
    }


def test_a_job_that_outlives_a_node_succeeds_and_names_what_that_one_keeps(pyrun, home):
    script = """
        echo $PYRUN_RESTART_COUNT >>$PYRUN_NODE
        case $PYRUN_NODE$PYRUN_RESTART_COUNT in
            ?0) exit 1;;
            a1) exec sleep 600;;
            b1) kill -KILL $(awk '/PPid/ {print $2}' /proc/$PPID/status); exec sleep 600;;
        esac
    """
    flags = "--nnodes", "1:2", "-ppn", 1, "--max-restarts", 1, "--keep-going"
    result = pyrun.ok(TWO, flags, "--no-python", ELSEWHERE, shell(script))
    assert files(home)["a"].startswith("0\n")
    assert files(home).get("b") or kept(result.stderr) == [("b", "0\n1\n")]


def test_when_the_head_is_lost_the_results_stay_and_their_place_is_named(pyrun):
    program = shell("echo 42 >result; echo up; exec sleep 600")
    with resident(pyrun, pretend("a:1")) as universe:
        job = universe.pyrun.start(ELSEWHERE, program)
        job.until_output("up")
        os.kill(universe.json("status")["pid"], signal.SIGKILL)
        job.finished().expect(125, "On a: If ranks wrote", "kept in $TMPDIR/pyrun-ship-*")
    pyrun.until_no_survivors()
    assert [path.name for path in pyrun.tmpdir.glob("pyrun-ship-*/*")] == ["result"]


def test_another_run_has_another_folder(pyrun, home):
    program = shell("echo $PYRUN_RESTART_COUNT >>checkpoint; [ $PYRUN_RESTART_COUNT = 1 ]")
    for _ in range(2):
        result = pyrun.ok("--max-restarts", 1, ELSEWHERE, "--fetch", "none", "-np", 1, program)
        assert kept(result.stderr) == [("checkpoint", "0\n1\n")]


@pytest.mark.parametrize("impostor", ['ln -s "$1" $PWD', 'mv "$1" $PWD; chown 12345 $PWD'])
def test_a_folder_that_is_not_the_users_is_neither_used_nor_fetched(
    pyrun, home, tmp_path, impostor
):
    if "chown" in impostor and os.geteuid():
        pytest.skip("Only root can give a folder away.")
    swap = f"rm -r $PWD; {impostor}; exit 1"
    text = f"echo $PWD; if [ $PYRUN_RESTART_COUNT = 0 ]; then {swap}; fi; touch result"
    (tmp_path / "other").mkdir()
    (tmp_path / "other/theirs").touch()
    program = shell(text, tmp_path / "other")
    first, second = pyrun.ok("--max-restarts", 1, ELSEWHERE, "-np", 1, program).stdout.split()
    assert first != second
    assert (os.listdir(first), os.listdir(home)) == (["theirs"], ["result"])


def test_a_spawned_job_gets_the_files_and_its_results_come_back(pyrun, home, tmp_path):
    (tmp_path / "streamed").write_bytes(bytes(1 << 20))
    program = rank_program("""
        me.spawn(["sh", "-c", "stat -c %s streamed >size"], np=1, cwd="/no/such/folder")
    """)
    pyrun.ok(TWO, ELSEWHERE, "--ship", "../streamed", "-np", 1, program)
    assert files(home) == {"size": "1048576\n"}


def test_the_python_api_ships_and_fetches(pyrun, home, tmp_path):
    (tmp_path / "streamed").write_bytes(bytes(1 << 20))
    code = """if 1:
        import pathlib, pyrun
        away = dict(np=1, cwd="/no/such/folder")
        with pyrun.Universe(hosts="localhost:1") as universe:
            jobs = []
            for name in "ab":  # A job ships what the file held when it was submitted.
                pathlib.Path("../streamed").write_text(name * (1 << 20))
                words = ["sh", "-c", f"head -c 2 streamed >{name}; touch other"]
                jobs.append(universe.submit(words, ship="../streamed", fetch=name, **away))
            assert [job.result().returncode for job in jobs] == [0, 0]
            universe.call(lambda: pathlib.Path("called").write_text("c"), **away)
    """
    pyrun.run(sys.executable, "-c", code).expect(0, "Did not fetch 1 file")
    assert files(home) == {"a": "aa", "b": "bb", "called": "c"}


@pytest.mark.slow
def test_sweeps_and_detached_jobs_ship_folders_and_name_their_results(pyrun, home):
    (home / "data").mkdir()
    (home / "data/x").write_text("x")
    line = "--ship", "data", "-n", 1, shell("cd $PYRUN_SHIPPED; cp data/x result")
    with resident(pyrun, pretend("a:1")) as universe:
        assert kept(universe.pyrun.ok("--sweep", "n=1,2", line).stderr) == [("result", "x")] * 2
        number = universe.pyrun.ok("--detach", line).stdout.strip()
        universe.tool("wait", number).expect(0)
        assert kept(universe.tool("logs", number).stderr) == [("result", "x")]
        os.truncate(home / "data/x", 33 << 20)
        for flags in ["--detach"], ["--sweep", "n=1,2"]:
            universe.pyrun(flags, line).expect(125, "can ship 32 MiB")
            universe.pyrun(flags, "--fetch", "x", "true").expect(125, "cannot fetch")


def test_each_copy_ships_its_own_files_and_names_its_results(pyrun, home):
    runner, started = copies.static(pyrun), []
    for number in range(2):
        (home / f"data{number}").write_bytes(bytes((1 + number) << 20))
        line = "--ship", f"data{number}", shell("cd $PYRUN_SHIPPED; stat -c %s data* >size")
        started.append(runner.start("--node-rank", number, "--no-python", line))
    said = "".join(result.expect(0).stderr for result in copies.results(started))
    assert kept(said) == [("size", "1048576\n"), ("size", "2097152\n")]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--fetch", "../x"], "only what lies in the job's scratch folder"),
        (["--fetch", "/etc/*"], "only what lies in the job's scratch folder"),
        (["--fetch-limit", "much"], "such as 500M"),
        (["--ship", "/"], "whole file system"),
    ],
)
def test_what_makes_no_sense_is_refused(pyrun, flags, words):
    pyrun(flags, "true").expect(125, words)


def test_what_a_rank_wrote_in_the_directory_itself_keeps_its_name(pyrun, home):
    program = shell('[ $PYRUN_NODE = a ] || cd "$PYRUN_SHIPPED"; echo $PYRUN_NODE >log.txt')
    pyrun.ok(TWO, "--ship", "../in.dat", program)
    assert files(home) == {"log.txt": "a\n", "log.b.txt": "b\n"}


def test_the_longest_name_has_room_for_a_hosts(pyrun, home):
    pyrun.ok(TWO, ELSEWHERE, shell(f"echo $PYRUN_NODE >{'x' * 251}.txt"))
    assert files(home) == {f"{'x' * 249}.{host}.txt": f"{host}\n" for host in "ab"}


def test_on_standby_a_restart_does_not_take_the_folder_of_an_earlier_run(pyrun, home):
    with standing_by(pyrun) as warm:
        warm = warm.using(ELSEWHERE, "-n", 1, "--max-restarts", 1)
        first = warm.ok("--fetch", "none", shell("echo changed >in.dat"))
        second = warm.ok(shell("cat in.dat; [ $PYRUN_RESTART_COUNT = 1 ]"))
    assert second.stdout == "input\n" * 2
    assert (kept(first.stderr), files(home)) == ([("in.dat", "changed\n")], {})


@pytest.mark.parametrize("in_a_job", [False, True])
def test_in_a_batch_job_no_result_is_left_for_its_size(pyrun, home, monkeypatch, capfd, in_a_job):
    """A scheduler may clear the hosts' disks."""
    monkeypatch.chdir(home)
    monkeypatch.setattr("pyrun.client.fetching.DEFAULT_LIMIT", 1)
    if in_a_job:
        monkeypatch.setenv("FLUX_JOB_ID", "1")
    program = shell('cd "$PYRUN_SHIPPED"; cp in.dat out')
    api.run(program, np=1, ship=["../in.dat"])
    left = re.findall(r"kept in (\S+)", capfd.readouterr().err)
    assert (files(home), len(left)) == (({"out": "input\n"}, 0) if in_a_job else ({}, 1))
    for folder in left:
        shutil.rmtree(folder)


def test_a_folder_that_ranks_made_read_only_is_emptied(pyrun, home):
    pyrun.ok(ELSEWHERE, "-np", 1, shell("cp in.dat out; chmod a-w ."))
    assert files(home)["out"] == "input\n"
    pyrun.until_nothing_is_left()
