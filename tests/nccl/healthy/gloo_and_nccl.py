"""One group with a backend for each device. Its first call and its last are on the CPU, and the rest on the GPU."""

import os

import pace
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl")
settings = [{"lr": 0.01} if dist.get_rank() == 0 else None]
dist.broadcast_object_list(settings)

model = DistributedDataParallel(nn.Linear(32, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), **settings[0])

for _ in range(pace.STEPS):
    pace.load_batch()
    loss = model(torch.randn(8, 32, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

pace.write_checkpoint()
total = loss.detach().cpu()
dist.all_reduce(total)
assert total.isfinite()
dist.destroy_process_group()
