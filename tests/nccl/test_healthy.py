"""Healthy jobs on NCCL are clean and draw no warning, neither while they train nor while all their ranks are idle."""

import importlib.util
from pathlib import Path

import pytest

from hangdoctor import api
from tests import programs
from tests.support import jobs

FOLDER = Path(__file__).with_name("healthy")
WARN_AFTER_S = 4
PACE = {"BUSY_S": "6", "PAUSE_S": "6"}  # each outlasts the warning's time
STEPS = 12

# The calls that each rank makes at least once in every step.
TORCH_ONLY = {
    "ddp": {"all_reduce", "broadcast"},
    "fsdp2": {"all_gather", "reduce_scatter"},
    "tensor_parallel": {"all_reduce", "all_gather", "reduce_scatter"},
    "interleaved_1f1b": {"send", "recv"},
    "blocking_wait": {"all_reduce"},
    "gloo_and_nccl": {"all_reduce"},
    "no_set_device": {"all_reduce"},
}
FRAMEWORKS = {
    "with_trainer": (["transformers", "accelerate"], {"all_reduce"}),
    "with_deepspeed": (["deepspeed"], {"all_gather", "reduce_scatter"}),
    "with_megatron": (["megatron"], {"send", "recv"}),
}


def assert_clean(gpusim, folder, command, ops):
    result = gpusim.run(folder, command, f"--warn-after={WARN_AFTER_S}", env=PACE)

    assert (result.code, result.report["verdict"], result.report["gaps"]) == (0, "clean", []), result.err
    said = [line for line in result.err.splitlines() if line.startswith("hangdoctor:")]
    assert [line for line in said if "recording in" not in line and "clean" not in line] == [], result.err
    made = [(call.rank, call.signature.op) for call in api.calls(result.run) if call.signature.device_type == "cuda"]
    counts = {(rank, op): made.count((rank, op)) for rank in range(2) for op in ops}
    assert min(counts.values()) >= STEPS, set(made)


@pytest.mark.parametrize("name", TORCH_ONLY)
def test_a_job_on_torch_alone(gpusim, tmp_path, name):
    assert_clean(gpusim, tmp_path, jobs.ranks(2, FOLDER / f"{name}.py"), TORCH_ONLY[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_job_on_a_framework(gpusim, tmp_path, name):
    packages, ops = FRAMEWORKS[name]
    for package in packages:
        if importlib.util.find_spec(package) is None:
            programs.missing(package, f"{package} is not installed")
    assert_clean(gpusim, tmp_path, jobs.torchrun(2, FOLDER / f"{name}.py"), ops)


@pytest.mark.parametrize("way", ["on the wait", "on the group"])
def test_a_wait_whose_timeout_is_caught_is_not_called_a_deadlock(gpusim, tmp_path, way):
    """Rank 1 cannot answer before rank 0 has given up, and the two stand in a circle until then."""
    body = f"""
        x, limit = torch.ones(4, device=device), timedelta(seconds=8)
        side, host = dist.new_group(), dist.new_group(backend="gloo")
        dist.all_reduce(x, group=side), torch.cuda.synchronize()
        if rank == 0:
            if {way == "on the group"}:
                dist.distributed_c10d._set_pg_timeout(limit, side)
            try:
                dist.all_reduce(x, group=side, async_op=True).wait(*[limit] * {way == "on the wait"})
            except RuntimeError:
                print("caught", flush=True)
        dist.barrier(host)
        os._exit(0)
    """
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_BLOCKING_WAIT": str(int(way == "on the group"))}
    result = gpusim.run(tmp_path, jobs.torchrun(2, gpusim.script(tmp_path, body)), env=env)

    assert (result.code, result.out, result.report["findings"]) == (0, "caught\n", []), result.err
    assert "deadlock" not in result.err
