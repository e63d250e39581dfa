"""Ranks make their groups differently: in another order, with other members, or not all of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from hangdoctor.analysis.checks.exits import has_left, last_place
from hangdoctor.analysis.divergence import source_cause
from hangdoctor.analysis.divergence.cause import Cause, Reason, excerpts_of
from hangdoctor.analysis.divergence.position import RankPosition
from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import agreement, rule
from hangdoctor.analysis.knowledge.advice import SAME_GROUPS
from hangdoctor.analysis.matching.creation_order import CreationOrder, differing_positions, of_ranks, passed_members
from hangdoctor.analysis.matching.worlds import Membership, Process, World
from hangdoctor.analysis.waits.wait_graph import Wait
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label, Note
from hangdoctor.model.ranks import doing, named

Side = list[tuple[int, Membership | None]]  # ranks, each with the group that it makes at this point, if any
Sides = dict[object, Side]  # by the members that they pass


def find(context: CheckContext) -> Iterator[Finding]:
    for wait in context.wait_graph.waits:
        if not _waits_for_non_members(context, wait):
            continue
        if harmful := _first_harmful(wait.world):
            finding: Finding | None = _different(context, wait.world, *harmful)
        else:
            finding = _splits(context, wait) if wait.missing.rule.is_a(rule.SPLIT) else _names(context, wait)
        if finding:
            yield finding
            return


def _waits_for_non_members(context: CheckContext, wait: Wait) -> bool:
    """Whether it waits for a rank that never made this group or split, and that has left or waits elsewhere."""
    group, is_split = wait.membership.group, wait.missing.rule.is_a(rule.SPLIT)
    if not wait.process.log_is_complete or (group and group.is_default):
        return False
    strangers = [each.process for each in wait.missing.on if is_split or (group and each.rank not in group.memberships)]
    known = [process for process in strangers if process and process.log_is_complete]
    if any(each in context.wait_graph.by_process or has_left(context, each, wait.world) for each in known):
        return True
    return any(_makes_another(wait, each) for each in known)


def _makes_another(wait: Wait, stranger: Process) -> bool:
    """Whether it is still making a group of other members in the place of this one.

    Both groups use the same keys of the store, so Gloo may connect it to the wrong peer, and then it never returns.
    """
    if wait.process.lost_before or stranger.lost_before:
        return False
    orders = [CreationOrder(each, wait.world) for each in (wait.process, stranger)]
    own, theirs = (each.at(orders[0].count - 1) for each in orders)
    if own is not wait.membership or orders[0].count != orders[1].count or theirs is None or theirs.ready:
        return False
    members = [set(each.ranks or range(wait.world.size)) for each in (wait.membership, theirs)]
    return members[0] != members[1]


def _first_harmful(world: World) -> tuple[int, Sides] | None:
    return next(((position, sides) for position, sides in _differences(world) if not _is_harmless(sides)), None)


def find_passed(context: CheckContext) -> Iterator[Finding]:
    """Groups of one name can meet although their members differ, and then the wrong ranks talk to each other."""
    for world in context.worlds:
        used = [sequence.group for sequence in context.sequences if sequence.reached and sequence.group.world is world]
        # Where making a group waits for its members, one that came about without some of them did so by luck.
        made = {group: next(iter(group.memberships.values())) for group in world.groups.values()}
        used += [
            group
            for group, own in made.items()
            if own.world_membership and own.ready and own.rules("cpu").creation_waits
        ]
        absent = (world.process(rank) for group in used for rank in group.members if rank not in group.memberships)
        if any(process and has_left(context, process, world) for process in absent):
            if harmful := _first_harmful(world):
                yield _different(context, world, *harmful)


def notes(context: CheckContext) -> Iterator[Note]:
    for world in context.worlds:
        made_by_all = takewhile(lambda sides: None not in sides, (sides for _, sides in _differences(world)))
        if (first := next(made_by_all, None)) and _is_harmless(first) and all(map(_is_harmless, made_by_all)):
            where = describe.place(_example(first.values()).stack)
            yield Note(
                f"ranks pass different members to `new_group` at {where}; it works, but torch does not promise it"
            )


def _example(sides: Iterable[Side]) -> Membership:
    return next(membership for side in sides for _, membership in side if membership)


def _differences(world: World) -> Iterator[tuple[int, Sides]]:
    """Each position at which the ranks' creations differ."""
    orders = of_ranks(world)
    for position in differing_positions(orders.values()):
        sides: Sides = {}
        for rank, order in orders.items():
            membership = order.at(position)
            sides.setdefault(membership and passed_members(membership), []).append((rank, membership))
        yield position, sides


