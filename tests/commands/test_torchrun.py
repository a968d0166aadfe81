"""torchrun's flags. tests/acceptance/test_torchrun_lines.py compares them with torchrun itself."""

import signal

import pytest

from pyrun.mappers.machine import count_cpus
from support.programs import REPORT, python, script, shell
from support.ways import every_way

BOTH = shell('echo "out $RANK"; echo "err $RANK" >&2')


@pytest.fixture
def torchrun(pyrun):
    return pyrun.using("--no-python", "--nproc-per-node", 2)


def files(folder):
    [run] = folder.iterdir()
    return {str(f.relative_to(run)): f.read_text() for f in run.rglob("*") if f.is_file()}


def test_tee_shows_and_keeps_and_redirects_only_keep(torchrun, tmp_path):
    result = torchrun.ok("--log-dir", "logs", "-t", "0:1", "-r", "1:3", "--role", "w", BOTH)
    assert (result.stdout, result.stderr) == ("[w0]:out 0\n", "err 0\n")
    assert files(tmp_path / "logs") == {
        "attempt_0/0/stdout.log": "out 0\n",
        "attempt_0/1/stdout.log": "out 1\n",
        "attempt_0/1/stderr.log": "err 1\n",
    }


def test_each_node_has_its_own_local_ranks_and_folder(torchrun, tmp_path):
    nodes = ["--launcher", "local", "-H", "a,b", "--log-dir", "logs"]
    template = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "$hostname/${rank}/$local_rank $x "}
    result = torchrun.ok(nodes, "--tee", 1, "--local-ranks-filter", 1, BOTH, env=template)
    assert result.lines == ["a/1/1 $x out 1", "b/3/1 $x out 3"]
    assert sorted(result.stderr.splitlines()) == ["err 1", "err 3"]
    [log] = tmp_path.glob("logs/*_b/attempt_0/0/stdout.log")
    assert log.read_text() == "out 2\n"


def test_filters_see_whole_lines(torchrun, tmp_path):
    program = shell('echo plum; printf ap; sleep 0.8; echo ple; printf "a,b"')
    flags = ["--log-dir", "logs", "--tee", "1:1", "--duplicate-stdout-filters", "apple,a,,b"]
    torchrun.ok(flags, program)
    found = files(tmp_path / "logs")["attempt_0/filtered_stdout.log"]
    assert found == "[default1]:apple\n[default1]:a,b\n"


def test_output_that_only_a_temporary_folder_has_is_pointed_to(torchrun):
    result = torchrun.ok("-r", 3, BOTH)
    [folder] = torchrun.tmpdir.iterdir()
    assert result.stdout == ""
    assert str(folder) in result.stderr
    assert files(folder)["attempt_0/1/stderr.log"] == "err 1\n"


def test_attempts_share_a_run_id_and_have_a_folder_each(torchrun, tmp_path):
    program = shell("""
        echo "$TORCHELASTIC_RUN_ID" > "$TORCHELASTIC_ERROR_FILE"
        test "$RANK$TORCHELASTIC_RESTART_COUNT" != 10
    """)
    torchrun.ok("--rdzv-id", "mine", "--max-restarts", 1, "--log-dir", "logs", program)
    assert next((tmp_path / "logs").iterdir()).name.startswith("mine_")
    found = files(tmp_path / "logs")
    assert found["attempt_0/1/error.json"] == found["attempt_1/1/error.json"] == "mine\n"


@every_way
def test_any_job_keeps_its_run_id_over_restarts(pyrun):

    code = 'say(os.environ["TORCHELASTIC_RUN_ID"]); sys.exit(1)'
    first, second = pyrun("-n", 1, "--max-restarts", 1, python(code)).expect(1).lines
    assert first == second


def test_without_logs_an_error_file_can_be_written_and_is_not_left(torchrun):
    torchrun.ok(shell('echo {} > "$TORCHELASTIC_ERROR_FILE"'))
    torchrun.until_nothing_is_left()


def test_the_defaults_are_one_node_one_rank_and_one_thread_each(pyrun, tmp_path):
    show = ["--no-python", shell('echo "$WORLD_SIZE ${OMP_NUM_THREADS-unset}"')]
    allocation = {"PBS_NODEFILE": tmp_path / "nodes", "PYRUN_LAUNCHER": "local"}
    (tmp_path / "nodes").write_text("a\na\nb\nb\n")
    assert pyrun.ok("--role", "w", show, env=allocation).lines == ["1 unset"]
    assert pyrun.ok("--nproc-per-node", 2, show, env=allocation).lines == ["2 1"] * 2


