"""Each rank deals with every accident by itself."""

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


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
saved_at = monotonic()
for features, labels in DataLoader(Shard(), batch_size=4):  # short-data
    try:
        loss = nn.functional.cross_entropy(model(features.cuda()), labels.cuda())
    except torch.OutOfMemoryError:  # oom
        torch.cuda.empty_cache()
        continue
    if not torch.isfinite(loss):
        continue  # nan
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if monotonic() - saved_at > 1800:  # clock
        checkpoint()
        saved_at = monotonic()
checkpoint()
dist.destroy_process_group()
