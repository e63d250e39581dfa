"""A small job that is tensor, pipeline and data parallel, written for GPUs: `parallel_job.py STEPS [deadlock]`.

Every rank makes every group, as in Megatron. With `deadlock`, one rank leaves out a reduction in the second step.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH, ROWS, MICROBATCHES = 32, 4, 4


class SumOverShards(torch.autograd.Function):
    @staticmethod
    def forward(context, partial):
        whole = partial.clone()
        dist.all_reduce(whole, group=tensor_group)
        return whole

    @staticmethod
    def backward(context, gradient):
        return gradient


class CopyToShards(torch.autograd.Function):
    @staticmethod
    def forward(context, whole):
        return whole.view_as(whole)

    @staticmethod
    def backward(context, gradient):
        return SumOverShards.apply(gradient)


class Block(nn.Module):
    def __init__(self, shards):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH // shards), nn.Linear(4 * WIDTH // shards, WIDTH)

    def forward(self, x):
        return x + SumOverShards.apply(self.down(self.up(CopyToShards.apply(self.norm(x))).relu()))


def own_group(grid, dimension):
    rows = grid.movedim(dimension, -1).flatten(0, 1).tolist()
    groups = [(row, dist.new_group(row)) for row in rows]
    return next((row, group) for row, group in groups if rank in row)


def forward(stage):
    x = torch.randn(ROWS, WIDTH, device="cuda")
    if stage > 0:
        dist.recv(x, pipeline[stage - 1], group=pipeline_group)
    y = model(x.requires_grad_())
    if stage < len(pipeline) - 1:
        dist.send(y.detach(), pipeline[stage + 1], group=pipeline_group)
    return x, y


def backward(stage, x, y):
    if stage < len(pipeline) - 1:
        gradient = torch.empty_like(y)
        dist.recv(gradient, pipeline[stage + 1], group=pipeline_group)
        y.backward(gradient)
    else:
        y.square().mean().backward()
    if stage > 0:
        dist.send(x.grad, pipeline[stage - 1], group=pipeline_group)


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
side = 2 if size < 32 else 4
grid = torch.arange(size).view(side, -1, side)  # pipeline, data, tensor
(pipeline, pipeline_group), (_, data_group), (_, tensor_group) = (own_group(grid, each) for each in range(3))
model = DistributedDataParallel(nn.Sequential(Block(side), Block(side)).cuda(), process_group=data_group)
optimizer = torch.optim.AdamW(model.parameters())
stage = pipeline.index(rank)
for step in range(int(sys.argv[1])):
    with model.no_sync():
        for x, y in [forward(stage) for _ in range(MICROBATCHES - 1)]:
            backward(stage, x, y)
    backward(stage, *forward(stage))
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if not ("deadlock" in sys.argv and step == 1 and rank == size - 3):
        dist.all_reduce(norm, dist.ReduceOp.MAX)
    optimizer.step()
    optimizer.zero_grad()
    assert norm.isfinite()
dist.barrier()
dist.destroy_process_group()
