"""The jobs that the benchmarks time, from inside the ranks: `ranks.py NAME [ARGUMENT]`. Rank 0 prints JSON."""

import itertools
import json
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

BUCKETS = 50


def pass_through():
    """The least that any recorder at the dispatcher costs."""
    library = torch.library.Library("c10d", "IMPL")
    after = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    redispatch = torch.ops.c10d.allreduce_.default._handle.redispatch_boxed
    library.impl("allreduce_", lambda keys, *args: redispatch(keys & after, *args), "BackendSelect", with_keyset=True)
    return library


def timed(action, count, cpu_s=time.process_time):
    wall, cpu = time.perf_counter(), cpu_s()
    for _ in range(count):
        action()
    return {"wall_s": (time.perf_counter() - wall) / count, "cpu_s": (cpu_s() - cpu) / count}


def nested(depth, action):
    return nested(depth - 1, action) if depth else action()


def serve(action, count, **how):
    """One timed round for each byte on the standard input."""
    while os.read(0, 1):
        result = timed(action, count, **how)
        if dist.get_rank() == 0:
            print(json.dumps(result), flush=True)


def hot_loop():
    """The arguments are `cpu` or `cuda`, and who makes the calls: `python`, or `autograd` for DDP's buckets.

    Only the threads that make calls are timed: gpusim plays the GPU on threads of the same process.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    device, caller = sys.argv[2:4]
    if device == "cuda" or caller == "autograd":  # DDP does not run on `fake`
        dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    value, callers = torch.ones(1, device=device), {threading.get_ident()}

    def cpu_s():
        return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in callers) / calls

    if caller == "python":
        calls, step = 1, lambda: dist.all_reduce(value)
    else:
        calls, step = BUCKETS, small_buckets(value, callers)
    nested(8, lambda: serve(step, 2000 // calls, cpu_s=cpu_s))


class Scalars(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.each = [torch.nn.Parameter(torch.ones(1, device=device)) for _ in range(BUCKETS)]
        self.registered = torch.nn.ParameterList(self.each)

    def forward(self, value):
        return torch.cat(self.each) * value


def small_buckets(value, callers):
    """A step of DDP with next to no work between its calls. It adds autograd's thread to `callers`."""
    scalars = Scalars(value.device)
    model = torch.nn.parallel.DistributedDataParallel(scalars, bucket_cap_mb=1e-6, init_sync=False)
    noting = scalars.each[0].register_hook(lambda _: callers.add(threading.get_ident()))
    for _ in range(3):
        model(value).sum().backward()
    noting.remove()
    assert len(model.reducer._get_zeros_like_grad_buckets()) == BUCKETS
    return lambda: model(value).sum().backward()


def starts():
    """The probe loads while torch is imported, whose time varies by far more. So that part is timed apart."""
    finder = next((each for each in sys.meta_path if getattr(each, "is_hangdoctor", False)), None)
    first = timed(lambda: dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1), 1)
    return {"wall_s": first["wall_s"] + timed(dist.barrier, 1)["wall_s"] + (loading_s() if finder else 0)}


def loading_s():
    for name in [name for name in sys.modules if name.startswith("_hangdoctor_probe.")]:
        delattr(sys.modules["_hangdoctor_probe"], sys.modules.pop(name).__name__.partition(".")[2])
    return timed(lambda: __import__("_hangdoctor_probe.boot"), 1)["wall_s"]


def tiny():
    dist.init_process_group("gloo")
    value = torch.zeros(1)
    serve(lambda: dist.all_reduce(value), 1000)


def ddp():
    dist.init_process_group("gloo")
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    model, batch = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2), torch.ones(512, 512)
    serve(lambda: model(batch).sum().backward(), 2)


class Block(torch.nn.Module):
    """A transformer's, with the branches that such code has."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = torch.nn.LayerNorm(width), torch.nn.Linear(width, 3 * width)
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)

    def forward(self, x, mask=None):
        query, key, value = self.qkv(self.norm(x)).chunk(3, dim=-1)
        if mask is None:
            x = x + torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            x = x + torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)
        hidden = self.up(x).relu()
        if self.training:
            hidden = torch.nn.functional.dropout(hidden, 0.0)
        return x + self.down(hidden)


def training():
    """Whole steps of 12 blocks, from the DataLoader to the optimizer. The argument is their width."""
    dist.init_process_group("gloo")
    width = int(sys.argv[2])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(Block(width) for _ in range(12))))
    optimizer = torch.optim.AdamW(model.parameters())
    batches = iter(torch.utils.data.DataLoader([torch.rand(width, width)] * 100_000, batch_size=2))

    def step():
        loss = model(next(batches)).square().mean()
        if not torch.isfinite(loss):
            return
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    serve(step, 1 if width > 16 else 10)


def paced():
    """1,000 calls a second in a group of this rank alone, which leaves the cores to the supervisor.

    With the argument `changing`, no two calls have the same shape, and every other one is an all-to-all with splits.
    """
    dist.init_process_group("gloo")
    own = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    value, start, numbers = torch.zeros(1), time.monotonic(), itertools.count(dist.get_rank() << 20)

    def changing():
        empty = value[:0].view(next(numbers), 0)
        if len(empty) % 2:
            dist.all_reduce(empty, group=own)
        else:
            dist.all_to_all_single(empty, empty, [len(empty)], [len(empty)], group=own)

    call = changing if sys.argv[2:] == ["changing"] else lambda: dist.all_reduce(value, group=own)
    open(f"ready{dist.get_rank()}", "w").close()
    for number in range(int(os.environ["SECONDS_TO_RUN"]) * 50):
        timed(call, 20)
        time.sleep(max(0, start + number / 50 - time.monotonic()))
    dist.barrier()


def shapes():
    import psutil
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    calls, memory, zero = int(os.environ["CALLS"]), [], torch.zeros(1, 1)
    for number in range(calls):
        dist.all_reduce(zero.expand(1 + number % 1009, 1 + number % 1013))
        if (number + 1) % (calls // 10) == 0:
            memory.append(psutil.Process().memory_info().rss)
    return {"memory": memory}


def healthy():
    """DDP, a ring of messages, a helper thread and one slow rank: all that could tempt a false alarm."""
    dist.init_process_group("gloo")
    rank, side = dist.get_rank(), dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    helper = threading.Thread(target=lambda: [dist.barrier(side) for _ in range(20)])
    helper.start()
    for step in range(20):
        model(torch.ones(8, 64)).sum().backward()
        sending = dist.isend(torch.ones(8), 1 - rank)
        dist.recv(torch.empty(8), 1 - rank)
        sending.wait()
        time.sleep(1.0 * (step == 10 and rank == 0))
    helper.join()


def blocks():
    dist.init_process_group("gloo")
    dist.barrier()
    time.sleep(dist.get_rank() / 2)
    with open(f"blocked{dist.get_rank()}", "w") as file:
        file.write(str(time.time()))
    dist.recv(torch.empty(1), (dist.get_rank() + 1) % dist.get_world_size())


if __name__ == "__main__":
    kernel = pass_through() if sys.argv[-1] == "kernel" else None
    result = globals()[sys.argv[1]]()
    if result and dist.get_rank() == 0:
        print(json.dumps(result), flush=True)
    dist.destroy_process_group()
