"""Ranks make their groups differently: in another order, with other members, or not all of them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

from hangdoctor.analysis.checks.exits import has_left, last_place
from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import Scene
from hangdoctor.analysis.knowledge import backends as rule
from hangdoctor.analysis.matching.worlds import Seat, World
from hangdoctor.analysis.waits.wait_graph import Wait
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label, Note
from hangdoctor.model.ranks import doing, named

HELP = "make the same `new_group` calls in the same order on every rank, members or not"
Sides = dict[object, list[tuple[int, Seat | None]]]


def find(scene: Scene) -> Iterator[Finding]:
    for wait in scene.standstill.waits:
        is_split = wait.lack.rule.text == rule.SPLIT.text
        group, world = wait.seat.group, wait.world
        strangers = [
            absent.process
            for absent in wait.lack.on
            if absent.process and absent.process.current and (is_split or (group and absent.rank not in group.seats))
            if absent.process in scene.standstill.by_process or has_left(scene, absent.process, world)
        ]
        if not strangers or not wait.process.current or (group and group.is_default):
            continue
        sides = next((sides for sides in _differences(world) if not _is_harmless(sides)), None)
        finding = _splits(scene, wait) if is_split and sides is None else _names(scene, wait) if sides is None else None
        if finding := finding or (sides and _different(scene, world, sides)) or None:
            yield finding
            return


def find_passed(scene: Scene) -> Iterator[Finding]:
    """Groups of one name can meet although their members differ, and then the wrong ranks talk to each other."""
    for world in scene.worlds:
        used = [channel.group for channel in scene.channels if channel.reached and channel.group.world is world]
        # Where making a group waits for its members, one that came about without some of them did so by luck.
        made = [(group, next(iter(group.seats.values()))) for group in world.groups.values()]
        used += [group for group, seat in made if seat.home and seat.ready and seat.rules("cpu").creation_waits]
        absent = (world.process(rank) for group in used for rank in group.members if rank not in group.seats)
        if any(process and has_left(scene, process, world) for process in absent):
            if sides := next((sides for sides in _differences(world) if not _is_harmless(sides)), None):
                yield _different(scene, world, sides)


def notes(scene: Scene) -> Iterator[Note]:
    for world in scene.worlds:
        if not all(_is_harmless(sides) for sides in _differences(world) if None not in sides):
            continue
        if sides := next((each for each in _differences(world) if _is_harmless(each) and None not in each), None):
            seat = next(seat for side in sides.values() for _, seat in side if seat)
            where = describe.place(seat.opening.stack)
            yield Note(
                f"ranks pass different members to `new_group` at {where}; it works, but torch does not promise it"
            )


def _creations(world: World) -> dict[int, list[Seat]]:
    """Those that all ranks must make. A locally synchronised one concerns its members alone."""
    return {
        rank: [
            seat for seat in process.seats.values() if seat.world is world and seat.home and not seat.opening.local_sync
        ]
        for process, rank in world.ranks.items()
        if process.current and not process.lost_before
    }


def _differences(world: World) -> Iterator[Sides]:
    creations, whole = _creations(world), tuple(range(world.size))
    for seats in zip_longest(*creations.values()):
        sides: Sides = {}
        for rank, seat in zip(creations, seats, strict=True):
            key = seat and (seat.opening.split or (seat.ranks if seat.ranks != whole else None) or "all")
            sides.setdefault(key, []).append((rank, seat))
        if len(sides) > 1:
            yield sides


def _is_harmless(sides: Sides) -> bool:
    """Whether every group that was asked for came about, and no rank's count of groups fell behind."""
    seats = [seat for side in sides.values() for _, seat in side]
    return all(s is not None and s.ready and (s.group is None or len(s.group.seats) == len(s.members)) for s in seats)


