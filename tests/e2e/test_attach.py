"""`attach` on real jobs that know nothing of hangdoctor."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from hangdoctor import api
from hangdoctor.errors import EvidenceError
from hangdoctor.supervisor import pyspy
from tests.support import jobs
from tests.support.attached import running
from tests.support.jobs import until
from tests.unit.foreign.logs import found, said

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="attach reads /proc")

SLEEPER = """
from pathlib import Path

def fit(pair):
    value = torch.ones(1)
    dist.barrier()
    Path(f"dump_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    Path(f"ready{rank}-{os.getpid()}").touch()
    if rank == 1:
        time.sleep(600)
    dist.all_reduce(value) if rank == 0 else dist.recv(value, src=1, group=pair)

fit(dist.new_group([1, 2]))
"""
MOVING = """
from pathlib import Path

dist.barrier()
Path(f"ready{rank}-{os.getpid()}").touch()
while True:
    if rank == 1:
        time.sleep(0.05)
    dist.barrier()
"""
SPAWNED = """
from pathlib import Path

def fit(index):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=index, world_size=3)
    Path(f"ready{index}-{os.getpid()}").touch()
    time.sleep(600) if index == 2 else dist.barrier()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(fit, nprocs=3, start_method="fork")
"""


@pytest.fixture(scope="module")
def sleeper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sleeper")
    with running(folder, jobs.torchrun(3, jobs.script(folder, SLEEPER)), 3) as pids:
        yield pids


def test_the_sleeping_rank_is_named_and_the_job_is_untouched(sleeper, tmp_path):
    launcher, pids = sleeper
    switches = [psutil.Process(pid).num_ctx_switches() for pid in pids]
    command = [*jobs.HANGDOCTOR, "attach", str(launcher), "--seconds", "0.5", "--dir", str(tmp_path), "--json", "-"]
    done = subprocess.run(command, capture_output=True, text=True, env=jobs.environment())
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["kind"], finding["culprits"], finding["waiting"]) == (1, "rank-stuck", [1], [0, 2])
    assert finding["places"][0]["pid"] == pids[1]
    shown = " ".join(done.stderr.split())
    assert "asleep" in shown and "all_reduce on the default group" in shown
    assert "src=1" in shown and "`pair`" in shown
    assert "the ranks were sampled at" in shown
    assert psutil.pid_exists(launcher) and [psutil.Process(pid).num_ctx_switches() for pid in pids] == switches


def test_one_rank_leads_to_the_others_and_nodes_are_joined(sleeper, tmp_path):
    saved, diagnosis = api.attach(sleeper[1][2], seconds=0.1, folder=tmp_path)
    assert found(diagnosis) == [("rank-stuck", [1])]
    document = json.loads(next(saved.glob("*.json")).read_text())
    assert "value" not in {
        local["name"] for p in document["processes"] for t in p["threads"] for f in t["frames"] for local in f["locals"]
    }
    for process in document["processes"]:
        node = document | {"host": f"node{process['rank']}", "processes": [process]}
        (tmp_path / f"{node['host']}.json").write_text(json.dumps(node))
    assert found(api.analyze(tmp_path / "node0.json")) == []
    assert api.analyze(f"{tmp_path}/node*.json").findings[0].places[0].host == "node1"


def test_without_ptrace_it_says_how_to_allow_it_and_gives_states_and_dumps(sleeper, tmp_path, monkeypatch):
    def denied(pid, **options):
        raise pyspy.NoStacks("Permission Denied: Try running again with elevated permissions")

    monkeypatch.setattr(pyspy, "dump", denied)
    saved, diagnosis = api.attach(sleeper[0], seconds=0.1, folder=tmp_path)
    assert found(diagnosis) == []
    assert "ptrace_scope" in said(diagnosis) and "main thread is sleeping" in said(diagnosis)
    assert len(list(saved.glob("dump_rank_*"))) == 3 and diagnosis.calls_seen == 3


def test_a_job_that_moves_is_not_called_hung_until_a_rank_is_stopped(tmp_path):
    with running(tmp_path, jobs.torchrun(2, jobs.script(tmp_path, MOVING)), 2, hangs=False) as (launcher, pids):
        diagnosis = api.attach(launcher, seconds=2, folder=tmp_path)[1]
        assert found(diagnosis) == []
        assert "moved between the samples" in said(diagnosis)
        psutil.Process(pids[0]).send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED)
        assert found(api.attach(launcher, seconds=0.1, folder=tmp_path)[1]) == [("rank-stuck", [0])]


def test_ranks_of_torchs_own_multiprocessing_have_no_variables(tmp_path):
    command = [sys.executable, str(jobs.script(tmp_path, SPAWNED, started=False))]
    with running(tmp_path, command, 3) as (parent, pids):
        for pid in (parent, pids[0]):
            assert found(api.attach(pid, seconds=0.1, folder=tmp_path)[1]) == [("rank-stuck", [2])]


def test_a_process_that_is_no_job_is_an_error(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        until(lambda: psutil.Process(idle.pid).name() == "cat")
        with pytest.raises(EvidenceError, match="loaded torch"):
            api.attach(idle.pid, folder=tmp_path)
    with pytest.raises(EvidenceError, match="there is no process"):
        api.attach(idle.pid, folder=tmp_path)
