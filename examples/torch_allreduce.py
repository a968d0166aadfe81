"""PyTorch needs no set-up under pyrun:  pyrun -np 4 examples/torch_allreduce.py"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks add up to {total.item()}")
dist.destroy_process_group()
