"""Which lines are copies, and where options and platforms tell them to meet."""

import json
import shlex

import pytest

from pyrun.launcher.options.command_line import parse
from pyrun.protocol.errors import UsageError

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "1", "SLURM_STEP_NODELIST": "n[1-3]"}
SRUN |= {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NUM_NODES": "3"}
SKY = {"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NUM_NODES": "2"}
SKY |= {"SKYPILOT_NODE_IPS": "10.0.0.5\n10.0.0.6"}
VOLCANO = {
    "RANK": "1",
    "WORLD_SIZE": "2",
    "MASTER_ADDR": "job-master-0.job",
    "MASTER_PORT": "23456",
}
PET = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "j-0.j", "PET_MASTER_PORT": "9"}
POOLS = {"workerpool0": ["chief:2222"], "workerpool1": ["a:2222", "b:2222"], "workerpool2": ["p:1"]}
VERTEX = {
    "CLUSTER_SPEC": json.dumps({"cluster": POOLS, "task": {"type": "workerpool1", "index": 1}})
}
EACH = "--nproc-per-node 8"


def meeting(line, env):
    found = parse([*shlex.split(line), "train.py"], env).meeting
    return found and (found.endpoint, found.nodes, found.node_rank, found.fixed)


@pytest.mark.parametrize(
    ("line", "env", "expected"),
    [
        ("--nnodes 2 --node-rank 1 --master-addr a", {}, ("a:29500", "2", 1, True)),
        (f"--nnodes 2 --master-addr a {EACH}", {}, ("a:29500", "2", 0, True)),
        ("--nnodes 2 --node-rank 1 --rdzv-endpoint a:5", {}, ("a:5", "2", 1, True)),
        ("--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint a", {}, ("a:29400", "1:4", None, False)),
        ("--nnodes 2 --rdzv-endpoint [fd00::1]:5", {}, ("[fd00::1]:5", "2", None, False)),
        ("", PET, ("j-0.j:9", "2", 1, True)),
        (EACH, SRUN, ("n1:20708", "3", 2, True)),
        ("-N 4 --master-port 5", SRUN, ("n1:5", "3", 2, True)),
        (
            "--nnodes 3 --node-rank 0 --rdzv-backend c10d --rdzv-endpoint n2",
            SRUN,
            ("n2:29400", "3", 2, False),
        ),
        (EACH, SKY, ("10.0.0.5:29500", "2", 1, True)),
        (
            EACH,
            {"SM_HOSTS": '["algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-2"},
            ("algo-1:7777", "2", 1, True),
        ),
        (EACH, VERTEX, ("chief:2222", "3", 2, True)),
        (EACH, VOLCANO, ("job-master-0.job:23456", "2", 1, True)),
        (
            EACH,
            VOLCANO | {"NODE_RANK": "1", "LOCAL_RANK": "0"},
            ("job-master-0.job:23456", "2", 1, True),
        ),
        (
            EACH,
            {"VC_TASK_INDEX": "1", "VC_W_HOSTS": "j-w-0.j,j-w-1.j"},
            ("j-w-0.j:29500", "2", 1, True),
        ),
        (
            EACH,
            {"HOSTNAME": "j-a-0", "VC_A_HOSTS": "j-a-0.j", "VC_MASTER_HOSTS": "m.j"},
            ("m.j:29500", "2", 1, True),
        ),
        (
            "--nnodes 4 --master-addr j-0.j",
            {"JOB_COMPLETION_INDEX": "3"},
            ("j-0.j:29500", "4", 3, True),
        ),
    ],
)
def test_a_copy_finds_its_place(line, env, expected):
    assert meeting(line, env) == expected


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("-n 8", SKY),
        ("", SKY),
        (f"-H a,b {EACH}", SKY),
        (f"-H a,b {EACH}", PET),
        (f"--standalone {EACH}", SKY),
        (f"--standalone {EACH}", PET),
        (f"--nnodes 1 {EACH}", SKY),
        (f"--platform none {EACH}", SKY),
        (EACH, SKY | {"PYRUN_RANK": "0"}),
        (EACH, PET | {"PYRUN_RANK": "0"}),
        (EACH, VOLCANO | {"LOCAL_RANK": "1"}),
        (EACH, VOLCANO | {"MASTER_ADDR": "localhost"}),
        (EACH, {"JOB_COMPLETION_INDEX": "3"}),
        (f"--nnodes 2 --master-addr a -H a,b {EACH}", {}),
    ],
)
def test_other_lines_are_no_copies(line, env):
    assert meeting(line, env) is None


@pytest.mark.parametrize(
    ("line", "env", "fact"),
    [
        ("--nnodes 2 --node-rank 2", {}, "from 0 to 1"),
        ("--node-rank 1", {}, "--nnodes"),
        ("--nnodes 2 --node-rank 1 -n 4", {}, "--nproc-per-node"),
        ("--nnodes 2 --rdzv-backend etcd --rdzv-endpoint a", {}, "c10d"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint a:0", {}, "a port from 1"),
        ("--nnodes 2 --node-rank 0 --rdzv-conf timeout=soon", {}, "in seconds"),
        (f"--nnodes 4 {EACH}", SRUN, "--nnodes 3"),
        ("--nnodes 3 --rdzv-backend c10d --rdzv-endpoint localhost:5", SRUN, "meet at localhost"),
        (f"--nnodes 2 {EACH}", {"JOB_COMPLETION_INDEX": "1"}, "--master-addr"),
        ("", PET | {"PET_NNODES": "two"}, "PET_NNODES cannot be"),
        (EACH, SRUN | {"SLURM_STEP_NUM_TASKS": "12"}, "--ntasks-per-node 1"),
        (EACH, SKY | {"SKYPILOT_NODE_RANK": "x"}, "--platform none"),
        (EACH, {"SM_HOSTS": "algo-1"}, "--platform none"),
    ],
)
def test_a_wrong_line_is_refused_with_the_remedy(line, env, fact):
    with pytest.raises(UsageError, match=fact):
        meeting(line, env)
