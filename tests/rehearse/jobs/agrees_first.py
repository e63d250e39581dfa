"""The twin of `handles_alone.py`, whose ranks agree before they act."""

import os
from time import monotonic

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset


class Shard(IterableDataset):
    def __iter__(self):
        return ((torch.randn(8), index % 2) for index in range(24))


def checkpoint():
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "model.pt")
    dist.barrier()


def on_any_rank(happened):
    flag = torch.tensor(int(happened), device="cuda")
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
saved_at = monotonic()
batches = iter(DataLoader(Shard(), batch_size=4))
while not on_any_rank((batch := next(batches, None)) is None):
    features, labels = batch
    try:
        loss = nn.functional.cross_entropy(model(features.cuda()), labels.cuda())
    except torch.OutOfMemoryError:
        loss = None
    if on_any_rank(loss is None or not torch.isfinite(loss)):
        continue
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if on_any_rank(monotonic() - saved_at > 1800):
        checkpoint()
        saved_at = monotonic()
checkpoint()
dist.destroy_process_group()
