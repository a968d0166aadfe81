"""PyTorch's own breakpoint, which makes a pdb of its own and opens /dev/stdin for it."""

from support.programs import python
from support.terminals import PDB, SIZE, enter

PROGRAM = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    secret = 40 + rank
    dist.breakpoint(1)
    say("rank", rank, "went on")
    dist.destroy_process_group()
"""


def test_it_stops_one_rank_on_another_host(cluster, torch_python):
    job = cluster.one_rank_each(2).start(python(PROGRAM, torch_python), terminal=SIZE)
    job.until_output(r"\[rank 1\] " + PDB, timeout=300)
    enter(job, "up\rp secret\r", r"^41\r")
    job.write("continue\r")
    assert job.finished().expect(0).stdout.count("went on") == 2
