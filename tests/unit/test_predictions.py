"""`--as nccl` judges every call of a run, a window at a time, and says what it has left on Gloo."""

import random
from dataclasses import replace

import pytest
from msgspec import structs

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.knowledge.rule import BlockingCondition
from hangdoctor.analysis.matching import packed_recording
from hangdoctor.analysis.waits import lowering, windows
from hangdoctor.analysis.waits.wait_graph import WaitGraph
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Ending, Job, Verdict
from hangdoctor.settings import Judging
from tests.support import programs
from tests.support.histories import History, diagnose, kinds, lines, replayed
from tests.support.programs import all_reduce, barrier, program, recv, send, wait
from tests.support.stream_histories import StreamHistory, rehearse, synchronize, wait_on

LAZY = Judging(as_nccl=True, as_torch="2.13")
PROFILES = (LAZY, Judging(as_nccl=True, as_torch="2.4", as_device_id=True), Judging(as_nccl=True, as_torch="2.15"))
ENDED = Job(Ending.EXITED, 0)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "FEWEST_CALLS", 2)
    monkeypatch.setattr(windows, "MOST_CALLS", 2)
    monkeypatch.setattr(packed_recording, "PACKED_ROWS", 16)


def crossed(rank, first=recv, second=send, line=500, **more):
    return [first(1 - rank, handle="x", line=line, **more), second(1 - rank, **more), wait("x")]


def greeting(rank):
    return [op(1 - rank) for op in ((send, recv) if rank else (recv, send))]


@pytest.mark.parametrize("seed", range(6))
def test_a_late_hang_is_found_however_the_logs_are_read(seed):
    made = program(*([*[all_reduce(line=9)] * 60, *crossed(rank), *[barrier(line=8)] * 60] for rank in (0, 1)))
    history = History(made).finished()
    whole, in_pieces = (
        recordings.diagnose(replayed(*pieces, judging=LAZY), ENDED)
        for pieces in ([history.evidence()], history.pieces(random.Random(seed)))
    )

    assert kinds(whole) == ["wait-cycle"] and 500 in lines(whole.findings[0])
    assert in_pieces == whole


def test_a_report_in_between_does_not_wait_for_a_prediction():
    replay = replayed(History(program(crossed(0), crossed(1))).finished().evidence(), judging=LAZY)

    assert kinds(recordings.diagnose(replay, ENDED, interim=True)) == []
    assert kinds(recordings.diagnose(replay, ENDED)) == ["wait-cycle"]


def test_a_late_hang_that_always_happens_outranks_an_early_one_that_needs_full_buffers():
    def ops(rank, last):
        return [*greeting(rank), *crossed(rank, send, recv, line=400), *[barrier(line=8)] * 40, *last(rank)]

    both, early = (diagnose(program(ops(0, last), ops(1, last)), LAZY).findings[0] for last in (crossed, greeting))

    assert (lines(both), "hangs always" in both.details[-1]) == ({500}, True)
    assert (lines(early), "outgrow the buffers" in early.details[-1]) == ({400}, True)


def test_few_steps_exist_at_once_in_a_long_run(monkeypatch):
    sizes, solve = [], windows.unfinished
    monkeypatch.setattr(windows, "unfinished", lambda steps, *rest: sizes.append(len(steps)) or solve(steps, *rest))
    made = program(*([*greeting(rank), all_reduce(line=9), *[all_reduce("own")] * 3 * rank] * 100 for rank in (0, 1)))
    made.groups["own"] = [1]

    assert diagnose(made, LAZY).verdict == Verdict.CLEAN
    assert len(sizes) > 100 and max(sizes) < 50


def test_calls_that_are_posted_far_ahead_widen_the_window():
    posted = [recv(1, group="back", handle=str(number)) for number in range(40)]
    first = [recv(1, group="back"), *posted, send(1), *(wait(op.handle) for op in posted)]
    second = [send(0, group="back"), recv(0), *[send(0, group="back")] * 40]

    assert diagnose(program(first, second, back=[0, 1]), LAZY).verdict == Verdict.CLEAN


def test_no_window_ends_inside_a_batch():
    def ops(rank):
        batch = [op(1 - rank, handle=f"{op.__name__}{n}", batch=True) for op in (recv, send) for n in range(3)]
        return [barrier(), *batch, *(wait(op.handle) for op in batch)] * 3

    assert diagnose(program(ops(0), ops(1)), LAZY).verdict == Verdict.CLEAN


@pytest.mark.parametrize("seed", range(40))
def test_windows_agree_with_a_replay_of_all_calls_at_once(seed):
    made = programs.valid(seed)
    changed = programs.broken(made, seed, ("swap", "omit", "swap", "group")[seed % 4]) if seed % 5 else None
    evidence = History(changed[0] if changed else made, blocking=False).finished().evidence()
    replay = replayed(evidence, judging=PROFILES[seed % 3], predicting=True)
    processes = list(replay.processes.values())
    whole, playback = lowering.lower(replay, processes), windows.Playback(replay, processes)

    def waits(graph):
        return {(wait.rank, wait.call and wait.call.id, tuple(wait.missing.ranks)) for wait in graph.waits}

    for condition in reversed(BlockingCondition):
        *_, last = playback.stalls(condition)
        assert waits(last) == waits(WaitGraph(whole, condition))


