"""Recordings of every released format open, whole, and give the diagnosis that they gave when they were made."""

import json
import random
import shutil

import pytest

from hangdoctor import api
from hangdoctor.errors import HangdoctorError
from hangdoctor.model.diagnosis import Verdict
from hangdoctor.probe import wire
from hangdoctor.settings import Judging
from tests.support import jobs

RECORDED = sorted(
    path.parent for top in ("fixtures", "hangdoctor/demos") for path in (jobs.ROOT / top).rglob("about.json")
)
DEMO = jobs.ROOT / "hangdoctor" / "demos" / "recorded" / "rank0-logs"


@pytest.mark.parametrize("folder", RECORDED, ids=lambda folder: folder.name)
def test_it_opens_whole(folder):
    about = json.loads((folder / "about.json").read_text())
    diagnosis = api.analyze(folder, Judging(as_nccl="--as" in about["options"]))

    assert (diagnosis.verdict.value, diagnosis.calls_seen, diagnosis.gaps) == (about["verdict"], about["calls"], ())
    first = [(finding.kind.value, list(finding.culprits)) for finding in diagnosis.findings[:1]]
    assert first == ([(about["kind"], about["culprits"])] if about["kind"] else [])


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
