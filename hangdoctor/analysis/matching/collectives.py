"""Pairs the collectives of a group by position, many at a time, and keeps only the positions that may disagree."""

from __future__ import annotations

import numpy as np

from hangdoctor.analysis.matching.call_terms import KEY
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
        self._slots = np.zeros((3, 0), np.int64)  # per position: the first key, the balance, the ranks that came
        self._has_balances = False

    def add(self, rank: int, last_id: int, positions: Table, terms: Table) -> int:
        """Take one rank's next calls, with their rows of `call_terms`. Returns how many new suspects they make."""
        low, high = int(positions[0]), int(positions[-1])
        is_unbroken = bool((positions == np.arange(low, low + len(positions))).all())
        if not is_unbroken:
            low, high = int(positions.min()), int(positions.max())
        self.reached[rank], self.reached_at[rank] = max(self.reached.get(rank, 0), high), last_id
        count, total = self._sums.get(rank, (0, 0))
        self._sums[rank] = count + len(positions), (total + int(terms[KEY] @ positions)) % (1 << 64)
        self._cover(low, self.reached[rank])
        if low < self._base:  # too far behind the others to be compared
            terms, positions, is_unbroken = terms[:, positions >= self._base], positions[positions >= self._base], False
        places = slice(low - self._base, high + 1 - self._base) if is_unbroken else positions - self._base
        (keys, balances, kinds), (expected, balance, arrived) = terms, self._slots
        expected[places] = first_keys = np.where(arrived[places], expected[places], keys)
        arrived[places] += 1
        differs = first_keys != keys
        self._has_balances = self._has_balances or bool(np.count_nonzero(balances))
        if self._has_balances:
            balance[places] += balances
            differs |= (arrived[places] >= len(self.group.members)) & (balance[places] != 0)
        before = len(self.mismatch_positions)
        if np.count_nonzero(differs):
            unique, first = np.unique(kinds[differs], return_index=True)
            for position, kind in sorted(zip(positions[differs][first].tolist(), unique.tolist(), strict=True)):
                self._suspect(kind, position)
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
        if not self._slots.size:
            self._base = low
        end = self._base + self._slots.shape[1]
        if self._base <= low and high < end:
            return
        # The last filled position stays: its call may yet be withdrawn.
        start = min(low, max(self._base, self.reached_by_all - 1))
        stop = max(end, high + 1 + min(high - start, MOST_POSITIONS) // 2) if high >= end else end
        start = max(start, stop - 2 * MOST_POSITIONS)
        slots = np.zeros((3, stop - start), np.int64)
        first, last = max(start, self._base), min(stop, end)
        if first < last:
            slots[:, first - start : last - start] = self._slots[:, first - self._base : last - self._base]
        self._base, self._slots = start, slots
