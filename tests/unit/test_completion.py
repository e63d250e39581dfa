"""What counts as done, pending or unknown on a backend that queues, and what may be concluded from each."""

from dataclasses import replace

import pytest

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.matching import completion
from hangdoctor.analysis.waits.progress import measure_progress
from hangdoctor.analysis.waits.proof import find_proof
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Certainty, Ending, Job, Verdict
from hangdoctor.model.evidence import Evidence
from hangdoctor.probe import flight
from tests.support.histories import History, at_line, blamed, kinds, lines, replayed
from tests.support.programs import all_reduce, barrier, broadcast, program, recv, send


def on_nccl(*ranks, torch="2.13.0", **groups):
    return History(program(*ranks, **groups), backend="nccl", torch=torch)


def live(history, **sampling):
    replay = replayed(history.sampled(**sampling).evidence())
    return find_proof(replay), recordings.diagnose(replay)


def states(history):
    process = replayed(history.evidence()).processes["rank0"]
    return [completion.of(call).value for call in process.calls(range(process.history.size))]


def crossed():
    """Both hosts have run far past the synchronous calls that their devices have in opposite orders."""
    start, later = [all_reduce("tp"), all_reduce("dp")], [broadcast(0, line=90)] * 5
    first, second = all_reduce("tp", line=50), all_reduce("dp", line=51)
    return program([*start, first, second, *later], [*start, second, first, *later], tp=[0, 1], dp=[0, 1])


def three_calls():
    return on_nccl(*[[all_reduce(), all_reduce(line=60), all_reduce()]] * 3)


def test_without_evidence_a_call_is_unknown_and_nobody_waits():
    history = three_calls()
    replay = replayed(history.sampled().evidence())

    assert states(history) == ["unknown"] * 3
    assert not measure_progress(replay).pending and not recordings.anybody_waits(replay)
    assert not recordings.diagnose(replay).findings


@pytest.mark.parametrize("source", [History.queues, History.counters])
def test_ranks_that_agree_and_have_all_entered_point_at_the_transport(source):
    history = source(three_calls(), world=1)
    proof, diagnosis = live(history)

    assert states(history) == ["done", "pending", "pending"]
    assert (proof, kinds(diagnosis), blamed(diagnosis)) == (None, ["transport"], [])
    assert lines(diagnosis.findings[0]) == {60} and "node" in diagnosis.findings[0].details[0]


@pytest.mark.parametrize("source", [History.queues, History.counters])
def test_what_was_pending_shortly_before_a_clean_end_is_done(source):
    history = source(three_calls(), world=1).sampled().finished()

    assert states(history) == ["done"] * 3
    assert recordings.diagnose(replayed(history.evidence()), Job(Ending.EXITED, 0)).verdict == Verdict.CLEAN


def test_a_call_that_was_pending_once_when_the_job_was_killed_is_no_finding():
    history = three_calls().queues(world=1)
    for rank in history.ranks:
        rank.fact(facts.Ended)

    assert not recordings.diagnose(replayed(history.evidence())).findings


def test_a_destroyed_groups_calls_are_done():
    history = on_nccl(*[[all_reduce(), all_reduce("tp")]] * 2, tp=[0, 1]).queues(world=0, tp=0)
    history.ranks[0].fact(facts.GroupClosed, group=1)

    assert states(history) == ["pending", "done"]


def test_pending_becomes_unknown_once_the_host_moves_on_or_the_recorder_falls_silent():
    moved, silent = three_calls().queues(world=1), three_calls().queues(world=1)
    moved.ranks[0].call(all_reduce())
    silent.ranks[0].fact(facts.CompletionStatus, issued=0, reason="the job captures CUDA graphs")
    gaps = recordings.diagnose(replayed(silent.sampled().evidence()), Job(Ending.TIMEOUT)).gaps

    assert states(moved) == ["done", "unknown", "unknown", "unknown"]
    assert states(silent) == ["done", "unknown", "unknown"]
    assert any("captures CUDA graphs" in gap.message for gap in gaps)


def test_old_counters_that_stand_at_minus_one_or_go_backwards_show_nothing_pending():
    frozen, backwards = three_calls(), three_calls().counters(world=3).counters(world=2)
    frozen.ranks[0].fact(facts.Counters, group=0, enqueued=-1, completed=-1)

    assert (states(frozen), states(backwards)) == (["unknown"] * 3, ["done"] * 3)


def test_calls_are_progress_only_while_they_pair_off():
    history = on_nccl([], [])
    replay = replayed(history.evidence())

    def moves(rank, op):
        before, low = replay.progress, history.ranks[rank].next_id
        history.ranks[rank].call(op)
        replay.advance(Evidence(tracks=(history.ranks[rank].track(low),)))
        return replay.progress != before

    assert [moves(rank, all_reduce()) for rank in (0, 0, 1, 1, 1)] == [False, False, True, True, False]
    assert [moves(0, send(1)), moves(0, send(1)), moves(1, recv(0))] == [False, False, True]


@pytest.mark.parametrize("source", [History.queues, History.counters])
@pytest.mark.parametrize("torch", ["2.13.0", "2.16.0"])
def test_a_cycle_of_pending_calls_is_proven_and_blames_the_oldest_calls(source, torch):
    proof, diagnosis = live(source(History(crossed(), backend="nccl", torch=torch), tp=1, dp=1, world=0))

    assert proof is not None
    assert (kinds(diagnosis), diagnosis.findings[0].certainty) == (["wait-cycle"], Certainty.PROVEN)
    assert lines(diagnosis.findings[0]) == {50, 51}


