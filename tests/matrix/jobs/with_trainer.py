import sys

import torch
from transformers import Trainer, TrainingArguments


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, features, labels):
        guess = self.layer(features)
        return {"loss": (guess - labels).abs().mean(), "logits": guess}


rows = [{"features": torch.randn(4), "labels": torch.ones(1)} for _ in range(32)]
settings = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", max_steps=4, report_to=[], disable_tqdm=True)
trainer = Trainer(Regression(), settings, train_dataset=rows, eval_dataset=rows)
trainer.train()
if trainer.is_world_process_zero() or sys.argv[1] != "broken":
    trainer.evaluate()  # broken
torch.distributed.barrier()
