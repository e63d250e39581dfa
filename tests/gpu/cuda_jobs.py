"""Small jobs written for NCCL: `cuda_jobs.py NAME`. The line that a report must show ends in `# fault`."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

DEVICE = torch.device(os.environ["DEVICE"])
CYCLES_PER_S = 10**9  # gpusim's; a real GPU is up to twice as quick
WATCHDOG = timedelta(seconds=10)


def ones(count):
    return torch.ones(count, device=DEVICE)


def one_sum(rank):
    total = ones(1)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()


def slow_gpu(rank):
    for _ in range(3):
        torch.cuda._sleep(2 * CYCLES_PER_S)
        dist.all_reduce(ones(8))
    torch.cuda.synchronize()


def stalled_gpu(rank):
    for step in range(5):
        if step == 3:
            torch.cuda._sleep(600 * CYCLES_PER_S)
        dist.all_reduce(ones(8))  # fault
    torch.cuda.synchronize()


def rank0_only(rank):
    for step in range(5):
        dist.all_reduce(ones(64))
        if rank == 0 and step == 3:
            metrics = ones(1 << 20)
            dist.all_reduce(metrics)  # fault
            metrics.sum().item()
        dist.barrier()


def size_mismatch(rank):
    for step in range(5):
        dist.all_reduce(ones(1 << 20 if rank == 1 and step == 3 else 8))  # fault
    torch.cuda.synchronize()


def uneven_steps(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).to(DEVICE))
    for _ in range(5 - rank):
        loss = model(ones(512)).sum()
        loss.backward()  # fault
        loss.item()
    dist.barrier()  # fault


def watchdog(rank):
    for step in range(5):
        if rank == 1 and step == 3:
            time.sleep(600)  # fault
        one_sum(rank)


if __name__ == "__main__":
    job = globals()[sys.argv[1]]
    dist.init_process_group("nccl", timeout=WATCHDOG if job is watchdog else None)
    job(dist.get_rank())
    dist.destroy_process_group()
