"""Rank 0 alone logs a value through a helper that averages it over all ranks."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def log_mean(name: str, value: torch.Tensor) -> None:
    dist.all_reduce(value)
    print(name, value.item() / dist.get_world_size())


dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for _epoch in range(2):
    for batch in torch.randn(20, 8, 16):
        loss = model(batch).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        log_mean("loss", loss.detach())
    dist.barrier()

dist.destroy_process_group()
