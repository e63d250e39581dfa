"""torch's ways to train on several GPUs. Each must give the values of one model on the host, fed every rank's batch."""

import copy
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from one_gpu import network
from torch import nn
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed import fsdp, pipelining, tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.distributed.tensor.experimental import context_parallel
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def mesh():
    return init_device_mesh("cuda", (dist.get_world_size(),))


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def assert_trains_alike(model, wrap, device, *, split=True, tolerance=1e-5):
    batch = torch.randn(4 * dist.get_world_size(), 8)
    rows = slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4) if split else slice(None)
    expected = train(copy.deepcopy(model), batch).eval()(batch)
    result = train(wrap(model), batch[rows].to(device)).eval()(batch.to(device))
    assert result.device == device
    assert_close(result.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def fully_sharded(model, **options):
    for part in (model[0], model):
        fsdp.fully_shard(part, **options)
    return model


def try_reductions(device):
    size, own = dist.get_world_size(), torch.tensor([dist.get_rank() + 1.0], device=device)
    for name, expected in (("max", size), ("avg", (size + 1) / 2)):
        in_place = own.clone()
        dist.all_reduce(in_place, getattr(dist.ReduceOp, name.upper()))
        assert in_place.item() == functional_collectives.all_reduce(own, name, dist.group.WORLD).item() == expected


def try_objects_at_the_highest_debug_level(device):
    level, names = dist.get_debug_level(), [None] * dist.get_world_size()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        dist.all_gather_object(names, str(device))
    finally:
        dist.set_debug_level(level)
    assert names == ["cuda:0", "cuda:1"]


def try_ddp(device):
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True, "static_graph": True}):
        assert_trains_alike(
            network(), lambda model, more=options: DistributedDataParallel(model.cuda(), [device.index], **more), device
        )


def try_join(device):
    for of_all in (True, False):
        model, gradients = DistributedDataParallel(nn.Linear(1, 1).to(device)), []
        with model.join(divide_by_initial_world_size=of_all):
            for _ in range(2 + dist.get_rank()):
                model.zero_grad()
                model(torch.ones(1, device=device)).sum().backward()
                gradients.append(model.module.bias.grad.item())
        assert gradients == [1, 1, 0.5 if of_all else 1][: 2 + dist.get_rank()]


def try_sync_batch_norm(device):
    def wrap(model):
        return DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda(), [device.index])

    assert_trains_alike(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), network()), wrap, device)


def try_fsdp1(device):
    def wrap(model):
        policy = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, sync_module_states=True)

    assert_trains_alike(network(), wrap, device)
    model = network()
    expected = copy.deepcopy(model[0].weight)
    assert_close(wrap(model).state_dict()["0.weight"].cpu(), expected)


def try_fsdp2(device):
    assert_trains_alike(network(), fully_sharded, device)
    assert_trains_alike(network(), lambda model: fully_sharded(model, offload_policy=fsdp.CPUOffloadPolicy()), device)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    assert_trains_alike(network(), lambda model: fully_sharded(model, mp_policy=policy), device, tolerance=0.03)


def try_tensor_parallelism(device):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    assert_trains_alike(network(), lambda model: parallel.parallelize_module(model, mesh(), plan), device, split=False)


def try_context_parallelism(device):
    whole, ring = [torch.randn(1, 2, 8, 8, device=device) for _ in range(4)], mesh()
    whole[3] = functional.scaled_dot_product_attention(*whole[:3], is_causal=True)
    with context_parallel(ring, buffers=whole, buffer_seq_dims=[2] * 4):
        assert whole[0].size(2) == 8 // ring.size()
        assert_close(functional.scaled_dot_product_attention(*whole[:3], is_causal=True), whole[3])


def try_random_dtensors(device):
    ranks = mesh()
    for generator in (None, torch.Generator("cuda").manual_seed(1)):
        sharded = tensor.empty(ranks.size(), 4, device_mesh=ranks, placements=[tensor.Shard(0)])
        rows = [row for _ in range(2) for row in sharded.normal_(generator=generator).full_tensor().tolist()]
        assert len(set(map(tuple, rows))) == 2 * ranks.size()
    copies = [None] * ranks.size()
    dist.all_gather_object(copies, tensor.randn(4, device_mesh=ranks).to_local().tolist())
    assert copies[0] == copies[1]


def try_random_numbers_on_a_blocked_stream(device):
    def draws(values):
        with torch.autocast("cuda"):
            return torch.rand_like(values) @ functional.dropout(values)

    values, on_host = torch.ones(8, 8, device=device), dist.new_group(backend="gloo")
    dist.all_reduce(values)  # the first one blocks the host
    state, expected = torch.cuda.get_rng_state(), draws(values * 2).cpu()
    torch.cuda.set_rng_state(state)
    if dist.get_rank() == 1:
        dist.barrier(on_host)
    dist.all_reduce(values)
    result = draws(values)
    torch.manual_seed(5)
    if dist.get_rank() == 0:
        assert not torch.cuda.current_stream().query()
        dist.barrier(on_host)
    assert_close(result.cpu(), expected)
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(5).get_state())


def try_sparse_gradients_on_a_blocked_stream(device):
    table, rows = nn.Embedding(4, 2, sparse=True).to(device), torch.tensor([1, 3], device=device)
    dist.all_reduce(rows, dist.ReduceOp.MAX)
    for sparse_of in (lambda: torch.autograd.grad(table(rows).sum(), table.weight)[0], lambda: rows.to_sparse()):
        expected = sparse_of().to_dense().cpu()
        time.sleep(dist.get_rank())
        dist.all_reduce(rows, dist.ReduceOp.MAX)
        assert_close(sparse_of().to_dense().cpu(), expected)


def try_distributed_checkpoints(device):
    saved, loaded = fully_sharded(network()), fully_sharded(network())
    dcp.save(saved.state_dict(), checkpoint_id="checkpoint")
    dcp.load(loaded.state_dict(), checkpoint_id="checkpoint")
    assert loaded[0].weight.device == device
    assert_close(loaded[0].weight.full_tensor(), saved[0].weight.full_tensor())


def try_asynchronous_checkpoints(device):
    saved, loaded = network().cuda().state_dict(), network().cuda().state_dict()
    dcp.async_save(saved, checkpoint_id="later", process_group=dist.new_group(backend="gloo")).result()
    dcp.load(loaded, checkpoint_id="later")
    assert_close(loaded, saved)


def try_pipelining(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    whole, batch, target = nn.Sequential(*(network() for _ in range(size))), torch.randn(8, 8), torch.randn(8, 8)
    part = copy.deepcopy(whole[rank]).to(device)
    functional.mse_loss(whole(batch), target).backward()
    schedule = pipelining.Schedule1F1B(pipelining.PipelineStage(part, rank, size, device), 4, functional.mse_loss)
    if rank == 0:
        schedule.step(batch.to(device))
    else:
        schedule.step(target=target.to(device))
    assert_close(part[0].weight.grad.cpu(), whole[rank][0].weight.grad)
