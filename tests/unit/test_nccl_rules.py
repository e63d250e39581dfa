"""NCCL's profiles, on histories of Gloo runs that passed and of NCCL runs whose hosts ran ahead."""

from dataclasses import replace

import pytest

from hangdoctor.analysis import rules, triage
from hangdoctor.analysis.proof import find_proof
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Certainty, Verdict
from hangdoctor.settings import Judging
from tests.support import programs
from tests.support.histories import History, blamed, diagnose, kinds, lines, replayed
from tests.support.programs import all_reduce, barrier, broadcast, program, recv, send, wait

PROFILES = {
    "LAZY": Judging(as_nccl=True, as_torch="2.13"),
    "EAGER-OLD": Judging(as_nccl=True, as_torch="2.6", as_device_id=True),
    "EAGER": Judging(as_nccl=True, as_torch="2.13", as_device_id=True),
    "NCCL2": Judging(as_nccl=True, as_torch="2.15"),
}


def predicted_in(made):
    assert diagnose(made).verdict == Verdict.CLEAN
    found = {name: diagnose(made, judging).findings for name, judging in PROFILES.items()}
    assert all(finding.certainty == Certainty.PREDICTED for findings in found.values() for finding in findings)
    return {name: findings[0] for name, findings in found.items() if findings}


def connected(rank, size):
    """An exchange in a safe order that opens every connection, so that only queues matter afterwards."""
    pairs = [(a, b) for a in range(size) for b in range(size) if a != b and rank in (a, b)]
    return [barrier(), *(send(b) if a == rank else recv(a) for a, b in pairs)]


def test_two_leading_irecvs_hang_in_every_profile():
    ranks = ([recv(1 - r, handle="a", line=5), send(1 - r, handle="b"), wait("a"), wait("b")] for r in (0, 1))
    found = predicted_in(program(*ranks))

    assert list(found) == list(PROFILES)
    assert all(5 in lines(finding) and "hangs always" in finding.details[-1] for finding in found.values())


def test_a_schedule_that_needs_independent_pairs_hangs_only_on_one_queue():
    made = program(
        [*connected(0, 3), recv(1, handle="a"), send(2), wait("a")],
        [*connected(1, 3), recv(2), send(0)],
        [*connected(2, 3), recv(0), send(1)],
    )
    found = predicted_in(made)

    assert list(found) == ["EAGER", "NCCL2"]
    assert "run in the order of issue" in " ".join(found["EAGER"].details)
    assert "2.15" in found["NCCL2"].details[-1]


def test_two_leading_isends_hang_only_once_the_buffers_are_full():
    ranks = ([*connected(r, 2), send(1 - r, handle="a"), recv(1 - r), wait("a")] for r in (0, 1))
    found = predicted_in(program(*ranks))

    assert list(found) == list(PROFILES)
    assert all("outgrow the buffers" in finding.details[-1] for finding in found.values())


def overlapping(first, second):
    return [all_reduce(first, handle="a"), all_reduce(second, handle="b"), wait("a"), wait("b")]


def test_opposite_async_order_hangs_always_at_first_use_and_else_by_chance():
    found = predicted_in(program(overlapping("tp", "dp"), overlapping("dp", "tp"), tp=[0, 1], dp=[0, 1]))

    assert "hangs always" in found["LAZY"].details[-1]
    assert "by chance" in found["EAGER"].details[-1] and "by chance" in found["NCCL2"].details[-1]


def test_the_same_async_order_is_fine():
    assert not predicted_in(program(overlapping("tp", "dp"), overlapping("tp", "dp"), tp=[0, 1], dp=[0, 1]))


def test_a_batch_meets_an_unbatched_receive_only_on_the_groups_communicator():
    made = program([barrier(), send(1, handle="a", batch=True), wait("a")], [barrier(), recv(0)])

    assert list(predicted_in(made)) == ["LAZY", "EAGER-OLD"]


def test_a_first_batch_needs_every_member_only_where_communicators_are_lazy():
    sender, receiver = (op(peer, group="pp", handle="a", batch=True) for op, peer in ((send, 1), (recv, 0)))
    made = program([sender, wait("a"), barrier()], [receiver, wait("a"), barrier()], [barrier()], pp=[0, 1, 2])

    assert list(predicted_in(made)) == ["LAZY"]


def test_tags_matter_only_where_they_reorder():
    sends = [send(1, tag=1, handle="a"), send(1, tag=2, handle="b"), wait("a"), wait("b")]
    swapped = predicted_in(program(sends, [recv(0, tag=2), recv(0, tag=1)]))

    assert [finding.kind.value for finding in swapped.values()] == ["tag-mismatch"] * 4
    assert not predicted_in(program(sends, [recv(0, tag=1), recv(0, tag=2)]))


def test_programs_in_one_global_order_are_clean_in_every_profile():
    for seed in range(25):
        assert not predicted_in(programs.valid(seed, steps=2)), seed


def crossed():
    """Both hosts have run far past the synchronous calls that their devices have in opposite orders."""
    start, later = [all_reduce("tp"), all_reduce("dp")], [broadcast(0, line=90)] * 5
    first, second = all_reduce("tp", line=50), all_reduce("dp", line=51)
    return program([*start, first, second, *later], [*start, second, first, *later], tp=[0, 1], dp=[0, 1])


def live(history):
    replay = replayed(history.sampled().evidence())
    return find_proof(replay), triage.diagnose(replay)


