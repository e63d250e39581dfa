"""Reading other threads' frames."""

import subprocess
import sys
import threading

from hangdoctor.probe import frames
from tests.support import jobs

# Each round leaves a cycle whose collection needs the lock that `sys._current_frames` holds on Python 3.11.
GARBAGE = """
import gc, threading
from hangdoctor.probe import frames
class Holder:
    def __init__(self):
        self.local, self.me = threading.local(), self
def look():
    return frames.of_other_threads()
for threshold in range(1, 12):
    gc.set_threshold(threshold)
    for _ in range(500):
        Holder()
        look()
print(gc.isenabled())
gc.disable()
look()
print(gc.isenabled())
"""


def test_a_collection_cannot_freeze_the_process_and_the_collector_stays_as_it_was():
    done = subprocess.run([sys.executable, "-c", GARBAGE], capture_output=True, text=True, timeout=jobs.DEADLINE_S)

    assert done.stdout.split() == ["True", "False"], done.stderr


def test_only_a_method_without_arguments_is_named():
    class Probe:
        def item(self, *_):
            return frames.method_called(sys._getframe(1))

    probe = Probe()
    alias = probe.item
    seen = probe.item(), probe.item(threading.Lock), alias()

    assert seen == ("item", None, None)
