"""With `TORCH_NCCL_BLOCKING_WAIT=1` there is no watchdog, and nothing moves the Flight Recorder's counters."""

import os

import pace
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")

model = DistributedDataParallel(nn.Linear(32, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(pace.STEPS):
    pace.load_batch()
    loss = model(torch.randn(8, 32, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach()
    dist.all_reduce(mean, dist.ReduceOp.AVG)

pace.write_checkpoint()
dist.barrier()
assert mean.isfinite()
dist.destroy_process_group()
