"""Tensor and sequence parallelism, whose functional collectives are waited for only when their result is used."""

import os

import pace
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]),), mesh_dim_names=("tp",))

model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
plan = {
    "0": ColwiseParallel(),
    "2": RowwiseParallel(output_layouts=Shard(0)),
    "3": ColwiseParallel(input_layouts=Shard(0)),
    "5": RowwiseParallel(),
}
parallelize_module(model.cuda(), mesh, plan)
optimizer = torch.optim.AdamW(model.parameters())

for step in range(pace.STEPS):
    pace.load_batch()
    batch = torch.randn(8, 32, generator=torch.Generator().manual_seed(step))
    model(batch.cuda()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

pace.write_checkpoint()
assert model[0].weight.full_tensor().isfinite().all()
dist.destroy_process_group()
