"""Which frames of a stack a report shows."""

from hangdoctor.model.stacks import Frame, Stack


def test_a_test_of_torchs_own_shows_its_line_and_not_that_of_the_call_inside_torch():
    files = ("torch/distributed/distributed_c10d.py", "torch/testing/_internal/distributed/distributed_test.py")
    inner, own = (Frame(f"/env/site-packages/{file}", 1, "f", "torch") for file in files)

    assert (Stack((inner, own)).outside_torch, Stack((inner,)).outside_torch) == ((own,), (inner,))
