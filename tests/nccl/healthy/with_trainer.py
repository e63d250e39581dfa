"""The Hugging Face Trainer on a tiny language model with random weights."""

import os

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import pace
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Paced(TrainerCallback):
    def on_step_begin(self, args, state, control, **others):
        pace.load_batch()


shape = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (32, 8))]
settings = TrainingArguments(
    "out",
    max_steps=pace.STEPS,
    per_device_train_batch_size=2,
    logging_steps=4,
    optim="adamw_torch",
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(LlamaForCausalLM(shape), settings, train_dataset=rows, eval_dataset=rows, callbacks=[Paced()])
trainer.train()

pace.write_checkpoint()
assert trainer.evaluate()["eval_loss"] > 0
assert torch.distributed.get_backend() == "nccl"
torch.distributed.destroy_process_group()
