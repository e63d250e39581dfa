"""What ends a stalled NCCL job is a symptom of the stall, unless a rank has failed for a reason of its own."""

import pytest
from msgspec import structs

from hangdoctor.analysis.diagnose import postmortem, recordings
from hangdoctor.analysis.summary import endings
from hangdoctor.analysis.summary.endings import StallState
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Ending, Job
from hangdoctor.model.evidence import Evidence
from tests.support.histories import History, blamed, kinds, replayed
from tests.support.programs import all_reduce, program

SECOND = 10**9
FAILED = Job(Ending.EXITED, 1)


def stalled(calls_of_rank1=1):
    """Rank 0 has made two calls at time 0, of which one has completed. The group's timeout is 600 s."""
    made = program([all_reduce(line=5)] * 2, [all_reduce(line=5)] * calls_of_rank1)
    return History(made, backend="nccl").counters(world=1).sampled()


def die(history, *deaths):
    """Each death is a rank, a signal and a time in seconds."""
    for rank, signal, seconds in deaths:
        history.ranks[rank].fact(facts.Ended, signal=signal, time_ns=int(seconds * SECOND))
    return history


def stall_state(deaths, stalled_s=5, *, call_at_s=None, signalled_s=None, proven=False, whole=True):
    history = stalled()
    cuts = {rank.name: rank.next_id for rank in history.ranks}
    replay = replayed(history.evidence())
    stall = endings.stall_of(replay, cuts, stalled_s * SECOND, stalled_s, proven=proven, whole=whole)
    if call_at_s is not None:
        history.ranks[1].call(all_reduce(line=5))
        track = history.ranks[1].track(cuts["rank1"])
        track.calls["entered_ns"] = call_at_s * SECOND
        replay.advance(Evidence(tracks=(track,)))
    ends = (fact for fact in die(history, *deaths).evidence().facts if isinstance(fact, facts.Ended))
    replay.advance(Evidence(facts=tuple(ends)))
    return endings.stall_state(replay, stall, signalled_s and signalled_s * SECOND)


@pytest.mark.parametrize(
    ("deaths", "more", "expected"),
    [
        pytest.param([], {}, StallState.UNCHANGED, id="nothing"),
        pytest.param([], {"call_at_s": 6}, StallState.OVER, id="moves on"),
        pytest.param([], {"signalled_s": 6}, StallState.SIGNALLED, id="time limit"),
        pytest.param([(0, "SIGTERM", 6)], {}, StallState.ENDED, id="launcher"),
        pytest.param([(0, "SIGTERM", 7)], {"call_at_s": 6}, StallState.OVER, id="moves on, then launcher"),
        pytest.param([(0, "SIGTERM", 6)], {"call_at_s": 7}, StallState.ENDED, id="launcher, then a handler calls"),
        pytest.param([(0, "SIGKILL", 36)], {"signalled_s": 6}, StallState.ENDED, id="time limit, then SIGKILL"),
        pytest.param([(0, "SIGKILL", 6), (1, "SIGKILL", 6.2)], {}, StallState.ENDED, id="all are killed"),
        pytest.param([(1, "SIGKILL", 6)], {}, StallState.KILLED, id="one is killed so far"),
        pytest.param([(1, "SIGKILL", 6), (0, "SIGTERM", 6.1)], {}, StallState.OVER, id="out of memory"),
        pytest.param([(1, "SIGKILL", 6), (0, "SIGKILL", 11)], {}, StallState.OVER, id="out of memory, harsh launcher"),
        pytest.param(
            [(0, "SIGKILL", 6), (1, "SIGKILL", 6)], {"whole": False}, StallState.OVER, id="one node is killed"
        ),
        pytest.param([(1, "SIGKILL", 6)], {"proven": True}, StallState.ENDED, id="killed in a deadlock"),
        pytest.param([(1, "SIGABRT", 6)], {}, StallState.OVER, id="native abort"),
        pytest.param([(0, "SIGABRT", 600)], {"stalled_s": 599}, StallState.ENDED, id="watchdog"),
        pytest.param([], {"stalled_s": 599, "call_at_s": 600}, StallState.ENDING, id="watchdog frees a host"),
        pytest.param(
            [(0, "SIGABRT", 601)], {"stalled_s": 599, "call_at_s": 600}, StallState.ENDED, id="and then aborts"
        ),
        pytest.param([(1, "SIGSEGV", 600)], {"stalled_s": 599}, StallState.OVER, id="late segfault"),
    ],
)
def test_what_becomes_of_a_stall(deaths, more, expected):
    assert stall_state(deaths, **more) is expected


def diagnosed(history, job=FAILED):
    return recordings.diagnose(replayed(history.evidence()), job)


def test_an_abort_at_the_groups_timeout_is_no_crash():
    assert kinds(diagnosed(die(stalled(2), (0, "SIGABRT", 600), (1, "SIGTERM", 600.1)))) == ["transport"]


@pytest.mark.parametrize("calls_of_rank1", [1, 2])
def test_an_abort_long_before_it_is_a_crash_even_with_a_call_pending(calls_of_rank1):
    diagnosis = diagnosed(die(stalled(calls_of_rank1), (0, "SIGABRT", 20), (1, "SIGTERM", 20.1)))

    assert (kinds(diagnosis), blamed(diagnosis)) == (["rank-crashed"], [0])


def test_an_abort_that_follows_the_death_of_a_peer_is_no_crash():
    assert blamed(diagnosed(die(stalled(), (1, "SIGSEGV", 20), (0, "SIGABRT", 20.1)))) == [1]


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0)])
def test_ranks_that_were_killed_with_nobody_watching_are_judged_as_they_stood(first, second):
    history = die(stalled(), (first, None, 20), (second, None, 20.1))
    diagnosis = postmortem.of_recording(replayed(history.evidence()))

    assert (kinds(diagnosis), blamed(diagnosis)) == (["rank-stuck"], [1])


@pytest.mark.parametrize(
    ("signal", "at_s", "kind"),
    [
        ("SIGTERM", 601, "rank-stuck"),
        ("SIGTERM", 599.8, "rank-stuck"),
        ("SIGTERM", 1, "rank-crashed"),
        ("SIGKILL", 601, "rank-crashed"),
    ],
)
def test_a_node_that_never_heard_of_the_stall_is_ended_by_its_launcher(signal, at_s, kind):
    history = stalled()
    history.ranks[0].fact(facts.Stopped, time_ns=600 * SECOND)
    diagnosis = diagnosed(die(history, (1, signal, at_s)))

    assert (kinds(diagnosis), blamed(diagnosis)) == ([kind], [1])


def test_a_rank_that_died_while_another_still_answered_stays_dead():
    history = die(stalled(), (1, None, 20))
    sample = next(fact for fact in history.ranks[0].facts if isinstance(fact, facts.Sampled))
    history.ranks[0].facts.append(structs.replace(sample, at=history.ranks[0].take_id(), time_ns=60 * SECOND))
    diagnosis = postmortem.of_recording(replayed(die(history, (0, None, 600)).evidence()))

    assert (kinds(diagnosis), blamed(diagnosis)) == (["rank-crashed"], [1])
