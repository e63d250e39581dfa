"""On NCCL the hosts run ahead, so a straggler shows only in what the GPUs wait for."""

import pytest

from tests.support import jobs

PACED = jobs.ROOT / "tests" / "support" / "paced_job.py"


def run(gpusim, folder, *arguments, options=()):
    result = gpusim.run(folder, jobs.ranks(4, PACED, "--nccl", "--unit=0.01", *arguments), *options)
    assert result.report["verdict"] == "clean", result.err
    return result.report["stragglers"]


@pytest.mark.torch(since=(2, 5))
@pytest.mark.parametrize("work", ["host", "gpu"])
def test_a_slow_host_and_a_slow_gpu_are_named_alone(gpusim, tmp_path, work):
    stragglers = run(gpusim, tmp_path, f"--work={work}", "--slow=2", "--factor=4", "--steps=36")

    assert [each["ranks"] for each in stragglers] == [[2]]


def test_a_host_that_fell_behind_in_warm_up_is_no_straggler(gpusim, tmp_path):
    assert run(gpusim, tmp_path) == []


def test_with_gpu_timing_off_nobody_is_named(gpusim, tmp_path):
    assert run(gpusim, tmp_path, "--work=gpu", "--slow=2", "--factor=2", options=["--gpu-timing=off"]) == []
