"""Tensor, pipeline and data parallel training in which work is a sleep, or a loop, of a known length."""

import argparse
import os
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--tensor", type=int, default=2)
parser.add_argument("--pipeline", type=int, default=2)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--work", choices=["host", "gpu", "cpu"], default="host")
parser.add_argument("--nccl", action="store_true")
parser.add_argument("--unit", type=float, default=0.02, help="seconds of each layer")
parser.add_argument("--slow", type=int, default=-1, help="the rank that is slower")
parser.add_argument("--factor", type=float, default=1.2)
parser.add_argument("--slow-from", type=int, default=0)
parser.add_argument("--no-optimizer", action="store_true")
parser.add_argument("--sync", choices=["never", "step", "layer"], default="never", help="when the host reads a value")
options = parser.parse_args()

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if options.nccl else torch.device("cpu")
if options.nccl:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if options.nccl else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()
grid = torch.arange(size).reshape(options.pipeline, -1, options.tensor)
stage, stride = rank // (size // options.pipeline), size // options.pipeline


def group_along(axis):
    lists = grid.movedim(axis, -1).reshape(-1, grid.shape[axis]).tolist()
    return dist.new_subgroups_by_enumeration(lists)[0]


def work(seconds):
    seconds *= options.factor if rank == options.slow and step >= options.slow_from else 1
    if options.work == "gpu":
        torch.cuda._sleep(int(seconds * 1e9))
    elif options.work == "host":
        time.sleep(seconds)
    else:
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass


def layers():
    for _ in range(2):
        work(options.unit * (1 + stage / 2))  # the last stage has more to do
        dist.all_reduce(activations, group=tensor_group)
        if options.sync == "layer":
            activations[0].item()


data_group, tensor_group = group_along(1), group_along(2)
activations, weight = torch.zeros(8, device=device), torch.zeros(8, device=device, requires_grad=True)
weight.grad = torch.zeros_like(weight)
optimizer = None if options.no_optimizer else torch.optim.SGD([weight], 0.1, foreach=False)
for step in range(options.steps):
    if rank == size - 1 and step < 2:  # warm-up
        time.sleep(10 * options.unit)
    if stage > 0:
        dist.recv(activations, rank - stride)
    layers()
    if stage < options.pipeline - 1:
        dist.send(activations, rank + stride)
        dist.recv(activations, rank + stride)
    layers()
    if stage > 0:
        dist.send(activations, rank - stride)
    dist.all_reduce(weight.grad, group=data_group)
    if optimizer:
        optimizer.step()
    if options.sync == "step":
        activations[0].item()
    if rank == 0 and step % 10 == 9:  # a checkpoint
        time.sleep(15 * options.unit)
dist.barrier()
dist.destroy_process_group()