def test_a_late_stop_of_a_rehearsal_is_predicted():
    def ops(rank):
        step = [send(1 - rank, group=f"from{rank}", handle="s"), recv(1 - rank, group=f"from{1 - rank}")]
        hello = [(send if rank == sender else recv)(1 - rank, group=f"from{sender}") for sender in (0, 1)]
        return [*hello, *[*step, wait_on("s", 50), synchronize(60)] * 30, step[0], synchronize(70), step[1]]

    (finding,) = rehearse(program(ops(0), ops(1), from0=[0, 1], from1=[0, 1])).findings

    assert finding.calls[0].stack.frames[0].line == 70


def cut_short(made, ends):
    history = History(made, blocking=False)
    for rank in history.ranks:
        for kind, fields in ends:
            rank.fact(kind, **fields)
    replay = replayed(history.evidence(), judging=LAZY, predicting=True)
    return next(windows.Playback(replay, list(replay.processes.values())).stalls(BlockingCondition.CHANCE))


@pytest.mark.parametrize(
    "ends", [[(facts.Stopped, {})], [(facts.Ended, {"signal": "SIGKILL"})], []], ids=["stopped", "killed", "running"]
)
def test_no_call_is_missing_from_a_rank_that_was_cut_short(ends):
    made = program([barrier(), all_reduce(), recv(1), barrier()], [barrier(), recv(0)])

    assert not cut_short(made, ends).stuck
    assert cut_short(made, [(facts.Exiting, {}), (facts.Ended, {"code": 0})]).stuck
    assert cut_short(program(crossed(0), [*crossed(1), barrier()]), ends).cycles


def test_a_run_whose_oldest_calls_are_lost_is_judged_by_the_rest():
    history = History(program(*([*[all_reduce(line=9)] * 60, *crossed(rank)] for rank in (0, 1)))).finished()
    tracks = tuple(rank.track(low, after_loss=True) for rank, low in zip(history.ranks, (45, 125), strict=True))
    diagnosis = recordings.diagnose(replayed(replace(history.evidence(), tracks=tracks), judging=LAZY), ENDED)

    assert kinds(diagnosis) == ["wait-cycle"] and lines(diagnosis.findings[0]) == {500}


def with_gloo_groups(history):
    for rank in history.ranks:
        is_subgroup = [isinstance(fact, facts.GroupOpening) and fact.group for fact in rank.facts]
        rank.facts = [
            structs.replace(f, backend="gloo") if own else f for f, own in zip(rank.facts, is_subgroup, strict=True)
        ]
    return history


def on_two_gloo_groups(first, second):
    ranks = (
        [
            all_reduce("quiet"),
            *(replace(op, group="side") for op in greeting(r)),
            *crossed(r, first, second, group="side"),
        ]
        for r in (0, 1)
    )
    return with_gloo_groups(History(program(*ranks, quiet=[0, 1], side=[0, 1]))).finished()


def test_a_gloo_group_that_would_always_hang_is_named_beside_the_verdict():
    evidence = on_two_gloo_groups(recv, send).evidence()
    left, judged = (
        recordings.diagnose(replayed(evidence, judging=replace(LAZY, as_all_groups=flag)), ENDED)
        for flag in (False, True)
    )

    assert (left.verdict, kinds(judged), judged.notes) == (Verdict.CLEAN, ["wait-cycle"], ())
    assert [note.message for note in left.notes] == [
        "left on Gloo, as the job asked, but would always hang on NCCL: group 2 (ranks 0-1), at main.py:500;"
        " `--as-all-groups` shows why",
        "left on Gloo, as the job asked: group 1 (ranks 0-1); `--as-all-groups` judges them too",
    ]


def test_a_gloo_group_that_would_only_sometimes_hang_is_just_listed():
    (note,) = recordings.diagnose(replayed(on_two_gloo_groups(send, recv).evidence(), judging=LAZY), ENDED).notes

    assert "hang" not in note.message and "group 2" in note.message


def test_the_gloo_groups_of_a_rehearsal_stay_gloo_and_get_no_note():
    history = on_two_gloo_groups(recv, send)
    observes = StreamHistory(program([])).ranks[0].facts[0].observes
    for rank in history.ranks:
        rank.facts[0] = structs.replace(rank.facts[0], observes=observes)
    left, judged = (
        recordings.diagnose(replayed(history.evidence(), judging=Judging(as_nccl=True, as_all_groups=flag)), ENDED)
        for flag in (False, True)
    )

    assert left.verdict == Verdict.CLEAN and not any("left on" in note.message for note in left.notes)
    assert kinds(judged) == ["wait-cycle"]
