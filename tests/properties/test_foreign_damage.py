"""Damage to a log never turns the culprit into another rank, and most damage changes nothing."""

from random import Random

import pytest

from hangdoctor.errors import EvidenceError
from hangdoctor.model.diagnosis import Verdict
from tests.unit.foreign import logs
from tests.unit.foreign.damage import HARMLESS, LOSSY
from tests.unit.foreign.logs import analyze_files, found

STORIES = list(logs.stories(0))
TEXTUAL = [
    "crlf",
    "colours",
    "progress bars",
    "srun",
    "pdsh",
    "ray",
    "kubectl",
    "interleaved",
    "run together",
    "hard wrapped",
]


def told(story, random):
    size = random.randrange(3, 7)
    culprit = random.randrange(size)
    return logs.text(logs.stories(culprit, size)[story]), culprit


@pytest.mark.parametrize("damage", HARMLESS)
def test_harmless_damage_changes_nothing(damage):
    for story in STORIES:
        random = Random(f"{story} {damage}")
        text, culprit = told(story, random)
        clean = found(logs.analyze(text))
        assert [culprits for _, culprits in clean] == [[culprit]], story
        assert found(analyze_files({"job.log": HARMLESS[damage](text, random)})) == clean, story


@pytest.mark.parametrize("story", STORIES)
def test_no_damage_blames_another_rank(story):
    for seed in range(70):
        random = Random(seed)
        text, culprit = told(story, random)
        names = [*random.sample(TEXTUAL, random.randrange(3)), random.choice(list(LOSSY))]
        for name in sorted(names, key=lambda name: [*TEXTUAL, *LOSSY].index(name)):
            text = (HARMLESS | LOSSY)[name](text, random).decode()
        try:
            diagnosis = analyze_files({"job.log": text.encode()})
        except EvidenceError:  # next to nothing was left
            assert len(text) < 20
            continue
        assert {rank for finding in diagnosis.findings for rank in finding.culprits} <= {culprit}, (seed, names)
        assert diagnosis.findings or (diagnosis.verdict is Verdict.INCONCLUSIVE and diagnosis.gaps)
