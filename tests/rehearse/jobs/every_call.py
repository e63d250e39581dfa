"""Makes each of NCCL's calls on three ranks, and checks the values. Its argument is `lazy` or `eager`."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import P2POp, ReduceOp

device, eager = torch.device("cuda", int(os.environ["LOCAL_RANK"])), sys.argv[1] == "eager"
torch.cuda.set_device(device)
dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device if eager else None)
rank = dist.get_rank()
after, before = (rank + 1) % 3, (rank - 1) % 3


def gpu(*values, dtype=torch.float32):
    return torch.tensor(values, device=device).to(dtype)


def listed(tensors):
    return [each.tolist() for each in tensors]


def reductions():
    for op, wanted in {"SUM": 6, "AVG": 2, "PRODUCT": 6, "MIN": 1, "MAX": 3}.items():
        for dtype in (torch.bfloat16, torch.float64, torch.int64):
            for tensor in (gpu(rank + 1, dtype=dtype), gpu(rank + 1, rank + 1, dtype=dtype)):
                dist.all_reduce(tensor, getattr(ReduceOp, op))
                assert set(tensor.tolist()) == {wanted}, (op, dtype)
    dist.all_reduce(tensor := gpu(rank + 1), dist._make_nccl_premul_sum(0.5))
    assert tensor.item() == 3
    dist.reduce(tensor := gpu(rank + 1), 1)
    assert tensor.item() == (6 if rank == 1 else rank + 1)
    dist.reduce_scatter_tensor(tensor, gpu(1, 2, 3))
    assert tensor.item() == 3 * (rank + 1)
    dist.reduce_scatter(tensor := gpu(*[0] * (rank + 1)), [gpu(1), gpu(2, 2), gpu(3, 3, 3)])
    assert tensor.tolist() == [3 * (rank + 1)] * (rank + 1)
    assert functional.all_reduce(gpu(rank), "sum", dist.group.WORLD).sum().item() == 3
    dist.all_reduce(gpu())


def moves():
    dist.broadcast(tensor := gpu(rank), 2)
    assert tensor.item() == 2
    dist.all_gather(parts := [gpu(9), gpu(9, 9), gpu(9, 9, 9)], gpu(*[rank] * (rank + 1)))
    assert listed(parts) == [[0], [1, 1], [2, 2, 2]]
    dist.all_gather_into_tensor(tensor := gpu([9], [9], [9], dtype=torch.float8_e4m3fn), gpu(rank).to(tensor.dtype))
    assert tensor.float().tolist() == [[0], [1], [2]]
    dist.gather(gpu(rank), parts := [gpu(9) for _ in range(3)] if rank == 1 else None, 1)
    assert rank != 1 or listed(parts) == [[0], [1], [2]]
    dist.scatter(tensor := gpu(9), [gpu(4), gpu(5), gpu(6)] if rank == 0 else None)
    assert tensor.item() == 4 + rank
    dist.all_to_all_single(tensor := gpu(*[9] * 3 * rank), gpu(rank, rank, rank), [rank] * 3, [0, 1, 2])
    assert tensor.tolist() == sorted([0, 1, 2] * rank)
    dist.all_to_all(parts := [gpu(9), gpu(9, 9), gpu(9, 9, 9)], [gpu(*[peer] * (rank + 1)) for peer in range(3)])
    assert listed(parts) == [[rank], [rank] * 2, [rank] * 3]
    dist.all_gather_object(objects := [None] * 3, {"rank": rank})
    assert objects == [{"rank": each} for each in range(3)]


def batches():
    with dist._coalescing_manager(async_ops=True) as batch:
        dist.all_reduce(first := gpu(1, 1))
        dist.all_reduce(second := gpu(2))
    batch.wait()
    assert listed([first, second]) == [[3, 3], [6]]
    ring = [P2POp(dist.irecv, first, before), P2POp(dist.isend, gpu(rank, rank), after)]
    for work in dist.batch_isend_irecv([*ring, P2POp(dist.isend, gpu(7), rank), P2POp(dist.irecv, second, rank)]):
        work.wait()
    assert listed([first, second]) == [[before, before], [7]]


def messages():
    if rank == 0:
        dist.send(gpu(1), 2), dist.send(gpu(2), 2)
    elif rank == 2:
        dist.recv(first := gpu(0), 0), dist.recv(second := gpu(0), 0)
        assert listed([first, second]) == [[1], [2]]


def groups():
    dist.all_reduce(on_host := torch.ones(1))
    assert (on_host.item(), on_host.is_cuda) == (3, False)
    pair = dist.split_group(split_ranks=[[0, 2]]) if eager else dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(tensor := gpu(rank + 1), group=pair)
        assert tensor.item() == 4


def handles():
    work = dist.all_reduce(tensor := gpu(1), async_op=True)
    assert work.wait(timedelta(seconds=100)) and work.is_completed() and tensor.item() == 3
    doubled = dist.all_reduce(tensor, async_op=True).get_future().then(lambda future: future.value()[0] * 2)
    assert doubled.wait().item() == 18


for trial in (reductions, moves, batches, messages, groups, handles):
    trial()
    dist.barrier()
    os.write(1, f"{trial.__name__} {rank}\n".encode())
