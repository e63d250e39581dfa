"""Sorts ranks into those that do the same work, and lines up their steps. Only these are compared with each other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from hangdoctor.model.evidence import Table
from hangdoctor.model.grouping import group_by
from hangdoctor.model.status import RankSteps


@dataclass(frozen=True, slots=True, eq=False)
class AlikeRanks:
    """Each table has a row for each rank, and a column for each step that all of them have timed."""

    ranks: list[RankSteps]
    places: Table  # of that step in the rank's own arrays
    step_s: Table
    work_s: Table
    with_host_s: Table
    gpu_bound: Table


def is_sound(steps: RankSteps) -> bool:
    """Another node has sent it."""
    size = len(steps.work_s)
    halves = (steps.step_s, *(stretch.seconds for stretch in steps.stretches))
    fits = len(steps.positions) == len(steps.began_ns) == 2 * size and all(len(each) == size for each in halves)
    optional = (steps.with_host_s, steps.gpu_bound * 4, *(stretch.with_host for stretch in steps.stretches))
    return size > 0 and size % 4 == 0 and fits and all(len(each) in (0, size) for each in optional)


def seconds(packed: bytes) -> Table:
    return np.frombuffer(packed, "<f4")


def integers(packed: bytes) -> Table:
    return np.frombuffer(packed, "<i8")


def alike(everyone: Iterable[RankSteps]) -> Iterator[AlikeRanks]:
    """Ranks at the same stage of their pipelines that make the same calls from the same lines."""
    timed = [each for each in everyone if is_sound(each) and not np.isnan(seconds(each.work_s)).any()]
    stages = _stages(timed)
    for same_stage in group_by(timed, lambda each: (stages[each.rank], each.anchor)).values():
        largest, *others = sorted(group_by(same_stage, lambda each: each.sites).values(), key=len, reverse=True)
        # One rank often differs in a line or two, since it logs or gathers for all.
        odd = [each for each in others if len(each) == 1 and _are_similar(each[0], largest[0])]
        for ranks in ([*largest, *(each[0] for each in odd)], *others):
            if len(ranks) > 1:
                yield _lined_up(ranks)


def _stages(everyone: list[RankSteps]) -> dict[int, int]:
    """Each rank's place among those that its messages connect."""
    peers = {each.rank: each.message_peers for each in everyone}
    stages: dict[int, int] = {}
    for first in peers:
        chain, unvisited = {first}, [] if first in stages else [first]
        while unvisited:
            new = set(peers.get(unvisited.pop(), ())) - chain
            chain |= new
            unvisited += new
        for stage, rank in enumerate(sorted(chain)):
            stages.setdefault(rank, stage)
    return stages


def _are_similar(one: RankSteps, other: RankSteps) -> bool:
    return 2 * len(set(one.sites) & set(other.sites)) >= len({*one.sites, *other.sites})


def _lined_up(ranks: list[RankSteps]) -> AlikeRanks:
    positions = [integers(each.positions) for each in ranks]
    values, counts = np.unique(np.concatenate([np.unique(each) for each in positions]), return_counts=True)
    shared = values[counts == len(ranks)]
    places = np.array([each.searchsorted(shared).clip(0, len(each) - 1) for each in positions])

    def table(rows: Iterable[Table], dtype: type = np.float64) -> Table:
        return np.array([row[at] for row, at in zip(rows, places, strict=True)], dtype)

    return AlikeRanks(
        ranks,
        places,
        table(seconds(each.step_s) for each in ranks),
        table(seconds(each.work_s) for each in ranks),
        table(seconds(each.with_host_s or each.work_s) for each in ranks),
        table((np.frombuffer(each.gpu_bound or bytes(len(each.work_s) // 4), "u1") for each in ranks), bool),
    )