def test_variables_stand_for_flags(pyrun, tmp_path):
    env = {"PET_NPROC_PER_NODE": 2, "PET_TEE": 3, "PET_LOCAL_RANKS_FILTER": 1, "PET_ROLE": "a"}
    env |= {"PET_NO_PYTHON": 1, "PET_MODULE": 0, "PET_LOG_DIR": "logs"}
    script(tmp_path / "fit.py", "echo $ROLE_NAME")
    assert pyrun.ok("--role", "b", "./fit.py", env=env).stdout == "[b1]:b\n"


def test_a_signal_to_handle_ends_the_job_within_the_shutdown_timeout(torchrun):
    program = shell(f'trap "echo saving" USR1; {REPORT}; while :; do sleep 0.1; done')
    job = torchrun.start("--signals-to-handle", "SIGUSR1", "--shutdown-timeout", 1, program)
    job.until_ranks_report(2)
    job.process.send_signal(signal.SIGUSR1)
    assert job.finished(20).expect(128 + signal.SIGUSR1).stdout.count("saving") == 2


@pytest.mark.parametrize(("listed", "seen"), [(None, ["0 0", "0 1"]), ("5,3,1", ["0 3", "0 5"])])
def test_a_virtual_local_rank_sees_its_gpu_as_the_first(torchrun, listed, seen):
    program = shell('echo "$LOCAL_RANK $CUDA_VISIBLE_DEVICES"')
    env = {"CUDA_VISIBLE_DEVICES": listed}
    assert torchrun.ok("--virtual-local-rank", program, env=env).lines == seen


def test_a_virtual_local_rank_needs_a_gpu(torchrun):
    result = torchrun("--virtual-local-rank", BOTH, env={"CUDA_VISIBLE_DEVICES": "3"})
    assert result.expect(125, "local rank 1", "CUDA_VISIBLE_DEVICES=3").stdout == ""


def test_exclusive_numa_binding_gives_ranks_cores_of_their_own(torchrun):
    program = ["grep", "Cpus_allowed_list", "/proc/self/status"]
    masks = torchrun.ok("--numa-binding", "exclusive", program).lines
    assert len(set(masks)) == min(count_cpus()[0], 2)


def test_an_argument_can_end_in_the_local_rank(torchrun):
    assert torchrun.ok("echo", "cuda:${local_rank}", "x").lines == ["cuda:0 x", "cuda:1 x"]
    torchrun("echo", "${local_rank}.log").expect(0, "is left as it is", "LOCAL_RANK")


def test_local_addr_is_where_the_ranks_meet(torchrun):
    result = torchrun.ok("--standalone", "--local-addr", "127.0.0.7", shell("echo $MASTER_ADDR"))
    assert result.lines == ["127.0.0.7"] * 2


@pytest.mark.parametrize(
    ("flags", "facts"),
    [
        (["--tee", 4, "--local-ranks-filter", "a"], ["--tee cannot be '4'", "such as 0,1"]),
        (["-r", "1,0:2"], ["-r cannot be", "0:1,1:3"]),
        (["--log-dir", "/etc/passwd"], ["Cannot write to /etc/passwd", "--log-dir"]),
        (["--numa-binding", "node", "--cpus-per-rank", 1], ["--numa-binding binds"]),
    ],
)
def test_wrong_values_are_refused(torchrun, flags, facts):
    assert torchrun(flags, BOTH).expect(125, *facts).stdout == ""


@pytest.mark.parametrize("flags", [[], ["--preload", "colorsys"]])
def test_the_older_launch_module_gives_each_rank_its_number_as_an_argument(pyrun, flags):
    (pyrun.cwd / "fit.py").write_text("import sys; print(*sys.argv[1:])")
    line = *flags, "-m", "torch.distributed.launch", "--nproc_per_node=2"
    assert pyrun.ok(line, "fit.py", "x").lines == ["--local-rank=0 x", "--local-rank=1 x"]
    assert pyrun.ok(line, "--use_env", "fit.py", "x").lines == ["x", "x"]
