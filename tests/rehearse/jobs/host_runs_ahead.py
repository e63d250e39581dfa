"""Trains twice in each style: once in step, and once with rank 1 held back until rank 0's host has finished each step.

On a GPU nothing in such a step makes the host wait. So the second way hangs if the stand-in does, and gives other
weights if it runs a deferred operator wrongly.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, gate, mesh = dist.get_rank(), dist.new_group(backend="gloo"), init_device_mesh("cuda", (2,))


def ddp_with_a_hook(model):
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    return wrapped


def fsdp1(model):
    return FullyShardedDataParallel(model, limit_all_gathers=False)  # the limit does make the host wait


def fsdp2(model):
    for module in (model[1], model[4], model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model):
    return parallelize_module(model, mesh, {"1": ColwiseParallel(), "4": RowwiseParallel()})


def train(wrap, held_back):
    torch.manual_seed(0)
    layers = nn.Embedding(5, 8), nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 5)
    model = wrap(nn.Sequential(*layers).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=wrap is not tensor_parallel)
    torch.manual_seed(1 + rank)
    tokens, counts = torch.empty(6, dtype=torch.long), []
    for step in range(4):
        late = held_back and step >= 2  # DDP's first steps do make the host wait
        if late and rank == 1:
            dist.barrier(gate)
        batch = tokens.random_(5).cuda(non_blocking=True)
        nn.functional.cross_entropy(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.inference_mode():
            dist.all_reduce(seen := nn.functional.one_hot(batch, 5).sum(0))
            counts.append(seen.to(torch.float64).reshape(1, 5) * 2)
        if late and rank == 0:
            dist.barrier(gate)
    return [getattr(each, "to_local", each.detach)().tolist() for each in (*model.parameters(), *counts)]


for wrap in (DistributedDataParallel, ddp_with_a_hook, fsdp1, fsdp2, tensor_parallel):
    assert train(wrap, held_back=False) == train(wrap, held_back=True), wrap
    os.write(1, f"{wrap.__name__} {rank}\n".encode())
dist.destroy_process_group()
