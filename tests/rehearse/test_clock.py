"""The clocks that `--provoke clock` puts in the place of Python's."""

import subprocess
import sys

from tests.support import jobs

PROGRAM = """
import datetime, logging, pickle, sys, time, types
from hangdoctor.standin import clock

sys.modules["torch"] = types.SimpleNamespace(__file__="/torch/__init__.py")
clock.install()
from time import monotonic, perf_counter_ns

class Timer:
    read = time.time

def readings():
    now = datetime.datetime.now(datetime.timezone.utc)
    assert type(now) is datetime.datetime
    of_python = logging.makeLogRecord({}).created
    return Timer().read(), monotonic(), perf_counter_ns() / 1e9, now.timestamp(), of_python

before = readings()
clock.on_read = lambda file, line: True
print([round((late - early) / 86400) for early, late in zip(before, readings())])
assert pickle.loads(pickle.dumps(time.time)) is time.time
"""


def test_the_clocks_jump_for_the_job_and_not_for_the_standard_library():
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=jobs.ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[7, 7, 7, 7, 0]\n", "")
