"""Trains a tiny GPT-2 from scratch, on data that the Hugging Face Trainer deals to the ranks."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 4))]
arguments = TrainingArguments(
    "out", use_cpu=True, per_device_train_batch_size=1, num_train_epochs=1, disable_tqdm=True
)
steps = Trainer(model, arguments, train_dataset=texts).train().global_step
rank, size, weight = arguments.process_index, arguments.world_size, model.lm_head.weight.sum()
print(f"trained: rank {rank} of {size}, {steps} steps, weight {weight.item()}")
