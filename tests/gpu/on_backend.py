"""Runs a job that was written for Gloo on the backend in `BACKEND`: `on_backend.py script.py [ARGS]`."""

import os
import runpy
import sys

import torch
import torch.distributed as dist

really_start = dist.init_process_group


def start(backend, **options):
    if os.environ.get("BIND_DEVICE"):
        options["device_id"] = torch.device("cuda", torch.cuda.current_device())
    really_start(os.environ["BACKEND"], **options)


if os.environ["BACKEND"] == "nccl":
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    if gpus < int(os.environ["WORLD_SIZE"]):  # NCCL refuses two ranks on one GPU unless their hosts differ
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % gpus)
    os.environ.update(DEVICE=f"cuda:{rank % gpus}", LOCAL_RANK=str(rank % gpus))
    if not os.environ.get("KNOWS_DEVICE"):
        torch.set_default_tensor_type(torch.cuda.FloatTensor)  # unlike the default device, this reaches all threads
    dist.init_process_group = start
    really_destroy = dist.destroy_process_group
    dist.destroy_process_group = lambda *group: (torch.cuda.synchronize(), really_destroy(*group))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