def test_a_cycle_that_the_counters_confirm_is_proven_and_blames_the_oldest_calls():
    proof, diagnosis = live(History(crossed(), backend="nccl").counters(tp=1, dp=1, world=0))

    assert proof is not None
    assert (kinds(diagnosis), diagnosis.findings[0].certainty) == (["wait-cycle"], Certainty.PROVEN)
    assert lines(diagnosis.findings[0]) == {50, 51}


@pytest.mark.parametrize(
    "backend, torch, counted", [("nccl", "2.13.0", False), ("nccl", "2.15.0", True), ("xccl", "2.13.0", True)]
)
def test_without_counters_or_on_inferred_rules_a_cycle_is_only_likely(backend, torch, counted):
    history = History(crossed(), backend=backend, torch=torch)
    proof, diagnosis = live(history.counters(tp=1, dp=1, world=0) if counted else history)

    assert proof is None
    assert (kinds(diagnosis), diagnosis.findings[0].certainty) == (["wait-cycle"], Certainty.LIKELY)


def test_a_cycle_that_buffering_may_resolve_stops_no_job():
    made = program(*([send(1 - rank), recv(1 - rank)] for rank in (0, 1)))
    proof, diagnosis = live(History(made, backend="nccl").counters(world=0))

    assert (proof, kinds(diagnosis)) == (None, ["wait-cycle"])


def test_counters_that_show_completion_overrule_the_rules():
    proof, diagnosis = live(History(crossed(), backend="nccl").counters(tp=2, dp=2, world=5))

    assert (proof, kinds(diagnosis)) == (None, [])


def test_a_mismatch_is_proven_at_once_and_stops_no_job():
    made = program([all_reduce(size=8), barrier()], [all_reduce(), barrier()], [all_reduce(), barrier()])
    proof, diagnosis = live(History(made, backend="nccl").counters(world=0))

    assert (proof, blamed(diagnosis), diagnosis.findings[0].certainty) == (None, [0], Certainty.PROVEN)


def test_ranks_that_agree_and_have_all_entered_point_at_the_transport():
    made = program(*[[all_reduce(), all_reduce(line=60), all_reduce()]] * 3)
    proof, diagnosis = live(History(made, backend="nccl").counters(world=1))

    assert (proof, kinds(diagnosis), blamed(diagnosis)) == (None, ["transport"], [])
    assert lines(diagnosis.findings[0]) == {60} and "node" in diagnosis.findings[0].details[0]


@pytest.mark.parametrize("uuids, wanted", [("aa", ["device-conflict"]), ("ab", [])])
def test_a_shared_gpu_is_judged_by_its_uuid(uuids, wanted):
    history = History(program([all_reduce()], [all_reduce()]), backend="nccl")
    for rank, uuid in zip(history.ranks, uuids, strict=True):
        rank.fact(facts.DeviceUsed, device="cuda:0", uuid=uuid)

    assert kinds(triage.diagnose(replayed(history.finished().evidence()))) == wanted


def test_a_rank_that_changes_its_device_alone():
    history = History(program(*[[all_reduce(), all_reduce()]] * 2), backend="nccl").counters(world=1).sampled()
    evidence = history.evidence()
    own = evidence.tracks[1]
    moved = replace(own.sites[1], signature=replace(own.sites[1].signature, device="cuda:1"))
    tracks = (evidence.tracks[0], replace(own, sites=(own.sites[0], moved)))
    diagnosis = triage.diagnose(replayed(replace(evidence, tracks=tracks)))

    assert (kinds(diagnosis), blamed(diagnosis)) == (["device-conflict"], [1])


def test_rules_are_chosen_from_what_was_recorded():
    def chosen(backend, cls=None, torch="2.13.0", bound=False, **more):
        started = facts.Started(process="p", torch=torch, **more)
        return rules.recorded(backend, cls, started, bound=bound, world=False)

    assert chosen("gloo") == rules.GLOO
    assert chosen("nccl", "ProcessGroupNCCL") == rules.LAZY
    assert chosen("nccl", "ProcessGroupNCCL", bound=True) == rules.EAGER
    assert chosen("nccl", torch="2.6.0", bound=True) == rules.EAGER_OLD
    assert chosen("nccl", "ProcessGroupNCCL2", torch="2.16.0") == rules.NCCL2
    assert chosen("nccl", "ProcessGroupNCCL", torch="2.16.0") == rules.LAZY
    assert chosen("nccl", env=(("TORCH_NCCL_BLOCKING_WAIT", "1"),)).wait_blocks_host
    assert chosen("nccl", hip="6.2") == chosen("mpi") == chosen("ucc") == rules.UNKNOWN


def test_a_mixed_group_has_rules_for_each_device():
    history = History(program([], []))
    both = (("cpu", "gloo", "ProcessGroupGloo"), ("cuda", "nccl", "ProcessGroupNCCL"))
    history.ranks[0].facts[-1] = replace(history.ranks[0].facts[-1], backends=both)
    seat = replayed(history.evidence()).processes["rank0"].seats[0]

    assert (seat.rules("cpu"), seat.rules("cuda")) == (rules.GLOO, rules.LAZY)


@pytest.mark.parametrize("torch, wanted", [("2.13", ["group-creation-mismatch"]), ("2.16", [])])
def test_a_gloo_subgroup_unbalances_the_splits_only_before_nccl2(torch, wanted):
    history = History(program([barrier()], [barrier()], saver=[0]))
    for rank in history.ranks:
        rank.facts[4] = replace(rank.facts[4], backend="gloo")
    judging = Judging(as_nccl=True, as_torch=torch, as_device_id=True)

    assert kinds(triage.diagnose(replayed(history.finished().evidence(), judging=judging))) == wanted
