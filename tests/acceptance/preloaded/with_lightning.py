"""Trains a tiny GPT-2 of transformers with Lightning, which reads RANK as it is imported."""

import lightning
import pytorch_lightning
import torch
from lightning.pytorch.utilities import rank_zero_only
from report import report
from transformers import GPT2Config, GPT2LMHeadModel


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
        self.gpt = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))

    def training_step(self, batch):
        return self.gpt(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


only = [
    each(lambda: "ran")() for each in (rank_zero_only, pytorch_lightning.utilities.rank_zero_only)
]
unseeded = [Model().gpt.lm_head.weight.double().sum().item()]
lightning.seed_everything(7)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, **quiet)
trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.randint(16, (8, 4))))
report([only, model.gpt.lm_head.weight.tolist()], unseeded)
