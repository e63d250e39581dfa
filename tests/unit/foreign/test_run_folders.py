"""A run folder gives the same diagnosis however it was packed, and what NCCL saved in it is evidence too."""

import shutil
import subprocess
from pathlib import Path

import pytest

from hangdoctor import api, rundir
from hangdoctor.supervisor import inject
from tests.support.jobs import ROOT
from tests.unit.foreign import damage, dumps, logs
from tests.unit.foreign.logs import analyze_files, found

FROZEN = ROOT / "fixtures" / "recorded" / "1"
NODES = FROZEN / "two_nodes" / "runs"
FOLLOWER, LEADER = sorted(NODES.glob("run-*"))
RUN_NAME = "run-20260102-030405.678-abcd_123"


def whole_run(folder, frozen, name=RUN_NAME):
    """A frozen recording, with the probe and the reports that a supervisor leaves beside it."""
    run = rundir.Run(shutil.copytree(FROZEN / frozen, folder / "runs" / name, ignore=lambda *_: ["about.json"]))
    inject.install(run, None)
    # Read as a log, the text would blame rank 0.
    run.save("report.txt", logs.text(logs.stories(0)["raises"]))
    run.save("report.json", api.render(api.analyze(run.path), "json"))
    return run.path


def tar(archive, inside, member):
    subprocess.run(["tar", "czf", archive, "-C", inside, member], check=True)
    return archive


PACKINGS = {
    "tar": lambda run, out: tar(out, run.parent, run.name),
    "tar with ./": lambda run, out: tar(out, run.parent, f"./{run.name}"),
    "tar from inside": lambda run, out: tar(out, run, "."),
    "tar of the parent": lambda run, out: tar(out, run.parent.parent, run.parent.name),
    "zip": lambda run, out: Path(shutil.make_archive(out, "zip", run.parent, run.name)),
    "zip from inside": lambda run, out: Path(shutil.make_archive(out, "zip", run)),
}


