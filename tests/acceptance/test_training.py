"""Lightning, Accelerate and the Hugging Face Trainer, unmodified, on two hosts and at one rank."""

import re
from pathlib import Path

import pytest

PATIENCE = 300
SCRIPTS = Path(__file__).with_name("training")
SAMPLES = 8
OFFLINE = {"HF_HUB_OFFLINE": 1}

each_framework = pytest.mark.parametrize("framework", ["lightning", "accelerate", "trainer"])


def check_training(pyrun, torch_python, framework, nodes):
    """With a rank on each node. They must share out the data, and end with the same weights."""
    arguments = [nodes, 1] if framework == "lightning" else []
    script = SCRIPTS / f"with_{framework}.py"
    result = pyrun.ok("--python", torch_python, script, arguments, env=OFFLINE, timeout=PATIENCE)
    said = re.findall(r"trained: (.*), weight (.*)", result.stdout)
    steps = SAMPLES // nodes
    expected = [f"rank {rank} of {nodes}, {steps} steps" for rank in range(nodes)]
    assert sorted(who for who, _ in said) == expected
    assert len({weight for _, weight in said}) == 1


@each_framework
def test_two_hosts_under_slurm(slurm, torch_python, framework):
    salloc = slurm.pyrun.under("salloc", "--quiet", "-N2", "-n2", "--job-name", "fit")
    check_training(salloc, torch_python, framework, 2)


@each_framework
def test_one_rank(pyrun, torch_python, framework):
    check_training(pyrun.using("-n", 1), torch_python, framework, 1)
