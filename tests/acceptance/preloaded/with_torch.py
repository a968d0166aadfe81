"""Trains with DistributedDataParallel, on what a DataLoader's worker gives."""

import numpy as np
import torch
import torch.distributed as dist
from report import report

unseeded = [torch.rand(1, dtype=torch.double).item(), np.random.rand()]
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
workers = {"num_workers": 1, "multiprocessing_context": "fork"}  # Not the default from 3.14.
for batch in torch.utils.data.DataLoader(torch.rand(8, 4), 2, shuffle=True, **workers):
    optimizer.zero_grad()
    model(torch.dropout(batch, 0.5, True)).square().mean().backward()
    optimizer.step()
report([model.module.weight.tolist(), torch.get_num_threads()], unseeded)
dist.destroy_process_group()
