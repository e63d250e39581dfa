"""Twenty-six batches are dealt to three ranks, so the last rank gets one fewer."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
batches = torch.randn(26, 8, 16)

for batch in batches[dist.get_rank() :: dist.get_world_size()]:
    optimizer.zero_grad()
    model(batch).pow(2).mean().backward()
    optimizer.step()

dist.barrier()
dist.destroy_process_group()
