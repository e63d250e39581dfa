"""Where the ranks are when their calls diverge, and which of them are on one side."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from hangdoctor.analysis.matching import signatures
from hangdoctor.analysis.matching.collectives import CollectiveSequence
from hangdoctor.analysis.matching.process import call_key
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.model.grouping import group_by
from hangdoctor.model.stacks import Stack


@dataclass(frozen=True, slots=True, eq=False)
class RankPosition:
    """Where one rank is at the divergence: in a call, or gone."""

    process: Process
    rank: int
    call: Call | None
    stack: Stack | None
    at: int

    @staticmethod
    def of(call: Call) -> RankPosition:
        return RankPosition(call.process, call.rank, call, call.stack, call.id)

    def previous_stack(self) -> Stack | None:
        """Of the call before, in the same thread if it is in one."""
        earlier = self.process.calls_before(self.at, 1, self.call.thread if self.call else None)
        return earlier[0].stack if earlier else None

    def is_on(self, sequence: CollectiveSequence) -> bool:
        return self.call is not None and self.call.sequence == sequence.number


Side = list[RankPosition]
Pair = tuple[RankPosition, RankPosition]


def sides_of(positions: Sequence[RankPosition], sequence: CollectiveSequence, *, by_site: bool) -> list[Side]:
    """Largest first."""

    def side_of(position: RankPosition) -> Hashable:
        if position.call is None or not position.is_on(sequence):
            return None
        return call_key(position.call.site) if by_site else signatures.terms_of(position.call)

    return sorted(group_by(positions, side_of).values(), key=lambda side: (-len(side), side[0].rank))


def pair_of(sides: Sequence[Side]) -> Pair:
    """One rank of each of the two largest sides. It is the last, since rank 0 often has errands of its own."""
    return sides[0][-1], sides[min(1, len(sides) - 1)][-1]