def _is_harmless(sides: Sides) -> bool:
    """Whether every group that was asked for came about, and no rank's count of groups fell behind."""
    memberships = [membership for side in sides.values() for _, membership in side]
    groups = [each.group for each in memberships if each and each.group]
    return all(each and each.ready for each in memberships) and all(group.is_filled for group in groups)


def _different(context: CheckContext, world: World, position: int, sides: Sides) -> Finding:
    ordered = sorted(sides.values(), key=len)
    texts, shown = [], []
    for side in ordered:
        membership = side[0][1]
        ranks = [rank for rank, _ in side]
        made = membership and f"{doing(ranks, 'calls')} `{describe.creation_text(membership)}`"
        texts.append(made or f"{doing(ranks, 'makes')} none")
        shown += [labels.of_creation(each) if each else _elsewhere(context, world, rank) for rank, each in side]
    example = _example(ordered)
    number = position + 1
    skipped = _skipped(context, world, ordered, number)
    is_mesh = example.stack is not None and example.stack.passes("distributed/device_mesh.py")
    return context.finding(
        Kind.GROUP_CREATION_MISMATCH,
        Certainty.PROVEN if None not in sides else context.certainty,
        world,
        f"ranks differ on the groups that they make, from number {number} on: {', '.join(texts[:3])}",
        "build the same device meshes in the same order on every rank" if is_mesh else SAME_GROUPS,
        culprits=agreement.minority(([rank for rank, _ in side] for side in ordered), world.size),
        calls=shown,
        details=skipped.details,
        excerpts=excerpts_of(context.sources, skipped),
    )


def _skipped(context: CheckContext, world: World, sides: list[Side], number: int) -> Cause:
    """Says so, with the statement behind it, if one side's call here is the other's next one or the other has none."""
    for (rank, made), behind in ((sides[-1][0], sides[0]), (sides[0][0], sides[-1])):
        following, (other, theirs) = made and CreationOrder(made.process, world).at(number), behind[0]
        is_next = made and theirs and following and following.stack == theirs.stack != made.stack
        is_held = made and theirs and not made.ready and made.stack != theirs.stack  # so its next call is not known
        if made and (is_next or is_held or theirs is None) and (process := world.process(other)):
            stack = theirs.stack if theirs else _elsewhere(context, world, other).stack
            pair = RankPosition(made.process, rank, None, made.stack, 0), RankPosition(process, other, None, stack, 0)
            cause = source_cause.find(context.sources, pair, 0, None, ())
            if is_held and cause.reason is not Reason.IF:
                continue
            detail = f"{doing((each for each, _ in behind), 'skips')} the call at {describe.place(made.stack)}"
            return replace(cause, details=(detail, *cause.details))
    return Cause()


def _elsewhere(context: CheckContext, world: World, rank: int) -> Label:
    process = world.process(rank)
    assert process is not None
    waits = context.wait_graph.by_process.get(process)
    if waits:
        return labels.of_subject(waits[0].subject)
    return Label((rank,), "elsewhere", stack=last_place(process, world))


def _names(context: CheckContext, wait: Wait) -> Finding | None:
    """Equal calls, for which torch has worked out different names."""
    membership, world = wait.membership, wait.world
    twins = [
        other
        for process in world.ranks
        for other in process.memberships.values()
        if other.world is world
        and other.group
        and other.world_membership
        and tuple(other.members) == tuple(membership.members)
        if not other.group.is_filled
    ]
    creation = describe.creation_text(membership)
    if len({other.name for other in twins}) < 2:
        if not membership.opening.local_sync:
            return None
        message, advice = f"{doing(wait.missing.ranks, 'does')} not call `{creation}`", SAME_GROUPS
    else:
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
    ahead, behind = [each.rank for each in context.wait_graph.waiting_with(wait)], wait.missing.ranks
    others = [own[0] for own in context.wait_graph.waits_of_missing(wait)]
    if (wait.membership.world_membership or wait.membership).rules("cuda").always_bound:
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
        calls=labels.of_waits([wait, *others]),
        details=[detail],
    )
