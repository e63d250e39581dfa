"""Folding the groups that a rank is no member of changes no diagnosis, whether the copier or the reader does it."""

import json
import random
import zlib

import pytest

from hangdoctor import api, rundir
from hangdoctor.model import facts
from hangdoctor.probe import non_members, wire
from hangdoctor.settings import Judging
from hangdoctor.sources.recording import reader

SIZE = 6
GROUPS = [([first, first + 1], 10) for first in (0, 2, 4)] + [([first, first + 3], 20) for first in (0, 1, 2)] * 2
FAULTS = ("none", "skip", "other members", "swap", "extra", "slow")


def plans(rng, fault):
    """For each rank, the members and the line of each group that it means to make."""
    own, place = list(GROUPS), rng.randrange(len(GROUPS) - 1)
    changed = {
        "skip": [own[place + 1]],
        "other members": [(sorted(rng.sample(range(SIZE), 2)), own[place][1]), own[place + 1]],
        "swap": [own[place + 1], own[place]],
        "extra": [(sorted(rng.sample(range(SIZE), 2)), 30), own[place], own[place + 1]],
    }
    own[place : place + 2] = changed.get(fault, own[place : place + 2])
    odd = rng.randrange(SIZE)
    return [(own[:place] if fault == "slow" else own) if rank == odd else GROUPS for rank in range(SIZE)]


def returns(everyone, rank, number, splits):
    """On Gloo a member waits for the other members. With `device_id` on NCCL, every rank waits for all."""
    members = everyone[rank][number][0]
    if splits:
        return all(len(plan) > number for plan in everyone)
    return rank not in members or all(
        [own for own, _ in everyone[each][number : number + 1]] == [members] for each in members
    )


def head(everyone, rank, splits, patterned):
    """The facts as the probe writes them: with patterns, or else as in format 1."""
    backends = [["cuda", "nccl", "ProcessGroupNCCL"] if splits else ["cpu", "gloo", "ProcessGroupGloo"]]
    observes = ["groups", "exit", "calls", "p2p", "waits", "handles"]
    yield {"host": "node", "pid": rank, "torch": "2.13.0", "observes": observes, "type": "started"}
    world = {"how": "init_process_group", "store": "tcp:node:1", "rank": rank, "size": SIZE}
    yield {"group": 0, **world, "device_id": "cuda:0" if splits else None, "type": "opening"}
    yield {"group": 0, "name": "0", "type": "named"}
    yield {"group": 0, "backends": backends, "type": "opened"}
    checksum, patterns = 0, []
    for group, (members, line) in enumerate(everyone[rank], 1):
        how = {
            "stack": [["/job/main.py", line, "f"]],
            "how": "new_group",
            "world": 0,
            "ranks": members,
            "local_sync": False,
        }
        checksum = zlib.crc32(repr(members).encode(), checksum)
        place = {"group": group, "checksum": checksum} if patterned else {"group": group}
        if patterned and rank not in members:
            pattern = {**how, "ranks": [each - members[0] for each in members]}
            if pattern not in patterns:
                patterns.append(pattern)
                yield {"id": len(patterns), **pattern, "type": "pattern"}
            how = {"pattern": patterns.index(pattern) + 1, "first": members[0]}
        yield {**place, **how, "type": "opening"}
        listed = (
            {} if patterned else {"ranks": members, "rank": members.index(rank) if rank in members else None, "size": 2}
        )
        yield {"group": group, "name": str(group), **listed, "type": "named"}
        if not returns(everyone, rank, group - 1, splits):
            return
        yield {"group": group, **({"backends": backends} if rank in members else {}), "type": "opened"}
    yield {"code": 0, "type": "exiting"}


def placed(written):
    return [{"at": 3 * at, "time_ns": 10**18, "thread": 0, **fact} for at, fact in enumerate(written, 1)]


def record(folder, heads, version=wire.VERSION):
    run = rundir.create(folder)
    for rank, own in enumerate(heads):
        ending = {"type": "ended", "code": 0} if own[-1]["type"] == "exiting" else {"type": "stopped"}
        frames = [wire.frame(wire.FACT, wire.encode(fact)) for fact in (*own, {"at": own[-1]["at"] + 1, **ending})]
        (run.logs / f"rank{rank}").mkdir()
        (run.logs / f"rank{rank}" / "head").write_bytes(wire.FILE_HEADER.pack(wire.MAGIC, version) + b"".join(frames))
    return run


def copied(rng, written):
    """The copier folds what it finds at each look."""
    cuts = sorted({0, len(written), *rng.sample(range(len(written)), 2)})
    return [fact for start, end in zip(cuts, cuts[1:], strict=False) for fact in non_members.folded(written[start:end])]


def creations_in(run):
    read = [fact for evidence in reader.read(run) for fact in evidence.facts]
    folded = sum(fact.count for fact in read if isinstance(fact, facts.NonMemberCreations))
    return folded, folded + sum(isinstance(fact, facts.GroupOpening) for fact in read)


def report(run, judging):
    return json.loads(api.render(api.analyze(run.path, judging), "json"))


@pytest.mark.parametrize("splits", [False, True], ids=["gloo", "nccl with device_id"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_report_is_that_of_the_single_facts(tmp_path, fault, splits):
    verdicts, folded = set(), 0
    for seed in range(6):
        rng = random.Random(seed)
        everyone, judging = plans(rng, fault), Judging(as_nccl=seed == 0, as_device_id=seed == 0)
        single = [placed(head(everyone, rank, splits, False)) for rank in range(SIZE)]
        new = [copied(rng, placed(head(everyone, rank, splits, True))) for rank in range(SIZE)]
        plain, *others = record(tmp_path, single), record(tmp_path, single, 1), record(tmp_path, new)

        expected = report(plain, judging)
        assert [report(run, judging) for run in others] == [expected, expected]
        assert creations_in(plain)[0] == 0
        assert {creations_in(run)[1] for run in others} == {creations_in(plain)[1]}
        verdicts.add(expected["verdict"])
        folded += min(creations_in(run)[0] for run in others)
    assert folded > 20
    assert verdicts == {"clean"} if fault == "none" else "fault" in verdicts or splits


def test_facts_that_are_stated_again_after_an_overrun_count_once(tmp_path):
    written = placed(head([GROUPS] * SIZE, 0, False, True))
    again = [{**fact, "again": True} for fact in written]
    run = record(tmp_path, [[*non_members.folded(written[:20]), *non_members.folded(again)]])

    folded, made = creations_in(run)
    assert folded and made == 1 + len(GROUPS)


def test_a_stop_inside_a_run_keeps_only_the_groups_before_it(tmp_path):
    written = placed(head([GROUPS] * SIZE, 0, False, False))
    third = next(fact["at"] for fact in written if fact.get("group") == 3)
    run = record(tmp_path, [[*written, {"type": "stopped", "at": third}]], 1)

    assert creations_in(run)[1] == 3  # the world, and two groups