def _different(scene: Scene, world: World, sides: Sides) -> Finding:
    ordered = sorted(sides.values(), key=len)
    texts, shown = [], []
    for side in ordered:
        seat = side[0][1]
        ranks = [rank for rank, _ in side]
        texts.append(
            f"{doing(ranks, 'calls')} `{describe.creation_text(seat)}`" if seat else f"{doing(ranks, 'makes')} none"
        )
        shown += [labels.of_creation(each) if each else _elsewhere(scene, world, rank) for rank, each in side]
    example = next(seat for side in ordered for _, seat in side if seat)
    number = _creations(world)[example.rank].index(example) + 1
    rest = [rank for side in ordered[:-1] for rank, _ in side]
    is_mesh = example.opening.stack is not None and example.opening.stack.passes("distributed/device_mesh.py")
    return scene.finding(
        Kind.GROUP_CREATION_MISMATCH,
        Certainty.PROVEN if None not in sides else scene.certainty,
        world,
        f"ranks differ on the groups that they make, from number {number} on: {', '.join(texts[:3])}",
        "build the same device meshes in the same order on every rank" if is_mesh else HELP,
        culprits=rest if len(ordered[-1]) > world.size / 2 else (),
        calls=shown,
        details=[_skipped(world, ordered, number)],
    )


def _skipped(world: World, sides: list[list[tuple[int, Seat | None]]], number: int) -> str | None:
    """One side's call here is the other's next one."""
    for (rank, seat), behind in ((sides[-1][0], sides[0]), (sides[0][0], sides[-1])):
        following, theirs = _creations(world)[rank][number : number + 1], behind[0][1]
        if seat and theirs and following and following[0].opening.stack == theirs.opening.stack != seat.opening.stack:
            return f"{doing((each for each, _ in behind), 'skips')} the call at {describe.place(seat.opening.stack)}"
    return None


def _elsewhere(scene: Scene, world: World, rank: int) -> Label:
    process = world.process(rank)
    assert process is not None
    waits = scene.standstill.by_process.get(process)
    return (
        labels.of_subject(waits[0].subject) if waits else Label((rank,), "elsewhere", stack=last_place(process, world))
    )


def _names(scene: Scene, wait: Wait) -> Finding | None:
    """Equal calls, for which torch has worked out different names."""
    seat, world = wait.seat, wait.world
    twins = [
        other
        for process in world.ranks
        for other in process.seats.values()
        if other.world is world and other.group and other.home and tuple(other.members) == tuple(seat.members)
        if len(other.group.seats) < len(other.members)
    ]
    if len({other.name for other in twins}) < 2 and not seat.opening.local_sync:
        return None
    if len({other.name for other in twins}) < 2:
        absent = [absent.rank for absent in wait.lack.on if absent.rank is not None]
        message, advice = f"{doing(absent, 'does', 'do')} not call `{describe.creation_text(seat)}`", HELP
    else:
        message = (
            f"{named(other.rank for other in twins)} all call `{describe.creation_text(seat)}`, under different names"
        )
        advice = "drop `use_local_synchronization=True`, and make every group on every rank"
    return scene.finding(
        Kind.GROUP_CREATION_MISMATCH,
        scene.certainty,
        world,
        message,
        advice,
        calls=[labels.of_creation(other) for other in twins],
        details=["with `use_local_synchronization`, a name depends on the groups that each rank has made before"],
    )


def _splits(scene: Scene, wait: Wait) -> Finding:
    ahead = [each.seat.rank for each in scene.standstill.waits if each.lack is wait.lack]
    behind = [absent.rank for absent in wait.lack.on if absent.rank is not None]
    others = [waits[0] for a in wait.lack.on if a.process and (waits := scene.standstill.by_process.get(a.process))]
    if (wait.seat.home or wait.seat).rules("cuda").always_bound:
        advice = "make every NCCL group on every rank, without `use_local_synchronization=True`"
        detail = "from torch 2.15 every NCCL group is a split of the world's communicator, which needs all ranks"
    else:
        advice = "do not pass `device_id` to `init_process_group`, or leave every rank out of equally many groups"
        detail = "with `device_id`, `new_group` makes each non-member split, even for a Gloo group"
    return scene.finding(
        Kind.GROUP_CREATION_MISMATCH,
        scene.certainty,
        wait.world,
        f"{doing(ahead, 'splits')} the world's communicator more often than {named(behind)}, despite equal calls",
        advice,
        calls=[labels.of_subject(each.subject) for each in (wait, *others)],
        details=[detail],
    )
