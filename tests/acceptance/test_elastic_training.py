"""Real DDP jobs with one copy of pyrun on each host, and the Kubernetes files."""

import json
import re
import subprocess

import pytest

from pyrun.launcher.options.command_line import parse
from support.copies import crash, on, results
from support.programs import EXAMPLES

SCRIPT = EXAMPLES / "elastic_ddp.py"
STEPS = 250
SLOW = 180  # Seconds: every attempt imports PyTorch on every host.


@pytest.fixture(scope="module")
def right(torch_python, tmp_path_factory):
    """The result of one process that nothing disturbs, without pyrun."""
    env = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "0"}
    argv = [torch_python, SCRIPT, f"--steps={STEPS}", "--pause=0"]
    text = subprocess.check_output(argv, env=env, cwd=tmp_path_factory.mktemp("alone"), text=True)
    return text.splitlines()[-1]


@pytest.mark.parametrize("kind", ["static", "c10d", "variables", "srun"])
def test_each_kind_of_line(slurm, torch_python, right, kind):
    work = "--python", torch_python, SCRIPT, f"--steps={STEPS}", "--pause=0"

    def start(rank):
        runner = on(slurm, slurm.nodes[rank])
        if kind == "static":
            return runner.start("--nnodes=2", f"--node-rank={rank}", "--master-addr=node01", work)
        if kind == "c10d":
            meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=node01:29400", "--rdzv-id=7"
            return runner.start("--nnodes=2", meeting, work)
        env = {"PET_NNODES": 2, "PET_NODE_RANK": rank, "PET_MASTER_ADDR": "node01"}
        return runner.start(work, env=env)

    if kind == "srun":
        srun = slurm.pyrun.under("srun", "-N2", "--ntasks-per-node=1")
        copies = [srun.start("--nproc-per-node=1", work)]
    else:
        copies = [start(1), start(0)]
    lines = [line for copy in copies for line in copy.finished(SLOW).expect(0).lines]
    lines = [line for line in lines if not line.startswith("[Gloo]")]  # Some releases chatter.
    assert sorted(lines) == [*(f"Rank {rank} of 2 starts at step 0" for rank in (0, 1)), right]


def test_a_job_outlives_the_loss_of_a_worker_twice_and_of_its_head(cluster, torch_python, right):
    def join(host):
        meeting = "--nnodes=2:3", "--rdzv-backend=c10d", "--rdzv-endpoint=node01"
        flags = "--heartbeat-timeout=6", "--grace=3", "--python", torch_python
        return on(cluster, host).start(meeting, flags, SCRIPT, f"--steps={STEPS}")

    attempts = 0

    def trains_on(size):
        nonlocal attempts
        attempts += 1
        found = steady.until_output(r"Rank 1 of (\d) starts", attempts, timeout=SLOW)
        assert found[-1] == str(size)
        seen = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        steady.until(lambda: checkpoint.exists() and checkpoint.stat().st_mtime_ns != seen)

    checkpoint = cluster.pyrun.cwd / "checkpoint.pt"
    _, steady, _ = map(join, cluster.nodes[:3])
    trains_on(3)
    crash(cluster, "node03")
    trains_on(2)
    worker = join("node03")
    trains_on(3)
    cluster.cut("node03")
    trains_on(2)
    cluster.heal("node03")
    trains_on(3)
    crash(cluster, "node01")
    for copy in steady, worker:
        copy.until_output("Waiting for the head", stream="stderr")
    head = join("node01")
    trains_on(3)
    head.until_output("^y = ", timeout=SLOW)

    first, second, _ = (each.expect(0) for each in results([head, steady, worker]))
    assert first.stdout.splitlines()[-1] == right
    steps = list(map(int, re.findall(r"at step (\d+)", second.stdout)))
    assert steps == sorted(set(steps))


def test_the_kubernetes_files_fit_the_schema_and_describe_a_copy(environment):
    python = environment("kubernetes", "kubernetes-validate") / "bin/python"
    check = """if True:
        import json, sys, kubernetes_validate, yaml
        from kubernetes_validate.utils import latest_version
        documents = list(yaml.safe_load_all(open(sys.argv[1])))
        for document in documents:
            kubernetes_validate.validate(document, latest_version(), strict=True)
        print(json.dumps(documents))
    """
    text = subprocess.check_output([python, "-c", check, EXAMPLES / "kubernetes/job.yaml"])
    _, service, job = json.loads(text)
    [container] = job["spec"]["template"]["spec"]["containers"]
    meeting = parse(container["command"][1:], {"JOB_COMPLETION_INDEX": "2"}).meeting
    assert meeting.host == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert (meeting.most, meeting.node_rank) == (job["spec"]["completions"], 2)
