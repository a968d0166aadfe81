"""with_lightning.py NODES DEVICES: fits a line, on data that Lightning deals to the ranks."""

import sys

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return (self.layer(batch) - 2 * batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


nodes, devices = map(int, sys.argv[1:])
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=nodes, devices=devices, max_epochs=1, **quiet
)
trainer.fit(model := Line(), torch.utils.data.DataLoader(torch.rand(8, 1)))
rank, size, steps = trainer.global_rank, trainer.world_size, trainer.global_step
print(f"trained: rank {rank} of {size}, {steps} steps, weight {model.layer.weight.item()}")
