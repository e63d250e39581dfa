"""NCCL's profiles, and which of them a recording gets."""

from dataclasses import replace

import pytest
from msgspec import structs

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.knowledge import backends
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Certainty, Verdict
from hangdoctor.settings import Judging
from tests.support import programs
from tests.support.histories import History, blamed, diagnose, kinds, lines, replayed
from tests.support.programs import all_reduce, barrier, program, recv, send, wait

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


@pytest.mark.parametrize("uuids, wanted", [("aa", ["device-conflict"]), ("ab", [])])
def test_a_shared_gpu_is_judged_by_its_uuid(uuids, wanted):
    history = History(program([all_reduce()], [all_reduce()]), backend="nccl")
    for rank, uuid in zip(history.ranks, uuids, strict=True):
        rank.fact(facts.DeviceUsed, device="cuda:0", uuid=uuid)

    assert kinds(recordings.diagnose(replayed(history.finished().evidence()))) == wanted


@pytest.mark.parametrize("new_gpu", ["of nobody", "of rank 0"])
def test_a_rank_that_changes_its_device_alone(new_gpu):
    history = History(program(*[[all_reduce(), all_reduce()]] * 2), backend="nccl")
    for rank, device, uuid in (0, "cuda:0", "of rank 0"), (1, "cuda:0", "of rank 1"), (1, "cuda:1", new_gpu):
        history.ranks[rank].fact(facts.DeviceUsed, device=device, uuid=uuid)
    evidence = history.queues(world=1).sampled().evidence()
    own = evidence.tracks[1]
    moved = replace(own.sites[1], signature=replace(own.sites[1].signature, device="cuda:1"))
    tracks = (evidence.tracks[0], replace(own, sites=(own.sites[0], moved)))
    diagnosis = recordings.diagnose(replayed(replace(evidence, tracks=tracks)))

    assert (kinds(diagnosis), blamed(diagnosis)) == (["device-conflict"], [1])


def test_rules_are_chosen_from_what_was_recorded():
    def chosen(backend, cls=None, torch="2.13.0", bound=False, **more):
        started = facts.Started(process="p", torch=torch, **more)
        return backends.recorded(backend, cls, started, bound=bound, world=False)

    assert chosen("gloo") == backends.GLOO
    assert chosen("nccl", "ProcessGroupNCCL") == backends.LAZY
    assert chosen("nccl", "ProcessGroupNCCL", bound=True) == backends.EAGER
    assert chosen("nccl", torch="2.6.0", bound=True) == backends.EAGER_OLD
    assert chosen("nccl", "ProcessGroupNCCL2", torch="2.16.0") == backends.NCCL2
    assert chosen("nccl", "ProcessGroupNCCL", torch="2.16.0") == backends.LAZY
    assert chosen("nccl", env=(("TORCH_NCCL_BLOCKING_WAIT", "1"),)).wait_blocks_host
    assert chosen("nccl", hip="6.2") == chosen("mpi") == chosen("ucc") == backends.UNKNOWN


def test_a_mixed_group_has_rules_for_each_device():
    history = History(program([], []))
    both = (("cpu", "gloo", "ProcessGroupGloo"), ("cuda", "nccl", "ProcessGroupNCCL"))
    history.ranks[0].facts[-1] = structs.replace(history.ranks[0].facts[-1], backends=both)
    membership = replayed(history.evidence()).processes["rank0"].memberships[0]

    assert (membership.rules("cpu"), membership.rules("cuda")) == (backends.GLOO, backends.LAZY)


@pytest.mark.parametrize("torch, wanted", [("2.13", ["group-creation-mismatch"]), ("2.16", [])])
def test_a_gloo_subgroup_unbalances_the_splits_only_before_nccl2(torch, wanted):
    history = History(program([barrier()], [barrier()], saver=[0]))
    for rank in history.ranks:
        rank.facts[4] = structs.replace(rank.facts[4], backend="gloo")
    judging = Judging(as_nccl=True, as_torch=torch, as_device_id=True)

    assert kinds(recordings.diagnose(replayed(history.finished().evidence(), judging=judging))) == wanted


@pytest.mark.parametrize("setting, blocks", [("1", True), ("True", True), ("y", True), ("0", False), ("no", False)])
def test_settings_are_read_as_torch_reads_them(setting, blocks):
    started = facts.Started(process="p", torch="2.13.0", env=(("TORCH_NCCL_BLOCKING_WAIT", setting),))

    assert backends.recorded("nccl", "ProcessGroupNCCL", started, bound=False, world=True).wait_blocks_host == blocks


def test_messages_leave_their_pair_communicators_with_torch_2_9():
    old, new = (backends.profile((2, minor), bound=True, world=True) for minor in (8, 9))

    assert (old.pair_communicators, new.pair_communicators, old.inferred) == (True, False, False)


def test_another_librarys_backend_under_the_name_nccl_has_only_inferred_rules():
    started = facts.Started(process="p", torch="2.13.0")

    assert backends.recorded("nccl", "_BackendWrapper", started, bound=False, world=True).inferred


@pytest.mark.parametrize("world, splits", [("gloo", False), ("nccl", True)])
def test_members_split_only_a_world_that_has_a_communicator(world, splits):
    history = History(program([], [], [], tp=[0, 1]), backend=world, torch="2.8.0", device_id="cuda:0")
    history.ranks[0].facts[-1] = structs.replace(
        history.ranks[0].facts[-1], backends=(("cuda", "nccl", "ProcessGroupNCCL"),)
    )
    chosen = replayed(history.evidence()).processes["rank0"].memberships[1].rules("cuda")

    assert (chosen.members_split is not None, chosen.creation_waits) == (splits, not splits)


@pytest.mark.parametrize("torch, wanted", [("2.14", []), ("2.16", ["group-creation-mismatch"])])
def test_nccl2_splits_for_a_group_of_some_ranks_even_without_device_id(torch, wanted):
    history = History(program([barrier()], [barrier()], [barrier()], pair=[0, 1]))
    for rank in history.ranks[:2]:
        rank.facts[4] = structs.replace(rank.facts[4], local_sync=True)
    del history.ranks[2].facts[4:7]
    judging = Judging(as_nccl=True, as_torch=torch)
    diagnosis = recordings.diagnose(replayed(history.finished().evidence(), judging=judging))

    assert kinds(diagnosis) == wanted
    assert not any("device_id" in finding.help for finding in diagnosis.findings)


@pytest.mark.parametrize("hosts, worlds", [("ab", 1), ("aa", 2)])
def test_only_one_hosts_restart_counts_tell_worlds_apart(hosts, worlds):
    history = History(program([barrier()], [barrier()]))
    for rank, host in zip(history.ranks, hosts, strict=True):
        rank.facts[0] = structs.replace(rank.facts[0], host=host, attempt=rank.rank)
    found = replayed(history.evidence()).registry.worlds

    assert (len(found), found[-1].id.attempt) == (worlds, 1)
