"""The time that ranks have to save and their helpers to finish, and who gets which signal."""

import gzip
import os
import signal
import socket

import pytest

from support import processes
from support.programs import REPORT, python, shell
from support.ways import every_way, every_way_of_python, ways

STUBBORN = python("""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM, signal.SIGRTMIN:
        signal.signal(number, lambda number, _: say(rank, "got", signal.Signals(number).name))
    report()
    wait()
""")


def settle(job, ranks=1):
    """Signals keep their order: once this one is back, all earlier ones have been dealt with."""
    seen = job.stdout.count("got SIGUSR1")
    job.send_signal(signal.SIGUSR1)
    job.until_output("got SIGUSR1", seen + ranks)


def test_a_handler_has_time_to_save_and_pyrun_says_whom_it_waits_for(pyrun):
    program = python("""
        def save(*_):
            time.sleep(5 * rank)
            open(f"saved{rank}", "w").close()
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
        report()
        wait()
    """)
    job = pyrun.start("-np", 2, program)
    job.until_ranks_report(2)
    job.send_signal(signal.SIGTERM)
    result = job.finished().expect(143, "Waiting up to 2", "for rank 1 on", "second Ctrl-C")
    assert (pyrun.cwd / "saved1").exists()
    assert "kill " not in result.stderr


@every_way
def test_the_cause_shows_while_other_ranks_are_still_saving(pyrun):
    job = pyrun.start("--grace", 600, "-np", 2, STUBBORN)
    saving, crashing = job.until_ranks_report(2)
    os.kill(crashing, signal.SIGKILL)
    job.until_output("rank 1 .* was killed by SIGKILL", stream="stderr")
    assert processes.alive(saving)
    os.kill(saving, signal.SIGKILL)
    job.finished().expect(137)


@pytest.mark.parametrize("wrapper", [[], shell('"$@"; true')], ids=["bare", "wrapped"])
def test_a_kill_names_the_grace_period(pyrun, wrapper):
    job = pyrun.start("--grace", 0.2, "-np", 1, wrapper, STUBBORN)
    job.until_ranks_report(1)
    job.send_signal(signal.SIGTERM)
    job.finished().expect(143, "had to kill", "--grace", "0.2 s")


def test_one_ctrl_c_counts_once_under_timeout(pyrun):
    job = pyrun.under("timeout", 600).start("-np", 1, STUBBORN, terminal=(24, 200))
    [pid] = job.until_ranks_report(1)
    job.write("\x03")
    job.until_output("second Ctrl-C")
    assert processes.alive(pid) and job.stdout.count("got SIGINT") == 1
    job.write("\x03")
    job.until(lambda: not processes.alive(pid), "the rank to be killed")
    assert "--grace gave" not in job.finished().stdout


def test_the_sigint_that_timeout_sends_twice_counts_once(pyrun):
    job = pyrun.under("timeout", 600).start("-np", 1, STUBBORN)
    [pid] = job.until_ranks_report(1)
    job.send_signal(signal.SIGINT)
    job.until_output("second Ctrl-C", stream="stderr")
    assert processes.alive(pid) and job.stdout.count("got SIGINT") == 1
    processes.kill([pid])


def test_a_sigint_that_the_caller_ignores_does_not_end_the_job(pyrun):
    job = pyrun.under(shell('trap "" INT; exec "$@"')).start("--grace", 0, "-np", 1, STUBBORN)
    job.until_ranks_report(1)
    job.send_signal(signal.SIGINT)
    settle(job)
    settle(job)
    assert "SIGINT" not in job.stdout


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGRTMIN])
def test_any_signal_that_ranks_can_survive_is_passed_on(pyrun, number):
    job = pyrun.start("--grace", 0, "-np", 2, STUBBORN)
    job.until_ranks_report(2)
    job.send_signal(number)
    job.until_output(f"got {number.name}", 2)
    settle(job, 2)


