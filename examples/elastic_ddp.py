"""Fits a line with DistributedDataParallel, and goes on from its checkpoint on any number of nodes.

On each node, with the checkpoint on a file system that they share:

    pyrun --nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint node01 examples/elastic_ddp.py

Stop a node while it runs, or add one. The ranks share out one batch, so the result is the same.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--pause", type=float, default=0.05, help="seconds, to let you break something")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
options = parser.parse_args()

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
x = torch.linspace(-1, 1, 60, dtype=torch.float64).unsqueeze(1)
y = 3 * x + 1

torch.manual_seed(0)
model, first = torch.nn.Linear(1, 1, dtype=torch.float64), torch.tensor(0)
if rank == 0 and options.checkpoint.exists():  # Other hosts may still see an older file.
    saved = torch.load(options.checkpoint)
    model.load_state_dict(saved["model"])
    first += saved["step"]
dist.broadcast(first, 0)
parallel = DistributedDataParallel(model)  # It gives all ranks the weights of rank 0.
print(f"Rank {rank} of {size} starts at step {int(first)}")

for step in range(int(first), options.steps):
    model.zero_grad()
    error = parallel(x[rank::size]) - y[rank::size]
    (error.square().sum() * size / len(x)).backward()
    with torch.no_grad():
        for weights in model.parameters():
            weights -= 0.005 * weights.grad
    if rank == 0:  # A crash leaves the old checkpoint or the new one, never half of one.
        draft = f"{options.checkpoint}.draft"
        torch.save({"model": model.state_dict(), "step": step + 1}, draft)
        os.replace(draft, options.checkpoint)
    time.sleep(options.pause)

if rank == 0:
    print(f"y = {model.weight.item():.9f} x + {model.bias.item():.9f}")
dist.destroy_process_group()
