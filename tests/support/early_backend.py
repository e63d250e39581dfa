"""A real backend for the CPU that goes by the name nccl and, like NCCL, returns before its calls have run.

Gloo moves the data and keeps the counters. `wait()` only remembers the call, and `synchronize()` is where a host stops.
"""

from datetime import timedelta
from types import SimpleNamespace

import torch.distributed as dist
from torch.distributed import distributed_c10d

_really_wait, _pending = dist.Work.wait, []


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timedelta(minutes=10))


def wait(self):
    _pending.append(self)
    return True


def synchronize():
    while _pending:
        _really_wait(_pending.pop(0))


def start():
    distributed_c10d.ProcessGroupNCCL, distributed_c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
    dist.Work.wait = wait
    dist.init_process_group("cpu:nccl")
    return dist.get_rank()
