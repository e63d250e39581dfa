"""Ranks make their groups differently: in another order, with other members, or not all of them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

from hangdoctor.analysis.checks.exits import has_left, last_place
from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import rule
from hangdoctor.analysis.matching.worlds import Membership, World
from hangdoctor.analysis.waits.wait_graph import Wait
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label, Note
from hangdoctor.model.ranks import doing, named

HELP = "make the same `new_group` calls in the same order on every rank, members or not"
Sides = dict[object, list[tuple[int, Membership | None]]]


def find(context: CheckContext) -> Iterator[Finding]:
    for wait in context.wait_graph.waits:
        is_split = wait.missing.rule.is_a(rule.SPLIT)
        group, world = wait.membership.group, wait.world
        strangers = [
            absent.process
            for absent in wait.missing.on
            if absent.process
            and absent.process.log_is_complete
            and (is_split or (group and absent.rank not in group.memberships))
            if absent.process in context.wait_graph.by_process or has_left(context, absent.process, world)
        ]
        if not strangers or not wait.process.log_is_complete or (group and group.is_default):
            continue
        sides = next((sides for sides in _differences(world) if not _is_harmless(sides)), None)
        finding = (
            _splits(context, wait) if is_split and sides is None else _names(context, wait) if sides is None else None
        )
        if finding := finding or (sides and _different(context, world, sides)) or None:
            yield finding
            return


def find_passed(context: CheckContext) -> Iterator[Finding]:
    """Groups of one name can meet although their members differ, and then the wrong ranks talk to each other."""
    for world in context.worlds:
        used = [channel.group for channel in context.channels if channel.reached and channel.group.world is world]
        # Where making a group waits for its members, one that came about without some of them did so by luck.
        made = [(group, next(iter(group.memberships.values()))) for group in world.groups.values()]
        used += [
            group
            for group, membership in made
            if membership.home and membership.ready and membership.rules("cpu").creation_waits
        ]
        absent = (world.process(rank) for group in used for rank in group.members if rank not in group.memberships)
        if any(process and has_left(context, process, world) for process in absent):
            if sides := next((sides for sides in _differences(world) if not _is_harmless(sides)), None):
                yield _different(context, world, sides)


def notes(context: CheckContext) -> Iterator[Note]:
    for world in context.worlds:
        if not all(_is_harmless(sides) for sides in _differences(world) if None not in sides):
            continue
        if sides := next((each for each in _differences(world) if _is_harmless(each) and None not in each), None):
            membership = next(membership for side in sides.values() for _, membership in side if membership)
            where = describe.place(membership.stack)
            yield Note(
                f"ranks pass different members to `new_group` at {where}; it works, but torch does not promise it"
            )


def _creations(world: World) -> dict[int, list[Membership]]:
    """Those that all ranks must make. A locally synchronised one concerns its members alone."""
    return {
        rank: [
            membership
            for membership in process.memberships.values()
            if membership.world is world and membership.home and not membership.opening.local_sync
        ]
        for process, rank in world.ranks.items()
        if process.log_is_complete and not process.lost_before
    }


def _differences(world: World) -> Iterator[Sides]:
    creations, whole = _creations(world), tuple(range(world.size))
    for memberships in zip_longest(*creations.values()):
        sides: Sides = {}
        for rank, membership in zip(creations, memberships, strict=True):
            key = membership and (
                membership.opening.split or (membership.ranks if membership.ranks != whole else None) or "all"
            )
            sides.setdefault(key, []).append((rank, membership))
        if len(sides) > 1:
            yield sides


def _is_harmless(sides: Sides) -> bool:
    """Whether every group that was asked for came about, and no rank's count of groups fell behind."""
    memberships = [membership for side in sides.values() for _, membership in side]
    return all(
        s is not None and s.ready and (s.group is None or len(s.group.memberships) == len(s.members))
        for s in memberships
    )


