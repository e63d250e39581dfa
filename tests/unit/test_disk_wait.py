"""Work is waited for as long as it advances, and giving up names the reason."""

import itertools
import threading
import time

from hangdoctor.watch.disk_wait import DiskWait, GaveUp


def disk_wait(progress_count=lambda: 0, interrupted=lambda: False):
    return DiskWait(0.5, progress_count, interrupted)


def computes():
    while time.thread_time() < 1.5:
        pass
    return "done"


def test_work_that_uses_the_cpu_outlasts_the_limit():
    assert disk_wait().call(computes) == "done"


def test_so_does_work_that_waits_for_another_thread_that_advances():
    ready, looks = threading.Event(), itertools.count()

    def progress_count():
        if (look := next(looks)) == 6:
            ready.set()
        return look

    assert disk_wait(progress_count).call(ready.wait) is True


def test_work_that_stands_still_is_given_up_without_blaming_the_disk():
    never = threading.Event()
    outcome = disk_wait().call(never.wait)
    never.set()

    assert outcome.reason.startswith("hangdoctor stood still for 0.5 s at threading.py:")


def test_a_signal_ends_the_wait_once_the_limit_has_passed():
    never, looks = threading.Event(), itertools.count()
    outcome = disk_wait(looks.__next__, interrupted=lambda: True).call(never.wait)
    never.set()

    assert "told to end" in outcome.reason


def test_an_error_is_the_reason():
    assert disk_wait().call(lambda: {}["key"]) == GaveUp("KeyError('key')")