@pytest.mark.parametrize("name", [RUN_NAME, "last night"])
@pytest.mark.parametrize("frozen", ["nccl_mismatch", "nccl_healthy"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_packed_run_gives_the_diagnosis_of_the_folder(tmp_path, packing, frozen, name):
    run = whole_run(tmp_path, frozen, name)
    assert api.analyze(PACKINGS[packing](run, tmp_path / "packed")) == api.analyze(FROZEN / frozen)


@pytest.mark.parametrize(
    "packed",
    [
        [(NODES, LEADER.name)],
        [(LEADER, ".")],
        [(NODES, ".")],
        [(NODES, LEADER.name), (NODES, FOLLOWER.name)],
        [(LEADER, "."), (FOLLOWER, ".")],
    ],
    ids=["the leader", "the leader from inside", "the shared folder", "each node", "each node from inside"],
)
def test_an_archived_job_keeps_all_its_nodes(tmp_path, packed):
    diagnosis = api.analyze([tar(tmp_path / f"{n}.tgz", *each) for n, each in enumerate(packed)])
    assert (diagnosis.ranks_seen, diagnosis.calls_seen, diagnosis.gaps, diagnosis.notes) == (2, 22, (), ())
    assert found(diagnosis) == [("missing-call", [1])]


def test_what_the_nodes_told_each_other_is_not_listed_as_skipped():
    assert api.analyze(NODES).notes == ()


def test_of_several_runs_in_an_archive_the_newest_is_read_and_named(tmp_path):
    whole_run(tmp_path, "nccl_healthy", "run-20250101-000000.000-older")
    whole_run(tmp_path, "nccl_mismatch")
    diagnosis = api.analyze(tar(tmp_path / "all.tgz", tmp_path, "runs"))
    assert diagnosis.findings == api.analyze(FROZEN / "nccl_mismatch").findings
    assert diagnosis.notes[-1].message == f"{tmp_path}/all.tgz holds 2 runs; this is the newest, {RUN_NAME}"


def test_a_run_beside_its_own_archive_is_read_once(tmp_path):
    run = whole_run(tmp_path, "nccl_mismatch")
    tar(tmp_path / "copy.tgz", run.parent, run.name)
    assert api.analyze(tmp_path) == api.analyze(run)


def test_files_that_are_only_named_like_ours_are_read_as_logs():
    log = logs.text(logs.stories(1)["raises"]).encode()
    (finding,) = analyze_files({"a.tar": damage.tar({"out/run.json": b"{}", "out/report.txt": log})}).findings
    assert finding.culprits == (1,)
    assert finding.citations[0].file.endswith("a.tar/out/report.txt")


AFTER_THE_LAST_CALL_NS, BEFORE_IT_NS = 2 * 10**18, 10**18
DEAD_RANK = logs.text(logs.ras_json([{0: 5, 1: None}]))
as_it_lies_or_packed = pytest.mark.parametrize("pack", [lambda run, out: run, PACKINGS["tar"]], ids=["folder", "tar"])


def save_dumps(run, now_ns=AFTER_THE_LAST_CALL_NS):
    """They show that rank 1 never entered the second collective."""
    first, second = dumps.call("all_reduce"), dumps.call("all_reduce", done=False)
    (run / "flight-recorder").mkdir()
    for name, data in dumps.files({0: [first, second], 1: [first]}, prefix="77-0_rank_", now_ns=now_ns).items():
        (run / "flight-recorder" / name).write_bytes(data)


@pytest.fixture
def inconclusive(tmp_path):
    run = whole_run(tmp_path, "nccl_healthy")
    shutil.rmtree(max(run.glob("logs/*")))
    assert api.analyze(run).verdict == "inconclusive"
    return run


@as_it_lies_or_packed
def test_saved_dumps_name_the_cause_where_the_recording_cannot(inconclusive, tmp_path, pack):
    save_dumps(inconclusive)
    given = pack(inconclusive, tmp_path / "packed")
    diagnosis = api.analyze(given)
    assert (found(diagnosis), diagnosis.notes) == ([("missing-call", [1])], ())
    assert {Path(cited.file).parent.name for cited in diagnosis.findings[0].citations} == {"flight-recorder"}
    assert all(Path(cited.file).is_relative_to(given) for cited in diagnosis.findings[0].citations)


@as_it_lies_or_packed
def test_a_saved_ras_answer_names_a_dead_rank(inconclusive, tmp_path, pack):
    (inconclusive / "ras-node-a.txt").write_text(DEAD_RANK)
    assert found(api.analyze(pack(inconclusive, tmp_path / "packed"))) == [("rank-crashed", [1])]


@as_it_lies_or_packed
def test_a_finding_of_the_recording_outranks_what_was_saved_beside_it(tmp_path, pack):
    run = whole_run(tmp_path, "nccl_mismatch")
    (run / "ras-node-a.txt").write_text(DEAD_RANK)
    save_dumps(run)
    assert api.analyze(pack(run, tmp_path / "packed")).findings == api.analyze(FROZEN / "nccl_mismatch").findings


@as_it_lies_or_packed
def test_a_clean_run_stays_clean_whatever_was_saved_at_a_stall(tmp_path, pack):
    run = whole_run(tmp_path, "nccl_healthy")
    save_dumps(run)
    assert api.analyze(pack(run, tmp_path / "packed")) == api.analyze(FROZEN / "nccl_healthy")


def test_dumps_of_a_stall_that_passed_blame_nobody(inconclusive):
    save_dumps(inconclusive, BEFORE_IT_NS)
    assert found(api.analyze(inconclusive)) == []


def test_an_older_runs_saved_files_are_not_read(inconclusive, tmp_path):
    save_dumps(whole_run(tmp_path, "nccl_mismatch", "run-20250101-000000.000-older"))
    assert found(api.analyze(inconclusive.parent)) == []


def test_a_saved_answer_that_is_also_passed_is_not_taken_for_a_second_answer(inconclusive):
    (answer := inconclusive / "ras-node-a.txt").write_text(logs.text(logs.ras_text([2, 5])))
    assert found(api.analyze([inconclusive, answer])) == []
