import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.gpu import harness, pack, scenarios
from tests.support import jobs

HARNESS = [sys.executable, "-m", "tests.gpu.harness"]


def printed(command, env, cwd=jobs.ROOT):
    """The lines of a run that found no fault. The harness has deadlines of its own."""
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def test_ranks_share_the_one_gpu(gpusim, tmp_path):
    names = ["training/ddp", "wait_cycle_on_nccl/broken"]
    lines = printed([*HARNESS, "--keep", tmp_path, *names], gpusim.environment(GPUSIM_DEVICES="1"))

    assert "1 x gpusim" in lines[0] and "cannot confirm NCCL's rules" in lines[0]
    assert lines.count("  2 ranks share a GPU, and talk over sockets") == 2
    assert [line for line in lines if "bare" in line] == ["  bare: passes", "  bare: hangs"]
    assert lines[-2].endswith(": wait-cycle")
    assert lines[-1] == "2 scenarios ran, 0 skipped: 0 disagreements, 0 faults"
    assert len(harness.weights(tmp_path / "training/ddp/watched")) == 2


def test_the_pack_says_what_it_skips_on_a_gpu_that_cannot_be_shared(gpusim, tmp_path):
    pack.copy_sources(tmp_path / "pack")
    env = gpusim.environment(GPUSIM_DEVICES="1", GPUSIM_EXCLUSIVE="1", PYTHON=sys.executable)
    lines = printed(["bash", "pack/run", "one_rank/training", "training/ddp"], env, cwd=tmp_path)

    assert lines[1:6] == [
        "one_rank/training",
        "  predicted: passes",
        "  bare: passes",
        "  watched: exited: clean",
        "training/ddp",
    ]
    assert lines[6].startswith("  skipped: it has 2 ranks, and a trial of two ranks on one GPU crashes")
    assert lines[7] == "1 scenarios ran, 1 skipped: 0 disagreements, 0 faults"
    assert "Duplicate GPU" in (tmp_path / "build/gpu/trial/one_sum/err.txt").read_text()


@pytest.mark.slow
def test_every_scenario(gpusim, tmp_path):
    lines = printed([*HARNESS, "--keep", tmp_path], gpusim.environment())

    assert lines[-1] == f"{len(scenarios.SCENARIOS)} scenarios ran, 0 skipped: 0 disagreements, 0 faults", lines


def test_without_a_gpu_everything_is_skipped():
    (line,) = printed([*HARNESS, "stalls"], {**os.environ, "CUDA_VISIBLE_DEVICES": ""})

    assert line.startswith("skipped all 4 scenarios") and "sees no GPU" in line


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="no such scenario: stall$"):
        scenarios.chosen(["training", "stall"])


def watched(ended, *kinds, line="dist.all_reduce(x)  # fault"):
    report = {"job": {"ended": ended}, "findings": [{"kind": kind} for kind in kinds]}
    return SimpleNamespace(code=int(bool(kinds)), report=report, lines=lambda: [line])


@pytest.mark.parametrize(
    ("name", "bare", "result", "wanted"),
    [
        ("training/ddp", "passes", watched("exited"), []),
        ("training/ddp", "passes", watched("exited", "transport"), ["a healthy job is not clean"]),
        ("wait_cycle_on_nccl/broken", "hangs", watched("timeout"), ["a hang has no finding"]),
        ("public_pipedream_threads/broken", "hangs", watched("exited"), []),  # it hangs by chance
        ("stalls/size_mismatch", "hangs", watched("deadlock", "argument-mismatch"), []),
        ("stalls/size_mismatch", "hangs", watched("timeout", "argument-mismatch"), ["it did not end as `deadlock`"]),
        ("stalls/size_mismatch", "crashes", watched("exited", "rank-crashed"), []),  # real NCCL may
        ("stalls/watchdog", "crashes", watched("exited"), ["the finding is not rank-stuck"]),
        ("stalls/watchdog", "crashes", watched("exited", "rank-stuck", line="pass"), ["the faulty line is not shown"]),
    ],
)
def test_what_counts_as_a_fault(name, bare, result, wanted):
    assert harness.faults(*scenarios.chosen([name]), bare, result, same_weights=True) == wanted


def test_changed_weights_are_a_fault():
    (scenario,) = scenarios.chosen(["training/ddp"])

    assert harness.faults(scenario, "passes", watched("exited"), same_weights=False) == ["its results changed"]
