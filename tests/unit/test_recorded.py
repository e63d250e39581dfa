"""Recordings of every released format open, whole, and give the diagnosis that they gave when they were made."""

import json
import random
import shutil
import zlib

import pytest

from hangdoctor import api
from hangdoctor.errors import HangdoctorError
from hangdoctor.model.cluster import Action, Decision, NodeExcerpt, Status
from hangdoctor.model.diagnosis import Certainty, Kind, Verdict
from hangdoctor.probe import wire
from hangdoctor.settings import Judging
from hangdoctor.sources.cluster import codec
from tests.support import jobs

RECORDED = sorted(
    path.parent for top in ("fixtures", "hangdoctor/demos") for path in (jobs.ROOT / top).rglob("about.json")
)
DEMO = jobs.ROOT / "hangdoctor" / "demos" / "recorded" / "rank0-logs"
FORMAT_1 = jobs.ROOT / "fixtures" / "recorded" / "1"
NODES = FORMAT_1 / "two_nodes"


@pytest.mark.parametrize("folder", RECORDED, ids=lambda folder: folder.name)
def test_it_opens_whole(folder):
    about = json.loads((folder / "about.json").read_text())
    diagnosis = api.analyze(folder, Judging(as_nccl="--as" in about["options"]))

    assert (diagnosis.verdict.value, diagnosis.calls_seen, diagnosis.gaps) == (about["verdict"], about["calls"], ())
    first = [(finding.kind.value, list(finding.culprits)) for finding in diagnosis.findings[:1]]
    assert first == ([(about["kind"], about["culprits"])] if about["kind"] else [])
    assert diagnosis.ranks_seen == diagnosis.ranks_expected == about.get("ranks", diagnosis.ranks_seen)


@pytest.mark.parametrize(
    ("name", "certainty", "lines"),
    [
        ("nccl_mismatch", Certainty.PROVEN, {13}),
        ("nccl2_mismatch", Certainty.PROVEN, {13}),
        ("nccl_circle", Certainty.PROVEN, {17}),
        ("nccl_stalled_stream", Certainty.LIKELY, {16}),
        ("attached", Certainty.LIKELY, {13, 14}),
    ],
)
def test_a_fault_keeps_its_certainty_and_its_lines(name, certainty, lines):
    (finding,) = api.analyze(FORMAT_1 / name).findings

    assert finding.certainty == certainty
    assert {call.stack.user[0].line for call in finding.calls} == lines


@pytest.mark.parametrize("name", ["nccl_healthy", "nccl2_healthy"])
def test_every_call_on_a_gpu_is_listed(name):
    step = [("all_reduce", "0"), ("broadcast", "0"), ("send", "0"), ("recv", "0"), ("all_gather", "1")]
    calls = list(api.calls(FORMAT_1 / name))

    for rank in range(2):
        own = [call for call in calls if call.rank == rank]
        assert [(call.signature.op, call.group.name) for call in own] == [*step * 3, ("all_reduce", "0")]
        assert {call.signature.device_type for call in own} == {"cuda"}


@pytest.mark.parametrize(
    "patterns",
    [["runs/run-*"], ["digests/*"], ["runs/run-*-31kyguw3"], ["runs/run-*-1ruqmrm2", "digests/node0.log"]],
    ids=["run folders", "digests", "the leader's folder with its excerpts", "one folder and the other's digest"],
)
def test_two_nodes_open_whole_from(tmp_path, patterns):
    for path in (path for pattern in patterns for path in NODES.glob(pattern)):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / path.name)
    diagnosis = api.analyze(sorted(tmp_path.iterdir()))

    assert (diagnosis.ranks_seen, diagnosis.calls_seen, diagnosis.gaps) == (2, 22, ())
    assert [(each.kind, each.certainty, each.culprits) for each in diagnosis.findings] == [
        (Kind.MISSING_CALL, Certainty.PROVEN, (1,))
    ]


