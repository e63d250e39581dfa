import pytest

from tests.gpu import harness


def test_the_harness_works_on_gloo(tmp_path):
    names = ["wait_cycle_on_nccl/broken", "training/ddp"]
    cycle, training = harness.run("gloo", tmp_path, names, at_once=1, limit_s=170)

    assert "hangs always" in cycle.predicted and (cycle.bare, cycle.disagrees) == ("passes", True)  # it is not NCCL
    assert (training.watched, training.disagrees) == ("exited: clean", False)
    assert not cycle.faults and not training.faults
    assert harness.weights(tmp_path / "training/ddp/bare") and list(tmp_path.glob("*/*/watched/runs/*/logs/*/head"))
    assert harness.text([cycle, training], "gloo").endswith("1 disagreements, 0 faults")


def test_every_scenario_on_nccl(tmp_path):
    if not harness.has_cuda():
        pytest.skip("no GPU")
    rows = harness.run("nccl", tmp_path)

    assert not any(row.faults for row in rows), harness.text(rows, "nccl")
