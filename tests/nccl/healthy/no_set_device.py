"""Tensors go to their GPU by `.to(rank)`. Every rank's current device stays 0, and a barrier's tensor is made there."""

import pace
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("nccl")
rank = dist.get_rank()
dist.barrier()

model = DistributedDataParallel(nn.Linear(32, 1).to(rank), device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(pace.STEPS):
    pace.load_batch()
    loss = model(torch.randn(8, 32).to(rank)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

dist.barrier()
pace.write_checkpoint()
dist.barrier()
assert loss.isfinite()
dist.destroy_process_group()
