"""Fits a line, on data that Accelerate deals to the ranks."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
line = torch.nn.Linear(1, 1)
model, optimizer, batches = accelerator.prepare(
    line, torch.optim.SGD(line.parameters(), lr=0.1), torch.utils.data.DataLoader(torch.rand(8, 1))
)
for batch in batches:
    optimizer.zero_grad()
    accelerator.backward((model(batch) - 2 * batch).square().mean())
    optimizer.step()
rank, size = accelerator.process_index, accelerator.num_processes
print(f"trained: rank {rank} of {size}, {len(batches)} steps, weight {line.weight.item()}")
accelerator.end_training()
