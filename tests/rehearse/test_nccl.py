"""The stand-in for NCCL computes the right values, blocks the host only where a GPU would, and ends cleanly."""

import sys
from pathlib import Path

import pytest

from tests.support import jobs
from tests.support.simulated import STARTED

JOBS = Path(__file__).with_name("jobs")


def rehearse(folder, size, script, *arguments):
    options = ("--ranks", str(size), "--timeout", "60")
    return jobs.finish(folder, jobs.start(folder, "rehearse", [str(script), *arguments], *options))


def script(folder, body):
    return jobs.script(folder, STARTED.format(options="") + body, started=False)


@pytest.mark.parametrize("profile", ["lazy", "eager"])
def test_every_call_gives_the_right_values(tmp_path, profile):
    result = rehearse(tmp_path, 3, JOBS / "every_call.py", profile)

    assert (result.code, result.report["verdict"], result.out.count("handles")) == (0, "clean", 3), result.err


def test_a_host_runs_a_whole_step_ahead_of_a_blocked_stream(tmp_path):
    result = rehearse(tmp_path, 2, JOBS / "host_runs_ahead.py")

    assert (result.code, result.report["verdict"], result.out.count("tensor_parallel")) == (0, "clean", 2), result.err


def test_a_script_that_spawns_its_ranks(tmp_path):
    result = jobs.finish(
        tmp_path, jobs.start(tmp_path, "rehearse", [sys.executable, str(JOBS / "spawns_its_ranks.py")])
    )

    assert (result.code, result.report["verdict"], result.report["ranks"]["seen"]) == (0, "clean", 2), result.err


def test_a_rank_that_ends_first_still_serves_its_peer(tmp_path):
    body = """
x = torch.ones(8, device=device)
dist.all_reduce(x)
if rank == 1:
    while not os.path.exists("ending"):
        time.sleep(0.05)
    time.sleep(1)
dist.all_reduce(x)
open("ending", "w") if rank == 0 else print(x[0].item())
"""
    result = rehearse(tmp_path, 2, script(tmp_path, body))

    assert (result.code, result.report["verdict"], result.out) == (0, "clean", "4.0\n"), result.err


def test_a_host_that_never_reads_a_result_stops_at_the_full_launch_queue(tmp_path):
    body = """
x, other = torch.ones(8, device=device), dist.new_group()
dist.all_reduce(x), dist.all_reduce(x, group=other)
dist.all_reduce(x, group=other if rank else None)
while True:
    x.neg_()
"""
    result = rehearse(tmp_path, 2, script(tmp_path, body))

    assert (result.report["job"]["ended"], result.first["kind"]) == ("deadlock", "group-mismatch"), result.err


def test_a_root_whose_broadcast_went_into_a_buffer_does_not_delay_the_verdict(tmp_path):
    body = """
x = torch.ones(8, device=device)
dist.all_reduce(x)
if rank == 0:
    dist.broadcast(x, 0)
dist.barrier()
"""
    result = rehearse(tmp_path, 3, script(tmp_path, body))

    assert (result.report["job"]["ended"], result.first["culprits"]) == ("deadlock", [0]), result.err


def test_a_message_of_another_size_than_its_receive_does_not_delay_it_either(tmp_path):
    body = """
x = torch.ones(8 + rank, device=device)
dist.recv(x, 0) if rank else dist.send(x, 1)
x.sum().item()
dist.barrier()
"""
    result = rehearse(tmp_path, 2, script(tmp_path, body))

    assert (result.report["job"]["ended"], result.first["kind"]) == ("deadlock", "argument-mismatch"), result.err


@pytest.mark.torch(before=(2, 15))  # later, messages share the communicator of the collectives
def test_a_receive_that_stays_posted_does_not_fill_the_launch_queue(tmp_path):
    body = """
x, stop = torch.ones(8, device=device), torch.ones(1, device=device)
dist.send(stop, 0) if rank else dist.recv(stop, 1)
posted = None if rank else dist.irecv(stop, 1)
for _ in range(1100):
    dist.all_reduce(x, dist.ReduceOp.MAX)
dist.send(stop, 0) if rank else posted.wait()
dist.destroy_process_group()
"""
    result = rehearse(tmp_path, 2, script(tmp_path, body))

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err


def test_an_error_of_a_deferred_operator_is_raised_at_the_next_read(tmp_path):
    body = """
x, gate = torch.ones(1, dtype=torch.long, device=device), dist.new_group(backend="gloo")
dist.all_reduce(x)
if rank == 1:
    dist.barrier(gate)
dist.all_reduce(x)
if rank == 0:
    row = torch.ones(2, device=device)[x]
    dist.barrier(gate)
    print(row)
"""
    result = rehearse(tmp_path, 2, script(tmp_path, body))

    assert (result.first["kind"], result.first["culprits"]) == ("rank-crashed", [0]), result.err
    assert "IndexError" in result.first["message"]
