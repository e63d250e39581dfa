"""What the probe does before or after a method of the job's never changes how that method ends."""

import signal

import pytest

from hangdoctor.probe import patching, torch_compat

both = pytest.mark.parametrize("patch", [patching.before, patching.after])


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    monkeypatch.setattr(torch_compat, "hide_from_dynamo", lambda wrapper, **_: wrapper)


def doubler(patch, action):
    class Doubler:
        def double(self, number):
            return 2 * number

    patch(Doubler, "double", action)
    return Doubler()


@both
def test_a_failing_action_does_not_reach_the_job(patch):
    seen = []

    def action(_, number):
        seen.append(number)
        raise MemoryError

    assert (doubler(patch, action).double(4), seen) == (8, [4])


@both
def test_the_error_of_the_jobs_signal_handler_does(patch):
    def handler(number, frame):
        raise TimeoutError

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            doubler(patch, lambda *_: signal.raise_signal(signal.SIGUSR1)).double(4)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
