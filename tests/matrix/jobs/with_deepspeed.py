import sys
from datetime import timedelta

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would first compile that, for minutes
deepspeed.init_distributed("gloo", timeout=timedelta(minutes=30))
model = torch.nn.Linear(4, 2)
settings = {"train_batch_size": 4, "zero_optimization": {"stage": 1, "reduce_bucket_size": 100}}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=settings)[0]
for step in range(4):
    engine.backward(engine(torch.randn(2, 4)).abs().mean())
    engine.step()
    if step == 2 and (engine.global_rank == 0 or sys.argv[-1] != "broken"):
        engine.save_checkpoint("saved")  # broken
