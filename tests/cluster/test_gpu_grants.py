"""Each node of a Slurm job has its own GPUs, and the user may choose among them."""

import pytest

from support.programs import script, shell

SHOW = shell('echo "$PYRUN_NODE [$CUDA_VISIBLE_DEVICES]"')


@pytest.mark.parametrize(
    ("prefix", "flags", "seen"),
    [
        ("", [], "0,1"),
        ("CUDA_VISIBLE_DEVICES=1", [], "1"),
        ("CUDA_VISIBLE_DEVICES=", [], ""),
        ("", ["--gpus-per-rank", 1], "0"),
        ("CUDA_VISIBLE_DEVICES=1", ["--gpus-per-rank", 1], "1"),
    ],
)
def test_a_batch_scripts_own_list_holds_on_every_node(slurm, pyrun, tmp_path, prefix, flags, seen):
    batch = script(tmp_path / "batch", f"{prefix} {pyrun.line(flags, SHOW)}")
    slurm.pyrun.run("sbatch", "--wait", "-N2", "--gres=gpu:2", "-o", "log", batch).expect(0)
    lines = sorted((tmp_path / "log").read_text().splitlines())
    assert lines == [f"node01 [{seen}]", f"node02 [{seen}]"]


def test_the_first_nodes_grant_is_not_copied_to_the_others(slurm, pyrun, tmp_path):
    batch = script(tmp_path / "batch", pyrun.line(SHOW))
    uneven = "-N1", "--gres=gpu:1", "-o", "log", ":", "-N1", "--gres=gpu:2"
    slurm.pyrun.run("sbatch", "--wait", uneven, batch).expect(0)
    lines = (tmp_path / "log").read_text().splitlines()
    assert sorted(line.split()[1] for line in lines) == ["[0,1]", "[0]"]
