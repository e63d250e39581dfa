"""`hangdoctor runs` through the life of a real job."""

import sys
from contextlib import suppress

import psutil

from hangdoctor.model.listed_runs import Caveat, ListedState
from hangdoctor.watch.runs import list_runs
from tests.support import jobs

JOB = """
while not os.path.exists("go"):
    time.sleep(0.02)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
time.sleep(600)
"""


def test_a_job_starts_runs_loses_its_supervisor_and_is_killed(tmp_path):
    def listed():
        return [(run.state, run.caveat, run.script, run.ranks) for run in list_runs(tmp_path / "runs")]

    script = str(jobs.script(tmp_path, JOB, started=False))
    supervisor = jobs.start(tmp_path, "run", [sys.executable, script])
    jobs.until(lambda: listed() == [(ListedState.STARTING, None, None, None)])
    (tmp_path / "go").touch()
    jobs.until(lambda: listed() == [(ListedState.RUNNING, None, script, 1)])
    children = psutil.Process(supervisor.pid).children(recursive=True)
    try:
        supervisor.kill()
        supervisor.wait()
        assert listed() == [(ListedState.RUNNING, Caveat.SUPERVISOR_GONE, script, 1)]
    finally:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()

    jobs.until(lambda: listed() == [(ListedState.ENDED, Caveat.SUPERVISOR_GONE, script, 1)])
