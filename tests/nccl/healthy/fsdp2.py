"""FSDP2 that prefetches two blocks ahead, forward and backward."""

import os

import pace
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")

blocks = [nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(4)]
model = nn.Sequential(nn.Linear(32, 32), *blocks, nn.Linear(32, 2)).cuda()
for block in blocks:
    fully_shard(block)
fully_shard(model)
for place, block in enumerate(blocks):
    block.set_modules_to_forward_prefetch(blocks[place + 1 : place + 3])
    block.set_modules_to_backward_prefetch(blocks[:place][::-1][:2])
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(pace.STEPS):
    model.unshard(async_op=True)
    pace.load_batch()
    loss = model(torch.randn(8, 32, device="cuda")).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

pace.write_checkpoint()
assert model[0].weight.full_tensor().isfinite().all()
dist.destroy_process_group()
