"""One copy of pyrun on each node. Here the nodes are all this machine; see also tests/cluster."""

import json
import signal
import socket

import pytest

from support import processes
from support.copies import ATTEMPT, ELASTIC, SECRET, free_port, results, static
from support.mpi_checks import CHECKS, QUICK, sum_of
from support.programs import REPORT_AND_WAIT, python, shell

PLACE = shell("echo $RANK $WORLD_SIZE $GROUP_RANK $LOCAL_WORLD_SIZE $TONE")


def start_all(job, *args, nodes=2, **options):
    return [job.start("--node-rank", rank, *args, **options) for rank in range(nodes)]


@pytest.mark.slow
def test_each_copy_runs_its_own_command_and_prints_its_own_ranks(pyrun):
    job = static(pyrun)
    second = job.start("--node-rank", 1, "--nproc-per-node", 2, PLACE, env={"TONE": "blue"})
    second.until_output("Waiting for the head at 127.0.0.1", stream="stderr")
    first = job.ok("--node-rank", 0, "--nproc-per-node", 1, PLACE, env={"TONE": "red"})
    assert (first.stdout, first.stderr) == ("0 3 0 1 red\n", "")
    assert second.finished().expect(0).lines == ["1 3 1 2 blue", "2 3 1 2 blue"]
    pyrun.until_nothing_is_left()


def test_copies_without_numbers_are_given_some(pyrun):
    job = pyrun.using(
        "--nnodes", 3, "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}"
    )
    copies = [
        job.start("--rdzv-id=run7", "--node-rank=0", shell("echo $RANK $TORCHELASTIC_RUN_ID"))
        for _ in "abc"
    ]
    assert sorted(each.expect(0).stdout for each in results(copies)) == [
        f"{n} run7\n" for n in range(3)
    ]


def test_the_ranks_get_another_port_than_the_copies_and_never_the_secret(pyrun):
    port = free_port()
    env = SECRET | {"PET_NNODES": 2, "PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": port}
    line = "-v", "-x", "PYRUN_*", "--report", "/dev/stdout", "env"
    copies = [pyrun.start(line, env=env | {"PET_NODE_RANK": rank}) for rank in (0, 1)]
    for rank, result in enumerate(results(copies)):
        assert f"RANK={rank}" in result.expect(0).lines
        assert f"MASTER_PORT={port}" not in result.lines
        assert SECRET["PYRUN_SECRET"] not in result.stdout + result.stderr


@pytest.mark.slow
def test_an_mpi_program_forms_one_world(pyrun, mpi):
    copies = start_all(static(pyrun), "-N", 2, mpi.compile(CHECKS), "allreduce", env=QUICK)
    assert [each.expect(0).stdout for each in results(copies)] == [sum_of(4), ""]


def test_the_rank_api_spawns_and_gathers_across_copies(pyrun):
    program = python("""
        import pyrun
        me = pyrun.init()
        say(me.allgather(os.environ["TONE"]))
        if rank == 0:
            me.spawn(["sh", "-c", "touch spawned-$TONE"])
        wait_for("spawned-red")
    """)
    job = static(pyrun).using("--nproc-per-node", 1)
    tones = enumerate(("red", "blue"))
    copies = [job.start("--node-rank", n, program, env={"TONE": tone}) for n, tone in tones]
    assert [each.expect(0).stdout for each in results(copies)] == ["['red', 'blue']\n"] * 2


def test_every_copy_shows_the_cause_and_exits_with_its_status(pyrun):
    program = shell("if [ $RANK = 2 ]; then echo no such mesh >&2; exit 7; fi; exec sleep 600")
    for result in results(start_all(static(pyrun, 3), program, nodes=3)):
        result.expect(7, "rank 2", "no such mesh")


def test_a_copy_that_finishes_early_waits_for_the_rest(pyrun):
    early, late = start_all(
        static(pyrun), python("report(); rank and (wait_for('go'), sys.exit(5))")
    )
    early.until_ranks_report(1)
    late.until_ranks_report(1)
    (pyrun.cwd / "go").touch()
    early.finished().expect(5, "rank 1")


