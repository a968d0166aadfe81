"""Training that survives the end of a Slurm job: on SIGUSR1 it saves and exits.

docs/batch.md has its sbatch script. Its arguments are the number of steps, and the seconds that a
save takes.
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

CHECKPOINT = "checkpoint.pt"
steps, saving_time = int(sys.argv[1]), float(sys.argv[2])
warned = False


def note_warning(*_):
    global warned
    warned = True
    print(f"Rank {os.environ['RANK']} got SIGUSR1")


signal.signal(signal.SIGUSR1, note_warning)
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
first = 0
if os.path.exists(CHECKPOINT):
    first, weights, momentum = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
    optimizer.load_state_dict(momentum)

for step in range(first, steps):
    # The signal reaches the ranks at slightly different times. They must save at the same step.
    any_warned = torch.tensor(int(warned))
    dist.all_reduce(any_warned)
    if any_warned:
        time.sleep(saving_time)  # Stands for a large model.
        if rank == 0:
            torch.save([step, model.state_dict(), optimizer.state_dict()], f"{CHECKPOINT}.new")
            os.replace(f"{CHECKPOINT}.new", CHECKPOINT)
            print(f"Saved at step {step}")
        break
    torch.manual_seed(step * dist.get_world_size() + rank)
    batch = torch.randn(16, 8)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
    optimizer.step()
    if rank == 0:
        print(f"Step {step}")
    time.sleep(float(os.environ.get("STEP_TIME", 0)))
else:
    if rank == 0:
        print(f"Result {model.module.weight.sum().item():.6f}")
        open("finished", "w").close()
dist.destroy_process_group()