# Its worker is there before its handler, as a DataLoader's may be, and dies of any signal.
WITH_WORKER = python("""
    import subprocess
    worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    def save(number, _):
        time.sleep(0.2)
        worker.stdin.write(b"state")
        say("saved", worker.stdout.read(5).decode())
        if number == signal.SIGTERM:
            os._exit(0)
    idler = subprocess.Popen(["sh", "-c", "trap 'echo idler got TERM; exit' TERM; "
        "touch idling; sleep 600 & wait"])
    signal.signal(signal.SIGUSR1, save)
    signal.signal(signal.SIGTERM, save)
    wait_for("idling")
    report()
    wait()
""")


@every_way_of_python
def test_a_python_handler_can_still_use_its_workers(pyrun):
    job = pyrun.start("--grace", 600, "-np", 1, WITH_WORKER)
    job.until_ranks_report(1)
    job.send_signal(signal.SIGUSR1)
    job.until_output("saved state")
    job.send_signal(signal.SIGTERM)
    lines = job.finished().expect(143).stdout.splitlines()
    assert lines[1:] == ["saved state", "saved state", "idler got TERM"]


def test_so_can_one_behind_a_wrapper_script(pyrun):
    job = pyrun.start("--grace", 600, "-np", 1, shell('"$@"; true', WITH_WORKER))
    job.until_ranks_report(1)
    job.send_signal(signal.SIGTERM)
    assert job.finished().expect(143).stdout.splitlines()[1:] == ["saved state", "idler got TERM"]


# It cannot save until its child has gone, as at the end of `with ProcessPoolExecutor()`.
JOINS_ITS_CHILD = python("""
    import subprocess
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    child = subprocess.Popen(["sleep", "600"])
    try:
        report()
        wait()
    finally:
        child.wait()
        say("saved")
""")


@every_way_of_python
def test_ctrl_c_reaches_a_pythons_children_at_once(pyrun):
    job = pyrun.start("--grace", 600, "-np", 1, JOINS_ITS_CHILD)
    job.until_ranks_report(1)
    job.send_signal(signal.SIGINT)
    assert job.finished().expect(130).stdout.endswith("saved\n")


@pytest.mark.slow
def test_children_get_sigterm_in_time_if_their_python_only_waits(pyrun):
    job = pyrun.start("--grace", 12, "-np", 1, JOINS_ITS_CHILD)
    job.until_ranks_report(1)
    job.send_signal(signal.SIGTERM)
    assert job.finished().expect(143).stdout.endswith("saved\n")


def beside_a_crash(text):
    """Rank 1 is killed once rank 0 has opened its file."""
    return python(f"""
        if rank:
            wait_for("opened")
            os.kill(os.getpid(), signal.SIGKILL)
        with open("checkpoint", "wb", buffering=0) as file:
            open("opened", "w").close()
            {text}
        os.rename("checkpoint", "whole")
        wait()
    """)


@every_way_of_python
def test_a_rank_finishes_the_file_that_it_is_writing_when_another_fails(pyrun):
    program = beside_a_crash("for _ in range(30): file.write(bytes(1 << 18)); time.sleep(0.04)")
    pyrun("--grace", 600, "-np", 2, program).expect(137, "rank 1", "stopped rank 0")
    assert (pyrun.cwd / "whole").stat().st_size == 30 << 18


def test_a_rank_that_only_logs_is_not_waited_for(pyrun):
    program = beside_a_crash("while True: file.write(b'step\\n'); time.sleep(0.01)")
    pyrun("--grace", 600, "-np", 2, program).expect(137, "stopped rank 0")


WRITES_FOR_EVER = "while True: file.write(bytes(1 << 18)); time.sleep(0.04)"


@pytest.mark.slow
def test_one_that_never_stops_writing_gets_sigterm_within_the_grace_period(pyrun):
    result = pyrun("--grace", 6, "-np", 2, beside_a_crash(WRITES_FOR_EVER))
    assert "had to kill" not in result.expect(137, "stopped rank 0").stderr


def test_a_users_signal_does_not_wait_for_a_writer(pyrun):
    job = pyrun.start("--grace", 600, "-np", 1, beside_a_crash(WRITES_FOR_EVER))
    job.until((pyrun.cwd / "opened").exists)
    job.send_signal(signal.SIGTERM)
    job.finished().expect(143)