@pytest.mark.parametrize("backend, known", [("nccl", False), ("xccl", True)])
def test_with_unknown_completion_or_inferred_rules_a_cycle_is_only_likely(backend, known):
    history = History(crossed(), backend=backend)
    proof, diagnosis = live(history.queues(tp=1, dp=1, world=0) if known else history)

    assert proof is None
    assert (kinds(diagnosis), diagnosis.findings[0].certainty) == (["wait-cycle"], Certainty.LIKELY)


@pytest.mark.parametrize("known, wanted", [(True, ["wait-cycle"]), (False, [])])
def test_a_cycle_that_buffering_may_resolve_stops_no_job(known, wanted):
    history = on_nccl(*([send(1 - rank), recv(1 - rank)] for rank in (0, 1)))
    proof, diagnosis = live(history.queues(world=0) if known else history)

    assert (proof, kinds(diagnosis)) == (None, wanted)


def test_completed_calls_overrule_the_rules():
    proof, diagnosis = live(History(crossed(), backend="nccl").queues(tp=2, dp=2, world=5))

    assert (proof, kinds(diagnosis)) == (None, [])


def test_a_mismatch_that_is_pending_on_every_member_is_a_deadlock():
    proof, diagnosis = live(on_nccl([all_reduce(size=8)], [all_reduce()], [all_reduce()]).queues(world=0))

    assert proof is not None and proof.covers_all_ranks
    assert (blamed(diagnosis), diagnosis.findings[0].certainty) == ([0], Certainty.PROVEN)


def test_a_mismatch_stops_no_job_where_it_may_pass_or_something_still_moves():
    def mismatch():
        return on_nccl([all_reduce(size=8)], [all_reduce()])

    one_unknown = mismatch().queues(world=0)
    one_unknown.ranks[1].fact(facts.CompletionStatus, issued=0)
    same_bytes = on_nccl([all_reduce()], [replace(all_reduce(), dtype="int32")]).queues(world=0)

    for history in (mismatch(), one_unknown, same_bytes):
        proof, diagnosis = live(history)
        assert (proof, kinds(diagnosis)) == (None, ["argument-mismatch"])


@pytest.mark.parametrize(
    ("kernel_wait", "proven"),
    [
        *((wait, True) for wait in ("", "futex_wait_queue", "futex_do_wait", "poll_schedule_timeout.constprop.0")),
        *((wait, False) for wait in ("hrtimer_nanosleep", "__do_sys_pause", "do_wait", "locks_lock_inode_wait")),
        *((wait, False) for wait in ("anon_pipe_read", "ep_poll", "do_epoll_wait", "unix_stream_read_generic")),
        *((wait, False) for wait in ("sk_wait_data", "wait_woken", "inet_csk_accept", "__skb_wait_for_more_packets")),
    ],
)
def test_a_mismatch_stops_a_job_only_where_its_hosts_may_wait_for_their_gpus(kernel_wait, proven):
    history = on_nccl([all_reduce(size=8)], [all_reduce()]).queues(world=0)

    assert (live(history, kernel_wait=kernel_wait)[0] is not None) is proven


@pytest.mark.parametrize("method, proven", [("item", True), (None, False)])
def test_a_cycle_through_hosts_needs_them_seen_waiting_for_their_gpus(method, proven):
    history = on_nccl([all_reduce("tp")], [all_reduce("dp")], tp=[0, 1], dp=[0, 1]).queues(tp=0, dp=0)

    assert (live(history, method=method)[0] is not None) == proven


@pytest.mark.parametrize("goes_on, proven", [(False, True), (True, False)])
def test_a_call_whose_peer_is_destroying_the_group_is_a_deadlock_unless_the_peer_goes_on(goes_on, proven):
    history = on_nccl([all_reduce(), all_reduce()], [all_reduce()]).queues(world=1)
    history.ranks[1].fact(facts.GroupClosing, group=0, stack=at_line(999))
    if goes_on:
        history.ranks[1].fact(facts.GroupClosed, group=0)

    assert (live(history)[0] is not None) == proven


def test_a_receive_that_was_only_posted_ahead_keeps_nobody_waiting():
    history = on_nccl([barrier(), recv(1, handle="a")], [barrier()]).queues(world=1)

    assert not recordings.anybody_waits(replayed(history.sampled().evidence()))


def entry(time_ns, name, state, numbers, retired=None):
    return {
        "time_created_ns": time_ns,
        "profiling_name": f"nccl:{name}",
        "state": state,
        "retired": state == "completed" if retired is None else retired,
        "is_p2p": name in ("send", "recv"),
        "collective_seq_id": numbers[0],
        "p2p_seq_id": numbers[1],
    }


def test_the_entries_of_a_batch_share_the_state_of_the_one_that_closes_it():
    def batch(time_ns, state, number):
        members = [entry(time_ns + n, name, "scheduled", (0, number)) for n, name in enumerate(("send", "recv"))]
        return [*members, entry(time_ns + 2, "coalesced", state, (0, number))]

    entries = [*batch(10, "completed", 1), *batch(20, "scheduled", 2)]

    assert flight.runs_of(entries, overwritten=False) == [("pending", 20, 22)]


def test_a_message_stays_pending_beside_later_collectives_that_have_completed():
    entries = [entry(1, "recv", "scheduled", (0, 1)), entry(2, "all_reduce", "completed", (1, 1))]

    assert flight.runs_of(entries, overwritten=False) == [("pending", 1, 1)]


def test_entries_that_were_given_up_or_overwritten_are_unknown():
    given_up, pending = entry(5, "send", "scheduled", (0, 1), retired=True), entry(5, "barrier", "scheduled", (1, 0))

    assert flight.runs_of([given_up], overwritten=False) == [("unknown", 5, 5)]
    assert flight.runs_of([pending], overwritten=True) == [("unknown", 0, 4), ("pending", 5, 5)]
