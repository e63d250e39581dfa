"""DDP, messages and objects. The argument chooses a fault, and the line to blame ends in a comment with its name."""

import os
import sys

import torch
import torch.distributed as dist


def train(fault, rank=None):
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
    rank = next(int(os.environ[name]) for name in names if name in os.environ) if rank is None else rank
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    message, other = torch.ones(2), 1 - rank
    for step in range(4):
        model(torch.randn(3, 4)).sum().backward()
        if fault == "sends" and step == 2:
            dist.send(message, other)  # sends
        if fault == "receives" and step == 2:
            dist.recv(message, other)  # receives
        if fault == "broken" and step == 2 and rank == 0:
            dist.broadcast(message, 1)  # broken
    (dist.recv if rank else dist.send)(message, other)
    dist.all_gather_object([None, None], rank)
    dist.barrier()


def spawned(rank, fault):
    train(fault, rank)


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(spawned, (sys.argv[2],), nprocs=2)
    else:
        train(sys.argv[1])
