"""Real Gloo jobs hang without hangdoctor, and `analyze` gets what they left behind."""

import shutil
import subprocess
from random import Random

import pytest

from hangdoctor import api
from tests.support import jobs
from tests.unit.foreign.damage import HARMLESS, LOSSY, tar
from tests.unit.foreign.logs import analyze_files, found, said

JOB = """
from pathlib import Path
from torch._C import _distributed_c10d as c10d

def dump(when):
    for form, content in (("pickle", c10d._dump_fr_trace()), ("json", c10d._dump_fr_trace_json())):
        Path(f"{when}-{form}").mkdir(exist_ok=True)
        Path(f"{when}-{form}/trace_{rank}").write_bytes(content)

def meet(name):
    Path(f"{name}{rank}").touch()
    while not all(Path(f"{name}{other}").exists() for other in range(size)):
        time.sleep(0.02)

def report(*error, hook=sys.excepthook):
    # The launcher ends all ranks once one has died, so each stays until all have said their part.
    dump("failed")
    hook(*error)
    meet("spoke")

sys.excepthook = report
value = torch.ones(4)
for step in range(12):
    dist.all_reduce(value)
    print("step", step, flush=True)
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
"""
ASLEEP = """
if rank == 1:
    meet("entered")
    dump("hung")
    dump("failed")
    Path("spoke1").touch()
    time.sleep(600)
work = dist.all_reduce(value, async_op=True)
dump("hung")
meet("entered")
work.wait()
"""
OTHER_OP = """
meet("entered")
dist.broadcast(value, 0) if rank == 2 else dist.barrier()
"""
RAISES = """
if rank == 2:
    {}["label"]
dist.barrier()
"""


def hang(folder, body):
    command = jobs.torchrun(3, jobs.script(folder, JOB + body))
    environment = jobs.environment(TORCH_FR_BUFFER_SIZE="8")  # the ring wraps
    with open(folder / "job.log", "w") as log:
        done = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, timeout=jobs.DEADLINE_S)
    assert done.returncode == 1
    return folder


@pytest.fixture(scope="module")
def asleep(tmp_path_factory):
    return hang(tmp_path_factory.mktemp("asleep"), ASLEEP)


@pytest.fixture(scope="module")
def other_op(tmp_path_factory):
    return hang(tmp_path_factory.mktemp("other_op"), OTHER_OP)


@pytest.fixture(scope="module")
def raises(tmp_path_factory):
    return hang(tmp_path_factory.mktemp("raises"), RAISES)


@pytest.mark.parametrize("evidence", ["job.log", "hung-pickle", "hung-json", "failed-pickle", "failed-json"])
def test_each_kind_of_evidence_names_the_sleeping_rank(asleep, evidence):
    assert found(api.analyze(asleep / evidence)) == [("missing-call", [1])]


def test_console_and_dumps_together_give_one_finding_with_the_line(asleep):
    diagnosis = api.analyze([asleep / "job.log", asleep / "hung-pickle", asleep / "hung-json"])
    assert found(diagnosis) == [("missing-call", [1])]
    line = diagnosis.findings[0].calls[-1].stack.user[0].line
    assert "async_op=True" in (asleep / "job.py").read_text().splitlines()[line - 1]


def test_without_its_dump_the_sleeping_rank_is_only_missing(asleep):
    diagnosis = api.analyze([asleep / "hung-pickle/trace_0", asleep / "hung-pickle/trace_2"])
    assert found(diagnosis) == []
    assert "no dump of rank 1" in said(diagnosis)


@pytest.mark.parametrize("evidence", ["job.log", "failed-pickle", "failed-json"])
def test_the_rank_with_another_call_is_named(other_op, evidence):
    assert found(api.analyze(other_op / evidence)) == [("op-mismatch", [2])]


def test_the_exception_is_the_cause_and_the_timeouts_are_not(raises):
    diagnosis = api.analyze([raises / "job.log", raises / "failed-pickle"])
    assert found(diagnosis) == [("rank-crashed", [2])]
    assert "KeyError: 'label'" in said(diagnosis)


@pytest.mark.parametrize(("job", "culprit"), [("asleep", 1), ("other_op", 2), ("raises", 2)])
def test_damage_to_a_real_log_never_blames_another_rank(request, job, culprit):
    text = (request.getfixturevalue(job) / "job.log").read_text()
    random = Random(job)
    for name, damage in [*HARMLESS.items(), *list(LOSSY.items()) * 8]:
        diagnosis = analyze_files({"job.log": damage(text, random), "other.log": "done"})
        assert {rank for finding in diagnosis.findings for rank in finding.culprits} <= {culprit}, name


def test_an_archive_can_hold_a_recording_beside_the_console(tmp_path):
    job = jobs.script(tmp_path, "dist.broadcast(torch.ones(1), 0) if rank == 1 else dist.barrier()")
    process = jobs.start(tmp_path, "check", jobs.ranks(3, job))
    assert process.wait(jobs.DEADLINE_S) == 1
    direct = api.analyze(tmp_path / "runs")
    kept = [tmp_path / "err.txt", *(path for path in (tmp_path / "runs").rglob("*") if path.is_file())]
    (tmp_path / "all.tgz").write_bytes(
        tar({str(path.relative_to(tmp_path)): path.read_bytes() for path in kept}, "w:gz")
    )
    shutil.rmtree(tmp_path / "runs")
    assert [culprits for _, culprits in found(direct)] == [[1]]
    assert api.analyze(tmp_path / "all.tgz").findings == direct.findings
