"""The common NCCL deadlocks are proven and stopped, and hangs that cannot be proven are not."""

import pytest

from tests.support import jobs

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
}


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_deadlock_is_proven_and_stopped(gpusim, tmp_path, name):
    size, body, kinds, culprits, line = DEADLOCKS[name]
    result = gpusim.check(tmp_path, jobs.ranks(size, gpusim.script(tmp_path, WARM + body)), "--confirm", "0")

    assert (result.report["job"]["ended"], result.first["certainty"]) == ("deadlock", "proven"), result.err
    assert result.first["kind"] in kinds and culprits in (None, result.first["culprits"]), result.err
    assert line in result.lines() and "native thread" not in result.err


def test_their_repaired_twins_are_clean(gpusim, tmp_path):
    body = f"""{SIDE}{EXCHANGE}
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
    result = gpusim.check(tmp_path, jobs.ranks(2, gpusim.script(tmp_path, WARM + body)), "--confirm", "0")

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err


@pytest.mark.torch(since=(2, 9))
@pytest.mark.parametrize("group", ["None", "dist.new_group()"])
def test_a_receive_that_is_posted_ahead_holds_back_its_groups_collectives(gpusim, tmp_path, group):
    body = f"""
y, group = torch.ones(8, device=device), {group}
dist.recv(y, 1, group) if rank == 0 else dist.send(y, 0, group)
work = dist.irecv(y, 1, group) if rank == 0 else None
dist.all_reduce(x)
x.sum().item()
work.wait() if rank == 0 else dist.send(y, 0, group)
dist.destroy_process_group()
"""
    script = gpusim.script(tmp_path, WARM + body, init="device_id=device")
    result = gpusim.check(tmp_path, jobs.ranks(2, script), "--confirm", "0")

    if group == "None":
        assert (result.report["job"]["ended"], result.first["kind"]) == ("deadlock", "wait-cycle"), result.err
        assert result.first["help"].startswith("post the `irecv` after the `all_reduce`")
    else:
        assert (result.code, result.report["verdict"]) == (0, "clean"), result.err


def test_a_dead_gpu_is_not_the_codes_fault(gpusim, tmp_path):
    body = """
if rank == 1:
    torch.cuda._sleep(10**18)
dist.broadcast(x, 1)
dist.all_reduce(x)
x.sum().item()
"""
    script = gpusim.script(tmp_path, WARM + body, init="device_id=device")
    result = gpusim.check(tmp_path, jobs.ranks(2, script), "--timeout", "6")

    assert (result.report["job"]["ended"], result.first["kind"]) == ("timeout", "transport"), result.err
    assert set(result.lines()) == {"dist.broadcast(x, 1)"}
    assert len(list(result.run.glob("flight-recorder/*"))) == 2


def test_a_rank_that_waits_for_its_own_gpu_is_named(gpusim, tmp_path):
    body = """
if rank == 1:
    torch.cuda._sleep(10**18)
x.sum().item()
dist.all_reduce(x)
x.sum().item()
"""
    result = gpusim.check(tmp_path, jobs.ranks(2, gpusim.script(tmp_path, WARM + body)), "--timeout", "6")

    assert (result.report["job"]["ended"], result.first["culprits"]) == ("timeout", [1]), result.err
    assert "waiting for the GPU" in result.first["message"]


def test_a_host_that_only_enqueues_makes_no_progress(gpusim, tmp_path):
    body = """
while rank == 1:
    time.sleep(1000)
while True:
    dist.all_reduce(x)
    time.sleep(0.2)
"""
    result = gpusim.check(tmp_path, jobs.ranks(2, gpusim.script(tmp_path, WARM + body)), "--timeout", "6")

    assert (result.first["kind"], result.first["culprits"]) == ("rank-stuck", [1]), result.err
    assert {call["index"] for call in result.first["calls"] if call["op"]} == {2}


def test_a_host_that_is_only_slow_behind_its_pending_call_is_left_to_finish(gpusim, tmp_path):
    body = """
side = dist.new_group(backend="gloo")
if rank == 0:
    dist.all_reduce(x)
    while not os.path.exists("go"):
        time.sleep(0.05)
dist.barrier(side)
if rank == 1:
    dist.all_reduce(x)
dist.destroy_process_group()
"""
    process = gpusim.start(tmp_path, "run", jobs.ranks(2, gpusim.script(tmp_path, WARM + body)), "--warn-after", "7")
    jobs.until(lambda: "(likely)" in (tmp_path / "err.txt").read_text() or process.poll() is not None)
    (tmp_path / "go").touch()
    result = jobs.finish(tmp_path, process)

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err
