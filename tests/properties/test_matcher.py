"""What must hold for every program, checked on seeded ones."""

import random
from dataclasses import replace

import pytest
from msgspec import structs

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.waits.proof import find_proof
from hangdoctor.model.diagnosis import Verdict
from hangdoctor.model.evidence import Evidence
from tests.support import programs
from tests.support.histories import History, blamed, diagnose, kinds, lines, replay_says_it_hangs, replayed

SEEDS = range(60)
SIZES = (1, 4, 9)


def faulty(fault, seeds=SEEDS, **shape):
    """Programs with that fault which really hang."""
    for seed in seeds:
        found = programs.broken(programs.valid(seed, **shape), seed, fault)
        if found and History(found[0]).hangs:
            yield seed, *found


def test_a_valid_program_is_clean():
    for seed in SEEDS:
        made = programs.valid(seed, sizes=SIZES)
        assert diagnose(made).verdict == Verdict.CLEAN, seed
        assert not replay_says_it_hangs(made), seed


def test_a_valid_program_cut_anywhere_yields_no_finding():
    for seed in SEEDS:
        rng, history = random.Random(seed), History(programs.valid(seed, sizes=SIZES))
        for _ in range(5):
            tracks = tuple(rank.track(high=rng.randrange(rank.next_id)) for rank in history.ranks)
            replay = replayed(replace(history.evidence(), tracks=tracks))
            diagnosis = recordings.diagnose(replay)
            assert (kinds(diagnosis), diagnosis.verdict) == ([], Verdict.INCONCLUSIVE), seed
            assert find_proof(replay) is None, seed


@pytest.mark.parametrize("fault", ["insert", "op", "root", "size"])
def test_the_injected_collective_is_the_one_reported(fault):
    reported = 0
    for seed, made, rank, op in faulty(fault):
        diagnosis = diagnose(made)
        assert op.line in lines(diagnosis.findings[0]), seed
        assert blamed(diagnosis) in ([rank], []), seed
        reported += blamed(diagnosis) == [rank]
    assert reported >= 15


@pytest.mark.parametrize("fault", programs.FAULTS)
def test_every_hang_gets_a_finding_and_no_innocent_rank_is_blamed(fault):
    cases = list(faulty(fault))
    assert len(cases) >= 5
    for seed, made, rank, _ in cases:
        diagnosis = diagnose(made)
        assert diagnosis.verdict == Verdict.FAULT, seed
        assert blamed(diagnosis) in ([rank], []), seed


@pytest.mark.parametrize("fault", ["insert", "op", "omit"])
def test_renumbering_the_ranks_renumbers_the_answer(fault):
    for seed, made, _, _ in faulty(fault, range(30)):
        new = random.Random(seed).sample(range(len(made.ranks)), len(made.ranks))
        before, after = diagnose(made), diagnose(made.renumbered(new))
        assert blamed(after) == sorted(new[rank] for rank in blamed(before)), seed
        assert kinds(after) == kinds(before), seed


@pytest.mark.parametrize("fault", programs.FAULTS)
def test_how_the_evidence_is_cut_into_pieces_changes_nothing(fault):
    for seed, made, _, _ in faulty(fault, range(20), sizes=SIZES):
        history = History(made).finished()
        whole = recordings.diagnose(replayed(history.evidence()))
        assert recordings.diagnose(replayed(*history.pieces(random.Random(seed)))).findings == whole.findings, seed


@pytest.mark.parametrize("fault", [None, "insert", "omit", "op", "tag"])
def test_losing_a_log_or_its_beginning_never_creates_a_culprit(fault):
    healthy = ((seed, programs.valid(seed, sizes=SIZES), None, None) for seed in range(40))
    for seed, made, culprit, _ in faulty(fault, range(40)) if fault else healthy:
        rng, history = random.Random(seed), History(made).finished()
        lost = rng.randrange(len(history.ranks))
        whole = history.evidence()
        tails = tuple(r.track(low=rng.randrange(r.next_id), after_loss=True) for r in history.ranks)
        one_tail = tuple(tails[lost] if number == lost else track for number, track in enumerate(whole.tracks))
        for damaged in (
            history.evidence(without=[lost]),
            Evidence(whole.facts, one_tail),
            Evidence(whole.facts, tails),
        ):
            diagnosis = recordings.diagnose(replayed(damaged))
            assert set(blamed(diagnosis)) <= {culprit}, seed
            assert diagnosis.verdict != Verdict.CLEAN, seed
            assert fault or not diagnosis.findings, seed


@pytest.mark.parametrize(
    "seed, fault, hangs",
    [
        (1, "swap", True),  # a mismatch that no later call repairs
        (5, "root", True),
        (14, "op", True),
        (171, "swap", False),  # a member finishes a small `reduce` before its root has entered
        *(
            (seed, "root", False) for seed in (95, 105, 115, 175, 235, 395, 425)
        ),  # a wrong root that changes no transfer
    ],
)
def test_the_replay_agrees_with_what_real_gloo_did(seed, fault, hangs):
    made, _, _ = programs.broken(programs.valid(seed, steps=2), seed, fault)

    assert replay_says_it_hangs(made) == hangs


def test_a_gloo_group_that_came_about_without_a_member_is_a_fault_even_if_unused():
    """On real Gloo this usually hangs, and passes when the other end happens to connect."""
    history = History(programs.program([programs.barrier()], [programs.barrier()], cpu=[0, 1]))
    history.ranks[0].facts[4] = structs.replace(history.ranks[0].facts[4], ranks=(0,))

    assert kinds(recordings.diagnose(replayed(history.finished().evidence()))) == ["group-creation-mismatch"]