def test_the_workers_of_a_rank_that_had_to_be_killed_get_sigterm_first(pyrun):
    program = python("""
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.system("sh -c \\"trap 'echo got TERM; exit' TERM; touch up; sleep 600 & wait\\" & wait")
    """)
    job = pyrun.start("--grace", 0.2, "-np", 1, program)
    job.until((pyrun.cwd / "up").exists)
    job.send_signal(signal.SIGTERM)
    assert job.finished().expect(143, "had to kill rank 0", "sleep 600").stdout == "got TERM\n"


@every_way
@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.slow
def test_a_helper_finishes_what_its_rank_gave_it(pyrun, status):
    line = f"exec > >(sleep 2.5; gzip >out.gz); seq 1000; exit {status}"
    assert "stopped `" not in pyrun("-np", 1, "bash", "-c", line).expect(status).stderr
    assert gzip.decompress((pyrun.cwd / "out.gz").read_bytes()).split()[-1] == b"1000"


@pytest.mark.slow
def test_a_helper_that_works_is_waited_for_though_it_holds_no_output(pyrun):
    work = "for i in $(seq 16); do sleep 0.25; echo $i >>upload; done"
    result = pyrun.ok("-np", 1, shell(f"setsid sh -c '{work}' >/dev/null 2>&1 &"))
    assert (pyrun.cwd / "upload").read_text().split()[-1] == "16"
    assert "stopped" not in result.stderr


def left_behind(code):
    """A rank that starts this Python code, with none of its output, and exits."""
    return shell('"$@" >/dev/null 2>&1 &', *python(code))


@pytest.mark.parametrize(
    ("size", "listens"), [(100, False), (1 << 25, True)], ids=["for an answer", "for room"]
)
@pytest.mark.slow
def test_an_upload_that_waits_for_a_slow_server_is_waited_for(pyrun, size, listens):
    with socket.create_server(("127.0.0.1", 0)) as server:
        upload = left_behind(f"""
            import socket
            own = {listens} and socket.create_server(("127.0.0.1", 0))
            link = socket.create_connection({server.getsockname()})
            link.sendall(bytes({size}))
            link.recv(1)
            open("uploaded", "w").close()
        """)
        job = pyrun.start("--grace", 600, "-np", 1, upload)
        job.until_output("Waiting up to|pyrun stopped", stream="stderr")
        with server.accept()[0] as link:
            link.recv(size, socket.MSG_WAITALL)
            link.send(b"!")
    assert "stopped" not in job.finished().expect(0).stderr
    assert (pyrun.cwd / "uploaded").exists()


def test_a_helper_with_a_thread_that_waits_as_for_a_disk_is_waited_for(pyrun):
    os.mkfifo(pyrun.cwd / "slow")
    # Until its child has opened the FIFO, a thread in posix_spawn is in state D.
    writer = left_behind("""
        import threading
        def write():
            time.sleep(0.1)
            opening = os.POSIX_SPAWN_OPEN, 0, "slow", os.O_RDONLY, 0
            os.posix_spawnp("true", ["true"], os.environ, file_actions=[opening])
            open("written", "w").close()
        threading.Thread(target=write).start()
    """)
    job = pyrun.start("--grace", 600, "-np", 1, writer)
    job.until_output("Waiting up to|pyrun stopped", stream="stderr")
    with open(pyrun.cwd / "slow", "r+b", buffering=0):
        assert "stopped" not in job.finished().expect(0).stderr
    assert (pyrun.cwd / "written").exists()


@pytest.mark.parametrize(
    "code",
    [
        "own = create_server(('127.0.0.1', 0)); link = create_connection(OUTSIDE)",
        "own = socket(AF_UNIX); own.bind('own'); own.listen(); link = create_connection(OUTSIDE)",
        "own = create_server(('127.0.0.1', 0)); at = own.getsockname()\n"
        "link = own.accept() if os.fork() else own.close() or create_connection(at)",
    ],
    ids=["a server", "a server on a unix socket", "a server and its worker"],
)
@pytest.mark.slow
def test_an_idle_server_is_not_waited_for_though_it_has_connections(pyrun, code):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        program = f"from socket import *\nOUTSIDE = {outside.getsockname()}\n{code}\nsignal.pause()"
        pyrun("--grace", 600, "-np", 1, left_behind(program)).expect(0, "pyrun stopped")