def holds(now, then):
    """Whether some JSON is the same as before, apart from new keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then


@pytest.mark.parametrize(
    ("pattern", "kind"), [("*-????????", Status), ("*.ruling", Decision), ("*.excerpt", NodeExcerpt)]
)
def test_what_nodes_told_each_other_loses_no_field(pattern, kind):
    packed = [path.read_bytes() for path in NODES.glob(f"runs/.jobs/*/{pattern}")]

    assert packed
    for then in packed:
        now = codec.pack(codec.unpack(kind, then))
        assert holds(json.loads(zlib.decompress(now))[1], json.loads(zlib.decompress(then))[1])


def test_an_older_leaders_ruling_still_stops_the_job():
    (path,) = NODES.glob("runs/.jobs/*/*.ruling")
    decision = codec.unpack(Decision, path.read_bytes())

    assert (decision.action, decision.diagnosis.findings[0].kind) == (Action.STOP, Kind.MISSING_CALL)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(DEMO, tmp_path / "run")


def test_records_of_unknown_types_are_skipped(copy):
    before = api.analyze(copy)
    newer = wire.frame(99, b"?") + wire.frame(wire.FACT, wire.encode({"type": "hologram", "at": 3}))
    newer += wire.frame(wire.DEFINITION, wire.ID.pack(10**6) + b'{"colour":1}')
    for file in copy.glob("logs/*/*"):
        data = file.read_bytes()
        file.write_bytes(data[: wire.FILE_HEADER.size] + newer + data[wire.FILE_HEADER.size :])

    assert api.analyze(copy) == before


@pytest.mark.parametrize(
    "fact",
    [
        {"type": "thread", "name": ["main"]},
        {"type": "closed", "group": "first"},
        {"type": "named", "group": 0, "name": "0", "rank": 2**21},
        {"type": "sample", "round": 1, "threads": [{"stack": [["a.py", "one", "f"]]}]},
    ],
)
def test_a_fact_with_a_wrong_value_is_a_gap(tmp_path, fact):
    run = shutil.copytree(FORMAT_1 / "nccl_healthy", tmp_path / "run")
    with open(min(run.glob("logs/*/head")), "ab") as head:
        head.write(wire.frame(wire.FACT, wire.encode(fact)))

    assert ["makes no sense" in gap.message for gap in api.analyze(run).gaps] == [True]


def test_a_newer_format_is_a_gap_that_says_to_upgrade(copy):
    for file in copy.glob("logs/*/*"):
        file.write_bytes(wire.FILE_HEADER.pack(wire.MAGIC, wire.VERSION + 1) + b"anything")
    diagnosis = api.analyze(copy)

    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert len(diagnosis.gaps) == 1 and "upgrade" in diagnosis.gaps[0].help


@pytest.mark.parametrize("seed", range(60))
def test_damage_never_gives_a_traceback_a_clean_verdict_or_another_culprit(copy, seed):
    rng = random.Random(seed)
    for file in rng.sample(sorted(copy.glob("logs/*/*")), rng.randint(1, 3)):
        data, place = bytearray(file.read_bytes()), rng.randrange(file.stat().st_size)
        how = rng.choice(["cut", "flip", "zero", "remove"])
        data[place:] = {"flip": bytes([data[place] ^ 4]) + data[place + 1 :], "zero": bytes(999)}.get(how, b"")
        file.unlink() if how == "remove" else file.write_bytes(data)
    try:
        diagnosis = api.analyze(copy)
    except HangdoctorError:
        return

    assert diagnosis.verdict != Verdict.CLEAN
    assert {rank for finding in diagnosis.findings for rank in finding.culprits} <= {0}
    assert diagnosis.findings or diagnosis.gaps


def test_a_recorded_trace_gives_the_line_that_was_taken():
    (excerpt,) = api.analyze(jobs.ROOT / "fixtures" / "recorded" / "1" / "traced").findings[0].excerpts

    assert (dict(excerpt.lines)[excerpt.line].strip(), excerpt.observed) == ("continue", True)
