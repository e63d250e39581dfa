"""Pairs the collectives of a group by position, many at a time, and keeps only the positions that may disagree."""

from __future__ import annotations

import numpy as np

from hangdoctor.analysis.matching.worlds import Call, Group
from hangdoctor.model.evidence import Table

MOST_SUSPECTS = 32
MOST_POSITIONS = 1 << 19


class CollectiveSequence:
    """The collectives of one backend object of a group."""

    def __init__(self, number: int, group: Group, device_type: str | None) -> None:
        self.number, self.group, self.device_type = number, group, device_type
        self.reached: dict[int, int] = {}  # by rank: the position of its newest call
        self.reached_at: dict[int, int] = {}  # by rank: the id of that call
        self.mismatch_positions: dict[object, int] = {}  # by kind of call: where it first differed from another
        self._sums: dict[int, tuple[int, int]] = {}  # by rank: how many calls, and their checksum
        self._behind: int | None = None  # the member that lagged last time, and mostly still does
        self._base = 0  # the position of the first slot
        self._slots = np.zeros((0, 3), np.int64)  # per position: the first key, the balance, the ranks that came

    def add(self, rank: int, ids: Table, positions: Table, keys: Table, balances: Table, kinds: Table) -> int:
        """Take one rank's next calls. Returns how many new suspects they make."""
        self.reached[rank], self.reached_at[rank] = max(self.reached.get(rank, 0), int(positions.max())), int(ids[-1])
        count, total = self._sums.get(rank, (0, 0))
        self._sums[rank] = count + len(keys), (total + int(keys @ positions)) % (1 << 64)
        self._cover(int(positions.min()), self.reached[rank])
        places = positions - self._base
        if places.min() < 0:  # too far behind the others to be compared
            places, keys, balances, kinds = (column[places >= 0] for column in (places, keys, balances, kinds))
        expected, balance, arrived = self._slots.T
        first = arrived[places] == 0
        expected[places[first]] = keys[first]
        arrived[places] += 1
        differs = expected[places] != keys
        if balances.any() or balance[places].any():
            balance[places] += balances
            differs |= (arrived[places] >= len(self.group.members)) & (balance[places] != 0)
        before = len(self.mismatch_positions)
        if differs.any():
            unique, first = np.unique(kinds[differs], return_index=True)
            for place, kind in sorted(zip(places[differs][first].tolist(), unique.tolist(), strict=True)):
                self._suspect(kind, place + self._base)
        return len(self.mismatch_positions) - before

    def withdraw(self, rank: int, position: int) -> None:
        """The call at that position was rejected, so the rank's next call will take it."""
        if self.reached.get(rank) == position:
            self.reached[rank] = position - 1

    def checksum(self, rank: int) -> int | None:
        """Over all of a rank's calls and their positions. None if one was lost or withdrawn."""
        count, total = self._sums.get(rank, (0, 0))
        return total if count == self.reached.get(rank) else None

    @property
    def reached_by_all(self) -> int:
        """The last position that every member has reached."""
        return min(self.reached.values()) if len(self.reached) == len(self.group.members) else 0

    def lags(self, position: int, apart_from: int | None = None) -> bool:
        """Whether a recorded member has not come to that position."""
        if self._behind is None or self._behind == apart_from or self.reached.get(self._behind, 0) >= position:
            recorded = (rank for rank in reversed(self.group.members) if rank in self.group.world.claims)
            behind = (rank for rank in recorded if rank != apart_from and self.reached.get(rank, 0) < position)
            self._behind = next(behind, None)
        return self._behind is not None

    def call(self, rank: int, position: int) -> Call | None:
        process = self.group.world.process(rank)
        if process is None or self.reached.get(rank, 0) < position:
            return None
        row = process.history.row_at(self.number, position)
        return None if row is None else process.call_at(row)

    def calls(self, position: int) -> list[Call]:
        return [call for rank in sorted(self.reached) if (call := self.call(rank, position))]

    def _suspect(self, kind: object, position: int) -> None:
        self.mismatch_positions[kind] = min(position, self.mismatch_positions.get(kind, position))
        if len(self.mismatch_positions) > MOST_SUSPECTS:
            del self.mismatch_positions[max(self.mismatch_positions, key=self.mismatch_positions.__getitem__)]

    def _cover(self, low: int, high: int) -> None:
        """Have slots for those positions, and retire the ones that every member has passed."""
        if not len(self._slots):
            self._base = low
        end = self._base + len(self._slots)
        if self._base <= low and high < end:
            return
        # The last filled position stays: its call may yet be withdrawn.
        start = min(low, max(self._base, self.reached_by_all - 1))
        stop = max(end, high + 1 + min(high - start, MOST_POSITIONS) // 2) if high >= end else end
        start = max(start, stop - 2 * MOST_POSITIONS)
        slots = np.zeros((stop - start, 3), np.int64)
        first, last = max(start, self._base), min(stop, end)
        if first < last:
            slots[first - start : last - start] = self._slots[first - self._base : last - self._base]
        self._base, self._slots = start, slots