def _different(context: CheckContext, world: World, sides: Sides) -> Finding:
    ordered = sorted(sides.values(), key=len)
    texts, shown = [], []
    for side in ordered:
        membership = side[0][1]
        ranks = [rank for rank, _ in side]
        texts.append(
            f"{doing(ranks, 'calls')} `{describe.creation_text(membership)}`"
            if membership
            else f"{doing(ranks, 'makes')} none"
        )
        shown += [labels.of_creation(each) if each else _elsewhere(context, world, rank) for rank, each in side]
    example = next(membership for side in ordered for _, membership in side if membership)
    number = _creations(world)[example.rank].index(example) + 1
    rest = [rank for side in ordered[:-1] for rank, _ in side]
    is_mesh = example.stack is not None and example.stack.passes("distributed/device_mesh.py")
    return context.finding(
        Kind.GROUP_CREATION_MISMATCH,
        Certainty.PROVEN if None not in sides else context.certainty,
        world,
        f"ranks differ on the groups that they make, from number {number} on: {', '.join(texts[:3])}",
        "build the same device meshes in the same order on every rank" if is_mesh else HELP,
        culprits=rest if len(ordered[-1]) > world.size / 2 else (),
        calls=shown,
        details=[_skipped(world, ordered, number)],
    )


def _skipped(world: World, sides: list[list[tuple[int, Membership | None]]], number: int) -> str | None:
    """One side's call here is the other's next one."""
    for (rank, membership), behind in ((sides[-1][0], sides[0]), (sides[0][0], sides[-1])):
        following, theirs = _creations(world)[rank][number : number + 1], behind[0][1]
        if membership and theirs and following and following[0].stack == theirs.stack != membership.stack:
            return f"{doing((each for each, _ in behind), 'skips')} the call at {describe.place(membership.stack)}"
    return None


def _elsewhere(context: CheckContext, world: World, rank: int) -> Label:
    process = world.process(rank)
    assert process is not None
    waits = context.wait_graph.by_process.get(process)
    return (
        labels.of_subject(waits[0].subject) if waits else Label((rank,), "elsewhere", stack=last_place(process, world))
    )


def _names(context: CheckContext, wait: Wait) -> Finding | None:
    """Equal calls, for which torch has worked out different names."""
    membership, world = wait.membership, wait.world
    twins = [
        other
        for process in world.ranks
        for other in process.memberships.values()
        if other.world is world and other.group and other.home and tuple(other.members) == tuple(membership.members)
        if len(other.group.memberships) < len(other.members)
    ]
    if len({other.name for other in twins}) < 2 and not membership.opening.local_sync:
        return None
    if len({other.name for other in twins}) < 2:
        absent = [absent.rank for absent in wait.missing.on if absent.rank is not None]
        message, advice = f"{doing(absent, 'does', 'do')} not call `{describe.creation_text(membership)}`", HELP
    else:
        creation = describe.creation_text(membership)
        message = f"{named(other.rank for other in twins)} all call `{creation}`, under different names"
        advice = "drop `use_local_synchronization=True`, and make every group on every rank"
    return context.finding(
        Kind.GROUP_CREATION_MISMATCH,
        context.certainty,
        world,
        message,
        advice,
        calls=[labels.of_creation(other) for other in twins],
        details=["with `use_local_synchronization`, a name depends on the groups that each rank has made before"],
    )


def _splits(context: CheckContext, wait: Wait) -> Finding:
    ahead = [each.rank for each in context.wait_graph.waits if each.missing is wait.missing]
    behind = [absent.rank for absent in wait.missing.on if absent.rank is not None]
    others = [
        waits[0] for a in wait.missing.on if a.process and (waits := context.wait_graph.by_process.get(a.process))
    ]
    if (wait.membership.home or wait.membership).rules("cuda").always_bound:
        advice = "make every NCCL group on every rank, without `use_local_synchronization=True`"
        detail = "from torch 2.15 every NCCL group is a split of the world's communicator, which needs all ranks"
    else:
        advice = "do not pass `device_id` to `init_process_group`, or leave every rank out of equally many groups"
        detail = "with `device_id`, `new_group` makes each non-member split, even for a Gloo group"
    return context.finding(
        Kind.GROUP_CREATION_MISMATCH,
        context.certainty,
        wait.world,
        f"{doing(ahead, 'splits')} the world's communicator more often than {named(behind)}, despite equal calls",
        advice,
        calls=[labels.of_subject(each.subject) for each in (wait, *others)],
        details=[detail],
    )
