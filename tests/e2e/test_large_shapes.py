"""Jobs in the shape of large ones: every rank makes every group, and sizes never repeat."""

import pytest

from hangdoctor import api
from hangdoctor.rundir import Run
from hangdoctor.sources.recording import reader
from tests.support import jobs

GROUPS = """
    for layer in range(20):
        if not ({broken} and (rank, layer) == (2, 12)):
            for _ in range(10):
                dist.new_group([0], backend="gloo")
        dist.new_group([1, 2])
    dist.barrier()
"""
# Each rank sends every other as many tokens as the step and the two ranks make it.
EXPERTS = """
    for step in range(200):
        sent, expected = ([step + 3 * a + b for a, b in pairs] for pairs in (
            [(rank, other) for other in range(size)], [(other, rank) for other in range(size)]
        ))
        is_wrong = (step, rank) == (150, 1)
        expected[0] += is_wrong and {fault!r} == "splits"
        dist.all_to_all_single(torch.empty(sum(expected), 2), torch.ones(sum(sent), 2), expected, sent)
        counts = torch.ones(step + 1, 4)
        dist.all_reduce(counts[:, :2].double() if is_wrong and {fault!r} == "dtype" else counts)
        if rank == 0:
            dist.send(torch.ones(step + 1), 1)
        elif rank == 1:
            dist.recv(torch.empty(step + 1 + (is_wrong and {fault!r} == "message")), 0)
"""


def test_groups_of_other_ranks_take_next_to_no_room(tmp_path):
    result = jobs.check(tmp_path, jobs.ranks(3, jobs.script(tmp_path, GROUPS.format(broken=False))))

    assert (result.code, result.report["notes"]) == (0, [])
    written = sorted(head.read_bytes().count(b'"opening"') for head in result.run.glob("logs/*/head"))
    assert written[1] < 80 and written[2] > 200  # of 221; most are rank 0's own


def test_a_rank_that_skips_a_group_of_other_ranks_is_named_with_its_line(tmp_path):
    result = jobs.check(tmp_path, jobs.ranks(3, jobs.script(tmp_path, GROUPS.format(broken=True))))

    assert (result.first["kind"], result.first["culprits"]) == ("group-creation-mismatch", [2])
    assert "number 133 on: rank 2 calls `new_group([1, 2])`, ranks 0-1 call `new_group([0])`" in result.first["message"]
    assert 'dist.new_group([0], backend="gloo")' in result.lines()


def test_sizes_that_never_repeat_are_all_recorded_with_few_signatures(tmp_path):
    result = jobs.check(tmp_path, jobs.ranks(3, jobs.script(tmp_path, EXPERTS.format(fault=None))))

    assert result.code == 0, result.err
    exchanges = [
        each.signature for each in api.calls(result.run) if each.rank == 2 and each.signature.op == "all_to_all"
    ]
    assert [(each.inputs, each.input_splits, each.output_splits) for each in exchanges] == [
        (((3 * step + 21, 2),), (step + 6, step + 7, step + 8), (step + 2, step + 5, step + 8)) for step in range(200)
    ]
    tracks = [track for evidence in reader.read(Run(result.run)) for track in evidence.tracks]
    assert len({site for track in tracks for site in track.sites}) < 250  # for 1,600 calls that all differ


@pytest.mark.parametrize(
    ("fault", "shown"),
    [("splits", "sends 302 elements to rank 1, which expects 304"), ("dtype", "float64[151, 2]"), ("message", "[152]")],
)
def test_one_wrong_call_among_them_is_found(tmp_path, fault, shown):
    result = jobs.check(tmp_path, jobs.ranks(3, jobs.script(tmp_path, EXPERTS.format(fault=fault))))

    assert result.first["kind"] == "argument-mismatch"
    assert shown in result.err
    assert {call["index"] for call in result.first["calls"]} == {{"splits": 301, "dtype": 302, "message": 151}[fault]}


# With `device_id` every creation is a split, in which the other ranks wait for rank 2 after many that left them out.
ON_NCCL = """
    for first in (0, 0, 0, 1, 1, 1, 0, 1):
        dist.new_group([first])
    time.sleep(4 * (rank == 2))
    dist.new_group([0, 2])
    for step in range(60):
        value = torch.ones(step + 1 + ({broken} and (step, rank) == (50, 1)), device=device)
        dist.all_reduce(value)
    torch.cuda.synchronize()
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("broken", [False, True])
def test_both_on_nccl(tmp_path, gpusim, broken):
    job = gpusim.script(tmp_path, ON_NCCL.format(broken=broken), init="device_id=device")
    result = gpusim.check(tmp_path, jobs.torchrun(3, job))

    found = [(each["kind"], each["culprits"]) for each in result.report["findings"]]
    assert (result.code, found) == ((1, [("argument-mismatch", [1])]) if broken else (0, [])), result.err
    assert ("float32[52]" in result.err) == broken
