"""The order in which ranks make the groups that all of them must make, and where it differs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, zip_longest

from hangdoctor.analysis.matching.worlds import Membership, NonMemberRun, Process, World, listed
from hangdoctor.model import creations, facts


class CreationOrder:
    """Of one process in one world. A group that is synchronised locally concerns its members alone, and is left out."""

    def __init__(self, process: Process, world: World) -> None:
        own = (each for each in process.memberships.values() if each.world is world and each.world_membership)
        runs = (each for each in process.non_member_runs if each.world_membership.world is world)
        self._parts: list[Membership | NonMemberRun] = [each for each in own if not each.opening.local_sync]
        self._parts += [each for each in runs if not each.is_local]
        self._parts.sort(key=lambda part: _fact_of(part).group)
        lengths = (1 if isinstance(part, Membership) else part.fact.count for part in self._parts)
        *self._starts, self.count = accumulate(lengths, initial=0)
        self.checksum = _fact_of(self._parts[-1]).checksum if self._parts else 0

    def at(self, position: int) -> Membership | None:
        if not 0 <= position < self.count:
            return None
        number = bisect_right(self._starts, position) - 1
        part = self._parts[number]
        return part if isinstance(part, Membership) else part.membership(position - self._starts[number])

    def members(self) -> Iterator[object]:
        """What `passed_members` gives at each position."""
        for part in self._parts:
            yield from [passed_members(part)] if isinstance(part, Membership) else creations.members(part.fact)


def of_ranks(world: World) -> dict[int, CreationOrder]:
    """Of those whose logs are whole."""
    whole = (pair for pair in world.ranks.items() if pair[0].log_is_complete and not pair[0].lost_before)
    return {rank: CreationOrder(process, world) for process, rank in whole}


def passed_members(membership: Membership) -> object:
    return membership.opening.split or membership.ranks or listed(membership.members)


def differing_positions(orders: Iterable[CreationOrder]) -> Iterator[int]:
    """One order stands for all with its checksum, so ranks that agree cost nothing for each group."""
    distinct = {each if each.checksum is None else (each.count, each.checksum): each for each in orders}.values()
    for position, passed in enumerate(zip_longest(*(each.members() for each in distinct)) if len(distinct) > 1 else ()):
        if passed.count(passed[0]) < len(passed):
            yield position


def _fact_of(part: Membership | NonMemberRun) -> facts.GroupOpening | facts.NonMemberCreations:
    return part.opening if isinstance(part, Membership) else part.fact
