"""Sorts timeouts by the collective that they belong to: a group, and a position in it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hangdoctor.analysis.logs.context import DEFAULT_GROUP, GROUP_RANKS, LogContext, TimedOutCall, group_size
from hangdoctor.model.ops import COLLECTIVES


@dataclass(frozen=True, slots=True)
class Position:
    seq: int
    waits: list[TimedOutCall]
    size: int | None  # of the group
    caveat: str

    @property
    def where(self) -> str:
        return f"at call {self.seq} of {self.waits[0].group_text('their group')}"


def positions(context: LogContext) -> list[Position]:
    """Lowest first. Timeouts that may belong to different groups are left out."""
    waits = [wait for wait in context.timed_out_calls if wait.op in COLLECTIVES and wait.event.seq is not None]
    named = {wait.event.group for wait in waits} - {None}
    only = min(named, key=str) if len(named) == 1 else None
    # Without a group's name, only ranks that equal their group rank can be taken for members of one group.
    one_group = len(named) <= 1 and all(wait.event.rank in (None, wait.event.group_rank) for wait in waits)
    collectives: dict[tuple[int, str], list[TimedOutCall]] = {}
    for wait in waits:
        if wait.event.group or one_group:
            collectives.setdefault((wait.event.seq or 0, wait.event.group or only or ""), []).append(wait)
    found = []
    for (seq, group), same in sorted(collectives.items()):
        group_ranks = {wait.event.group_rank for wait in same}
        if len(group_ranks) < len(same) or None in group_ranks:
            continue
        sizes = {group_size(wait.event) for wait in same} - {None}
        is_world = group == DEFAULT_GROUP or one_group and 2 * len(same) > (context.size or 0)
        unranked = is_world and any(wait.event.rank is None for wait in same)
        if unranked:
            same = [replace(wait, event=replace(wait.event, rank=wait.event.group_rank)) for wait in same]
        size = sizes.pop() if len(sizes) == 1 else context.size
        found.append(Position(seq, same, size, GROUP_RANKS if unranked and group != DEFAULT_GROUP else ""))
    return found
