"""`attach` on real jobs whose rank 1 reads a DataLoader while rank 0 waits. Each moves until it is told to stick."""

import signal
import sys
from collections import Counter

import psutil
import pytest

from hangdoctor import api
from hangdoctor.supervisor import pyspy, snapshot
from tests.support.attached import announced, family, forked, is_still, lines, running
from tests.support.jobs import until
from tests.unit.foreign.logs import found, said

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="attach reads /proc")

READER = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return {rows}
    def __getitem__(self, index):
        time.sleep(0.02)
        if torch.utils.data.get_worker_info().id == 1 and os.path.exists("stick"):
            announce("stuck")
            time.sleep(600)
        return index

def fit(rank):
    if rank == 0:
        announce("ready0")
        dist.barrier()
    loader = torch.utils.data.DataLoader(Rows(), {options})
    for batch in loader:
        if batch[-1] == 3:
            announce("ready1")
    for epoch in range(10**6):
        list(loader)
"""


def stick(folder, pids):
    """The pid of the stuck worker, once its siblings have run out of work."""
    (folder / "stick").touch()
    worker = announced(folder, "stuck")
    until(lambda: is_still(family(pids)))
    return worker


@pytest.mark.parametrize(
    ("rows", "options", "seconds"),
    [
        (10**6, "num_workers=3, multiprocessing_context='fork'", 5.5),  # torch polls anew every 5 s
        (8, "num_workers=2, multiprocessing_context='spawn', persistent_workers=True", 0.2),
        (10**6, "num_workers=2, batch_size=2, multiprocessing_context='forkserver'", 0.2),
    ],
    ids=["fork", "spawn", "forkserver"],
)
def test_a_slow_loader_is_not_blamed_until_a_worker_sticks(tmp_path, rows, options, seconds):
    command = forked(tmp_path, 2, READER.format(rows=rows, options=options))
    with running(tmp_path, command, 2, hangs=False) as (parent, pids):
        healthy = api.attach(parent, seconds=1, folder=tmp_path)[1]
        worker = stick(tmp_path, pids)
        saved, diagnosis = api.attach(parent, seconds=seconds, folder=tmp_path)

    assert found(healthy) == [] and "rank 1 moved" in said(healthy)
    assert found(diagnosis) == [("rank-stuck", [1])], said(diagnosis)
    (finding,) = diagnosis.findings
    assert (finding.waiting, finding.places[0].pid, diagnosis.ranks_seen) == ((0,), pids[1], 2)
    assert lines(finding)[f"DataLoader worker, pid {worker}"] == "time.sleep(600)"
    assert len(finding.calls) == 3 and [frame.function for frame in finding.calls[1].stack.user] == ["__getitem__"]
    assert api.analyze(saved) == diagnosis


def test_a_spawned_rank_keeps_its_number_if_its_last_sample_is_cut_short(tmp_path, monkeypatch):
    dump, samples = pyspy.dump, Counter()

    def cut_short(pid, with_locals=False):
        threads = dump(pid, with_locals=with_locals)
        samples[pid] += with_locals
        return (
            [each | {"frames": each["frames"][:1]} for each in threads] if samples[pid] == snapshot.ROUNDS else threads
        )

    command = forked(tmp_path, 2, READER.format(rows=10**6, options="num_workers=1"))
    with running(tmp_path, command, 2, hangs=False) as (parent, pids):
        monkeypatch.setattr(pyspy, "dump", cut_short)
        diagnosis = api.attach(parent, seconds=0.2, folder=tmp_path)[1]

    assert samples[pids[1]] == snapshot.ROUNDS
    assert (found(diagnosis), diagnosis.ranks_seen) == ([], 2), said(diagnosis)


def test_a_stopped_worker_is_shown_and_its_pid_leads_to_the_job(tmp_path):
    command = forked(tmp_path, 2, READER.format(rows=10**6, options="num_workers=1"))
    with running(tmp_path, command, 2, hangs=False) as (_, pids):
        (worker,) = psutil.Process(pids[1]).children()
        worker.send_signal(signal.SIGSTOP)
        until(lambda: worker.status() == psutil.STATUS_STOPPED and is_still(pids))
        diagnosis = api.attach(worker.pid, seconds=0.2, folder=tmp_path)[1]

    assert found(diagnosis) == [("rank-stuck", [1])], said(diagnosis)
    assert f"pid {worker.pid}, stopped by a signal" in said(diagnosis)
