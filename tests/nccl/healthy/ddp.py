"""DDP with buffers, several buckets and gradient accumulation."""

import os

import pace
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)

layers = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 1))
model = DistributedDataParallel(layers.to(device), device_ids=[device], bucket_cap_mb=0.002)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(pace.STEPS):
    pace.load_batch()
    first, second = torch.randn(2, 8, 32, device=device)
    with model.no_sync():
        model(first).square().mean().backward()
    loss = model(second).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

pace.write_checkpoint()
loss = loss.detach()
dist.all_reduce(loss, dist.ReduceOp.AVG)
assert loss.isfinite()
dist.destroy_process_group()