@ways("plain", "nodes")
@pytest.mark.slow
def test_a_job_that_waits_for_its_helpers_has_not_stalled(pyrun):
    pyrun.ok("--stall-timeout", 2, "-np", 2, shell("(sleep 4; touch done$PYRUN_RANK) &"))
    assert sorted(path.name for path in pyrun.cwd.glob("done*")) == ["done0", "done1"]


def test_a_silent_rank_has_stalled_though_another_left_a_helper(pyrun):
    program = shell("sleep 600 & [ $PYRUN_RANK = 0 ] || wait")
    flags = "--launcher", "local", "-H", "a:1,b:1", "--stall-timeout", 1, "--grace", 1
    pyrun(flags, program).expect(124, "printed nothing")


HELPER = "trap 'touch terminated; exit' TERM; touch up; sleep 600 & wait"
UNTIL_UP = "until [ -e up ]; do sleep 0.02; done"


@ways("plain", "nodes")
def test_an_idle_helper_is_not_waited_for_but_gets_sigterm_and_is_named(pyrun):
    program = shell(f'setsid sh -c "{HELPER}" >/dev/null 2>&1 & {UNTIL_UP}')
    pyrun("--grace", 600, "-np", 1, program).expect(0, "pyrun stopped", "`sleep 600`")
    assert (pyrun.cwd / "terminated").exists()


def test_a_process_that_has_exited_is_not_named_among_the_killed(pyrun):
    with_a_zombie = python("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.waitid(os.P_PID, os.fork() or os._exit(0), os.WEXITED | os.WNOWAIT)
        report()
        wait()
    """)
    job = pyrun.start("--grace", 1, "-np", 1, shell('"$@"; exit', *with_a_zombie))
    job.until_ranks_report(1)
    job.send_signal(signal.SIGTERM)
    assert "``" not in job.finished().expect(143, "had to kill `python").stderr


@pytest.mark.slow
def test_a_helper_that_holds_the_output_gets_the_whole_grace_period(pyrun):
    job = pyrun.start("--grace", 5, "-np", 1, shell(f'sh -c "{HELPER}" & {UNTIL_UP}'))
    job.finished().expect(0, "Waiting up to", "pyrun stopped", "`sleep 600`", "5 s (--grace)")
    assert (pyrun.cwd / "terminated").exists()


@ways("plain", "nodes")
def test_a_warning_comes_before_the_time_limit(pyrun):
    flags = "--timeout", 600, "--warn-signal", "USR1@597", "--grace", 0
    job = pyrun.start(flags, "-np", 2, shell(f"trap 'echo warned; exit' USR1; {REPORT}; sleep 600"))
    assert job.finished().expect(138, "Sending SIGUSR1", "597 s").stdout.count("warned") == 2


def test_a_warning_that_cannot_come_is_no_secret(pyrun):
    job = pyrun.start("--warn-signal", "sigusr1@5m", "-np", 1, "sleep", 600)
    job.until_output("will not send SIGUSR1: the job has no --timeout", stream="stderr")


@pytest.mark.slow
@pytest.mark.parametrize("text", ["USR1", "@5m", "KILL@5m", "USR9@5", "99@5", "USR1@x", "USR1@1h"])
def test_a_wrong_warning_is_refused(pyrun, text):
    pyrun("--timeout", "1h", "--warn-signal", text, "true").expect(125, "--warn-signal", text)


@pytest.mark.parametrize(
    ("flags", "name"), [([], "train.py`"), (["--preload", "json"], "(forked by a rank)")]
)
def test_a_worker_is_not_named_by_pyruns_own_scripts(pyrun, flags, name):
    script = "import os, signal; os.fork() or (os.close(1), os.close(2), signal.pause())"
    (pyrun.cwd / "train.py").write_text(script)
    result = pyrun(flags, "--grace", 1, "-np", 1, "train.py")
    result.expect(0, "pyrun stopped", name)
    assert "inside/" not in result.stderr
