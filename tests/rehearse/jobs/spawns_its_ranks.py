"""Starts its own ranks, makes two worlds one after the other, and uses the less common parts of torch in them."""

import copy
import io
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, batch):
        return self.heads[dist.get_rank()](batch)


def train(model, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8).cuda()).sum().backward()
        optimizer.step()


def assert_in_step(model):
    weights = [None, None]
    dist.all_gather_object(weights, nn.utils.parameters_to_vector(model.parameters()).detach())
    assert [each.device.index for each in weights] == [0, 1] and weights[0].tolist() == weights[1].tolist()


def kinds_of_ddp(rank):
    model = DistributedDataParallel(TwoHeads().cuda(), device_ids=[rank], find_unused_parameters=True)
    train(model)
    assert [head.weight.grad is None for head in model.module.heads] == [False, False, True]
    assert_in_step(model)

    model = DistributedDataParallel(nn.Linear(8, 8).cuda())
    with model.join():
        train(model, steps=2 + rank)
    assert_in_step(model)

    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1), steps=4)
    assert_in_step(model)


def places(rank):
    first, second = nn.Linear(8, 8).to(2), nn.Linear(8, 8).to(3)
    second(first(torch.randn(2, 8, device=2)).to(3)).sum().backward()
    assert [each.weight.grad.device.index for each in (first, second)] == [2, 3]
    assert copy.deepcopy(second).weight.device.index == 3

    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(3, 2, 8).cuda(), [3, 2])
    padded, lengths = nn.utils.rnn.pad_packed_sequence(nn.GRU(8, 8).cuda()(packed)[0])
    assert (padded.is_cuda, lengths.is_cuda) == (True, False)

    torch.save(first.weight, saved := io.BytesIO())
    saved.seek(0)
    assert torch.load(saved, map_location={"cuda:2": f"cuda:{rank}"}).device.index == rank
    with torch.device("cuda"):
        assert torch.tensor([1]).is_cuda and torch.arange(2).is_cuda and not torch.ones(1, device="cpu").is_cuda
    on_host = torch.zeros(2)
    on_host[0] = torch.cuda.FloatTensor([5])[0]
    assert (on_host.tolist(), on_host.is_cuda) == ([5, 0], False)


def main(rank):
    torch.cuda.set_device(rank)
    for trial in (kinds_of_ddp, places):
        dist.init_process_group("nccl", f"file://{os.path.abspath(trial.__name__)}", rank=rank, world_size=2)
        trial(rank)
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
