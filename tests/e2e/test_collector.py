"""The collector learns how a rank ended only if it saw the rank alive."""

import subprocess

import hangdoctor
from hangdoctor import rundir
from hangdoctor.supervisor import collector, inject
from tests.support import jobs

KILLED_WHEN_TOLD = """
dist.barrier()
if rank == 1:
    sys.stdin.read()
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
"""


def test_a_rank_that_is_killed_before_the_first_regular_copy_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "PERIOD_S", 3600)
    monkeypatch.setattr(collector, "STARTING_S", 3600)
    run, environment = rundir.create(tmp_path / "runs"), jobs.environment()
    environment.update(inject.variables(run, environment))

    with collector.Collector() as collecting:
        inject.install(run, collecting.folder)
        command = jobs.ranks(2, jobs.script(tmp_path, KILLED_WHEN_TOLD))
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL):
            jobs.until(lambda: len(collecting.processes()) == 2)
        collecting.settle()

    finding = hangdoctor.analyze(run.path).findings[0]
    assert (finding.kind, list(finding.culprits)) == ("rank-crashed", [1])
