"""A torch that is newer than any we know is tried first. Where the hook fails, Python's calls are still recorded."""

import json

import pytest

from tests.support import jobs

FUTURE = 'torch.__version__ = "9.0.0"\n'
RENAMED = FUTURE + "del torch._C._dispatch_keyset_full_after\n"
TRAINING = """
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
for step in range(3):
    with model.no_sync():
        model(torch.randn(4, 2)).sum().backward()
    model(torch.randn(4, 2)).sum().backward()
    dist.send(torch.ones(2), 1, tag=step) if rank == 0 else dist.recv(torch.ones(2), tag=step)
    dist.all_gather_object([None] * size, step)
    dist.reduce(torch.ones(1), 1, dist.ReduceOp.MAX)
    dist.scatter(torch.ones(1), [torch.ones(1)] * size if rank == 0 else None)
    dist.all_to_all_single(torch.ones(2), torch.ones(2))
dist.monitored_barrier()
"""


def checked(folder, torch, body):
    return jobs.check(folder, jobs.ranks(2, jobs.script(folder, torch + jobs.STARTED + body, started=False)))


@pytest.mark.parametrize(("torch", "degrades"), [(FUTURE, False), (RENAMED, True)], ids=["works", "changed"])
def test_a_future_torch_is_recorded_and_the_report_says_what_was_not_seen(tmp_path, torch, degrades):
    result = checked(tmp_path, torch, TRAINING)

    assert result.report["verdict"] == "clean", result.err
    assert ("fails our self-test" in result.err) == degrades
    assert ("were not seen" in json.dumps(result.report["notes"])) == degrades
    assert jobs.cli("log", "--rank", "0", result.run).stdout.count("gradient bucket 0") == 3


def test_without_the_hook_a_deadlock_against_ddp_is_still_proven(tmp_path):
    body = TRAINING + "dist.barrier() if rank == 0 else model(torch.randn(4, 2)).sum().backward()\n"
    result = checked(tmp_path, RENAMED, body.replace(", torch.nn.BatchNorm1d(2)", ""))

    assert (result.report["job"]["ended"], result.first["certainty"]) == ("deadlock", "proven"), result.err
    assert {call["op"] for call in result.first["calls"]} == {"barrier", "all_reduce"}


def test_without_the_hook_threads_that_race_are_found(tmp_path):
    racing = (jobs.ROOT / "fixtures" / "jobs" / "thread_unsafe_metrics_thread" / "broken.py").read_text()
    result = jobs.check(tmp_path, jobs.ranks(2, jobs.script(tmp_path, RENAMED + racing, started=False)))

    assert "fails our self-test" in result.err
    assert result.first["kind"] == "thread-unsafe", result.err


def test_without_the_hook_threads_that_take_turns_are_clean(tmp_path):
    body = """
for _ in range(3):
    dist.barrier()
    helper = threading.Thread(target=dist.barrier)
    helper.start()
    helper.join()
"""
    result = checked(tmp_path, RENAMED, body)

    assert result.report["verdict"] == "clean", result.err
    assert "two threads" not in json.dumps(result.report["notes"])


def test_without_the_hook_join_is_a_gap_and_never_a_fault(tmp_path):
    body = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
with model.join():
    for step in range(2 + rank):
        model(torch.ones(2)).sum().backward()
"""
    result = checked(tmp_path, RENAMED, body)

    assert (result.code, result.report["job"]["exit_code"]) == (3, 0), result.err
    assert "`Join`" in result.report["gaps"][0]["message"]
