"""Small NCCL jobs that must end alike on gpusim and in a rehearsal. Each body follows `WARM`."""

WARM = "x = torch.ones(8, device=device)\ndist.all_reduce(x)\n"
SIDE = "side = dist.new_group()\ndist.all_reduce(x, group=side)\n"
EXCHANGE = """
def exchange(*ops):
    for work in dist.batch_isend_irecv([dist.P2POp(op, x.clone(), 1 - rank) for op in ops]):
        work.wait()
"""
# Ranks, body, the kinds that are right, culprits, a line that the finding must show.
DEADLOCKS = {
    "a size mismatch, with hosts far ahead": (
        3,
        """
for step in range(20):
    dist.all_reduce(torch.ones(9 if (rank, step) == (2, 3) else 8, device=device))
float(x[0])
""",
        ["argument-mismatch"],
        [2],
        "dist.all_reduce(torch.ones(9 if (rank, step) == (2, 3) else 8, device=device))",
    ),
    "a call of rank 0 meets a barrier": (
        3,
        """
if rank == 0:
    dist.all_reduce(x)
    print(x)
dist.barrier()
""",
        ["missing-call"],
        [0],
        "dist.all_reduce(x)",
    ),
    "a call of rank 0 on another group": (
        3,
        f"""{SIDE}
if rank == 0:
    dist.broadcast(x, 1, group=side)
    x.sum().item()
dist.barrier()
""",
        ["missing-call"],
        [0],
        "dist.broadcast(x, 1, group=side)",
    ),
    "one rank runs out of batches and ends": (
        3,
        """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
for step in range(5 if rank == 1 else 6):
    loss = model(x).sum()
    loss.backward()
    loss.item()
dist.destroy_process_group()
""",
        ["uneven-inputs"],
        [1],
        "loss.backward()",
    ),
    "barriers in opposite order": (
        2,
        f"""{SIDE}
for group in (side, None)[:: 1 - 2 * rank]:
    dist.barrier(group)
""",
        ["wait-cycle", "group-mismatch"],
        None,
        "dist.barrier(group)",
    ),
    "batches that block while they connect": (
        2,
        f"""{EXCHANGE}
exchange(dist.irecv)
exchange(dist.isend)
""",
        ["wait-cycle"],
        [],
        "exchange(dist.irecv)",
    ),
    "batches that hang on connected streams": (
        2,
        f"""{EXCHANGE}
exchange(dist.isend, dist.irecv)
exchange(dist.irecv)
exchange(dist.isend)
torch.cuda.synchronize()
""",
        ["wait-cycle"],
        [],
        "exchange(dist.irecv)",
    ),
    "both receive first, in their first messages": (
        2,
        """
dist.recv(x, 1 - rank)
dist.send(x, 1 - rank)
""",
        ["wait-cycle"],
        [],
        "dist.recv(x, 1 - rank)",
    ),
    "a number that only rank 0 reduces passes for the others' barrier": (
        2,
        """
if rank == 0:
    dist.all_reduce(x[0])
    x[0].item()
dist.barrier()
dist.destroy_process_group()
""",
        ["missing-call", "op-mismatch"],
        [0],
        "dist.all_reduce(x[0])",
    ),
}
REPAIRED = f"""{SIDE}{EXCHANGE}
for step in range(20):
    dist.all_reduce(torch.ones(8, device=device))
dist.broadcast(x, 1, group=side)
x.sum().item()
for group in (side, None):
    dist.barrier(group)
for op in (dist.irecv, dist.isend)[:: 1 - 2 * rank]:
    exchange(op)
dist.destroy_process_group()
"""
# The body, the kind of the first finding, and its culprits.
FAILURES = {
    "a rank raises while its peer reads a result": (
        """
if rank == 1:
    raise KeyError("label")
dist.all_reduce(x)
x.sum().item()
""",
        "rank-crashed",
        [1],
    ),
    "both ranks use the first GPU": (
        'dist.all_reduce(torch.ones(8, device="cuda:0"), group=dist.new_group())',
        "device-conflict",
        [],
    ),
    "a tensor on the host": ("dist.all_reduce(torch.ones(8))", "unsupported-call", []),
}


def receive_posted_ahead(group):
    """With `device_id` it hangs if `group` is `None`, the group of the collective."""
    return f"""
y, group = torch.ones(8, device=device), {group}
dist.recv(y, 1, group) if rank == 0 else dist.send(y, 0, group)
work = dist.irecv(y, 1, group) if rank == 0 else None
dist.all_reduce(x)
x.sum().item()
work.wait() if rank == 0 else dist.send(y, 0, group)
dist.destroy_process_group()
"""
