"""The common NCCL deadlocks are proven and stopped, and hangs that cannot be proven are not."""

import pytest

from tests.support import jobs
from tests.support.nccl_jobs import DEADLOCKS, FAILURES, REPAIRED, WARM, receive_posted_ahead


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_deadlock_is_proven_and_stopped(gpusim, tmp_path, name):
    size, body, kinds, culprits, line = DEADLOCKS[name]
    result = gpusim.check(tmp_path, jobs.ranks(size, gpusim.script(tmp_path, WARM + body)), "--confirm", "0")

    assert (result.report["job"]["ended"], result.first["certainty"]) == ("deadlock", "proven"), result.err
    assert result.first["kind"] in kinds and culprits in (None, result.first["culprits"]), result.err
    assert line in result.lines() and "native thread" not in result.err


def test_their_repaired_twins_are_clean(gpusim, tmp_path):
    result = gpusim.check(tmp_path, jobs.ranks(2, gpusim.script(tmp_path, WARM + REPAIRED)), "--confirm", "0")

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err


@pytest.mark.torch(before=(2, 15))
@pytest.mark.parametrize("name", FAILURES)
def test_a_job_that_fails_instead_gets_its_cause(gpusim, tmp_path, name):
    body, kind, culprits = FAILURES[name]
    result = gpusim.check(tmp_path, jobs.ranks(2, gpusim.script(tmp_path, WARM + body)))

    assert (result.report["job"]["ended"], result.first["kind"]) == ("exited", kind), result.err
    assert result.first["culprits"] == culprits


@pytest.mark.torch(since=(2, 9))
@pytest.mark.parametrize("group", ["None", "dist.new_group()"])
def test_a_receive_that_is_posted_ahead_holds_back_its_groups_collectives(gpusim, tmp_path, group):
    script = gpusim.script(tmp_path, WARM + receive_posted_ahead(group), init="device_id=device")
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