def test_a_copy_that_cannot_place_its_ranks_tells_the_others(pyrun):
    job = static(pyrun)
    wrong = job.start(
        "--node-rank", 1, "--nproc-per-node", "gpu", "true", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    job("--node-rank", 0, "true").expect(125, "cannot run", "GPU")
    wrong.finished().expect(125, "GPU")


def test_output_far_beyond_the_window_and_input_pass_whole(pyrun):
    program = shell("if [ $RANK = 0 ]; then wc -c; else head -c 9000000 /dev/zero; fi")
    first, second = results(start_all(static(pyrun), program, input=b"x" * 900_000))
    assert first.expect(0).stdout == "900000\n"
    assert len(second.expect(0).stdout_bytes) == 9_000_000


def test_a_time_limit_shows_stacks_on_every_copy(pyrun):
    program = python("def stuck_here(): wait()\nstuck_here()")
    for result in results(start_all(static(pyrun), "--timeout", 3, program)):
        result.expect(124, "time limit", "stuck_here")


@pytest.mark.slow
def test_output_on_one_node_is_no_stall_for_the_others(pyrun):
    program = shell("for n in 1 2 3 4 5 6 7 8 9 10; do sleep 0.5; [ $RANK = 0 ] || echo $n; done")
    for result in results(start_all(static(pyrun), "--stall-timeout", 3, program)):
        result.expect(0)
    for result in results(start_all(static(pyrun), "--stall-timeout", 1, "sleep", 600)):
        result.expect(124, "printed nothing")


def test_copies_keep_their_files_apart(pyrun):
    flags = "--output-dir", "out", "--log-dir", "logs", "--tee", 1, "--bind-to", "core"
    for result in results(
        start_all(static(pyrun), flags, "-N", 1, "--display-map", shell("echo $RANK"))
    ):
        result.expect(0, "2 ranks on 2 nodes")
    for pattern in "out/**/rank.*.stdout", "logs/*/attempt_0/0/stdout.log":
        assert sorted(path.read_text() for path in pyrun.cwd.glob(pattern)) == ["0\n", "1\n"]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ending_one_copy_ends_the_job(pyrun, victim, number):
    copies = start_all(static(pyrun), REPORT_AND_WAIT)
    for copy in copies:
        copy.until_ranks_report(1)
    copies[victim].send_signal(number)
    fact = "was killed" if number == signal.SIGKILL else "sent to the copy on"
    copies[1 - victim].finished().expect(143, "SIGTERM", fact)
    pyrun.until_nothing_is_left()


def test_ranks_that_save_after_ctrl_c_get_no_second_signal(pyrun):
    program = python("""
        try:
            report(), wait()
        except KeyboardInterrupt:
            wait_for("go"), say("saved")
    """)
    first, second = start_all(static(pyrun), "--max-restarts", 1, program)
    (other,), _ = first.until_ranks_report(1), second.until_ranks_report(1)
    second.send_signal(signal.SIGINT)
    first.until(lambda: not processes.alive(other), "the head's order to stop")
    (pyrun.cwd / "go").touch()
    assert "saved" in second.finished().expect(130).stdout
    first.until_output("Its copy got SIGINT", stream="stderr")


def test_a_copy_that_lacks_its_program_does_not_join_an_elastic_job(pyrun):
    meeting = f"--rdzv-endpoint=localhost:{free_port()}", "--rdzv-conf=last_call_timeout=0"
    job = pyrun.using(ELASTIC, "--nnodes", "1:2", meeting)
    first = job.start(ATTEMPT)
    first.until_output("attempt 0")
    for program in "./typo", "typo.py":
        job(program).expect(125, program, "has not joined")
    (pyrun.cwd / "finish").touch()
    assert first.finished().expect(0).stdout.count("attempt") == 1


def test_other_signals_reach_only_that_copys_ranks(pyrun):
    program = python(
        "signal.signal(signal.SIGUSR1, lambda *_: say('heard')); report(); wait_for('go')"
    )
    copies = start_all(static(pyrun), program)
    for copy in copies:
        copy.until_ranks_report(1)
    copies[1].send_signal(signal.SIGUSR1)
    copies[1].until_output("heard")
    (pyrun.cwd / "go").touch()
    assert [each.expect(0).stdout.count("heard") for each in results(copies)] == [0, 1]


class TestMeeting:
    @pytest.mark.slow
    def test_those_who_wait_say_who_is_missing_and_give_up_together(self, pyrun):
        job = static(pyrun, 4).using("--rdzv-conf", "timeout=6")
        for result in results([job.start("--node-rank", rank, "true") for rank in (0, 2)]):
            result.expect(125, "Waiting", "Gave up after 6 s", "Missing: node ranks 1,3")

    @pytest.mark.slow
    def test_the_head_says_that_it_turned_away_a_copy_with_another_secret(self, pyrun):
        job = pyrun.using("--nnodes", 2, "--master-port", free_port())
        wrong = job.start("--node-rank", 1, "true", env=SECRET)
        wrong.until_output("Waiting for the head", stream="stderr")
        head = job("--node-rank", 0, "--rdzv-conf", "timeout=6", "true")
        head.expect(125, "from 127.0.0.1 was turned away", "PYRUN_SECRET")
        wrong.finished().expect(125, "another secret")

    @pytest.mark.slow
    def test_waiting_ends_at_a_signal(self, pyrun):
        for rank in 0, 1:
            copy = static(pyrun).start("--node-rank", rank, "true")
            copy.until_output("Waiting", stream="stderr")
            copy.send_signal(signal.SIGTERM)
            copy.finished().expect(143)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("flags", "env", "facts"),
        [
            (["--nnodes", 2, "--node-rank", 0], {}, ["Two copies have node rank 0"]),
            (["--nnodes", 3, "--node-rank", 1], {}, ["--nnodes 3", "has 2"]),
            (["--nnodes", 2, "--node-rank", 1, "--timeout", 9], {}, ["same --timeout"]),
            (["--nnodes", 2, "--node-rank", 1], SECRET, ["another secret", "pyorted secret"]),
            (["--nnodes", 2, "--node-rank", 1, "--rdzv-id", "x"], {}, ["another job", "'x'"]),
        ],
    )
    def test_a_wrong_copy_is_told_at_once_and_disturbs_nothing(self, pyrun, flags, env, facts):
        job = pyrun.using("--master-port", port := free_port())
        head = job.start("--nnodes", 2, "--node-rank", 0, "true")
        head.until(lambda: listens(port), "the head")
        job(flags, "true", env=env).expect(125, *facts)
        job.ok("--nnodes", 2, "--node-rank", 1, "true")
        head.finished().expect(0)

    @pytest.mark.parametrize("change", ["RELEASE = '9.9'", "PROTOCOL = 99"])
    def test_another_release_is_named(self, pyrun, change):
        (pyrun.cwd / "sitecustomize.py").write_text(
            f"import pyrun.protocol.version as v; v.{change}"
        )
        job = static(pyrun)
        job.start("--node-rank", 0, "true")
        job("--node-rank", 1, "true", env={"PYTHONPATH": pyrun.cwd}).expect(125, "release", "9")

    @pytest.mark.slow
    def test_a_taken_port_is_named(self, pyrun):
        with socket.create_server(("", 0)) as other:
            flags = "--nnodes", 2, "--node-rank", 0, "--master-port", other.getsockname()[1]
            pyrun(flags, "true").expect(125, "another program has that port", "--master-port")

    def test_a_secret_is_the_same_from_a_variable_and_from_a_file(self, pyrun):
        secret = pyrun.pyorted("secret").expect(0).stdout
        (pyrun.cwd / "secret").write_bytes(b"\xef\xbb\xbf" + secret.replace("\n", "\r\n").encode())
        job = static(pyrun)
        head = job.start("--node-rank", 0, "true", env={"PYRUN_SECRET": secret.strip()})
        job.ok("--node-rank", 1, "--secret-file", "secret", "true")
        head.finished().expect(0)
        job("--node-rank", 0, "true", env={"PYRUN_SECRET": "short"}).expect(125, "16 or more")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class TestElastic:
    @pytest.fixture
    def join(self, pyrun):
        endpoint = "--rdzv-endpoint", f"localhost:{free_port()}"

        def join(is_host=0, nodes="2:3", *flags):
            conf = "--rdzv-conf", f"is_host={is_host},last_call_timeout=1"
            return pyrun.start(ELASTIC, endpoint, conf, "--nnodes", nodes, flags, ATTEMPT)

        return join

    @pytest.mark.slow
    def test_the_job_grows_and_shrinks_without_using_a_restart(self, pyrun, join):
        head, second = join(1, "2:3", "--report", "report.json"), join()
        second.until_output("attempt 0 rank 1 of 2")
        head.until_output("attempt 0 rank 0 of 2")
        third = join()
        for rank, copy in enumerate((head, second, third)):
            copy.until_output(f"attempt 1 rank {rank} of 3 counted 0")
        second.send_signal(signal.SIGTERM)
        assert second.finished().expect(143, "left").stdout.count("saved") == 2
        third.until_output("attempt 2 rank 1 of 2 counted 0")
        (pyrun.cwd / "finish").touch()
        head.finished().expect(0, "has joined", "left the job", "Attempt 3")
        third.finished().expect(0)
        assert json.loads((pyrun.cwd / "report.json").read_text())["restarts"] == 2

    def test_a_spare_takes_the_place_of_a_node_that_leaves(self, pyrun, join):
        head, second = join(1, "1:2"), join(0, "1:2")
        second.until_output("rank 1 of 2")
        spare = join(0, "1:2")
        spare.until_output("spare", stream="stderr")
        second.send_signal(signal.SIGKILL)
        spare.until_output("rank 1 of 2")
        (pyrun.cwd / "finish").touch()
        assert [each.status for each in results([head, spare])] == [0, 0]

    @pytest.mark.slow
    def test_the_count_of_restarts_outlives_the_head(self, pyrun, join):
        flags = "2:3", "--max-restarts", 1
        head, worker = join(1, *flags), join(0, *flags)
        worker.until_output("attempt 0")
        (pyrun.cwd / "fail").touch()
        for copy in head, worker:
            copy.until_output("attempt 1 rank . of 2 counted 1")
        head.send_signal(signal.SIGTERM)
        assert "saved" in head.finished().expect(143).stdout
        worker.until_output("Waiting for", stream="stderr")
        head = join(1, *flags)
        worker.until_output("attempt 2 rank 1 of 2 counted 1")
        (pyrun.cwd / "fail").touch()
        for result in results([head, worker]):
            result.expect(3, "rank 0")
