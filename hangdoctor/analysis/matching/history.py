"""One process's recent calls, as columns. Memory stays bounded: old calls go unless they still matter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntFlag
from typing import Any

import numpy as np

from hangdoctor.model.evidence import CallFlag, Mark, Table, Track

KEPT_CALLS = 40_000
COLUMNS = {
    "site": "O",
    "id": "i8",
    "index": "i8",
    "thread": "u2",
    "flags": "u1",
    "entered_ns": "i8",
    "state": "u2",
    "sequence": "i4",  # -1 for a message, -2 for a call that is not paired at all
    "fifo_index": "i8",  # a message's position among those that it can pair with
    "wait_id": "i8",  # of the first wait for it, or 0
    "wait_thread": "u2",
}
# How long a call was waited for. 0 is not known.
TIMES = {
    "wait_began_s": "f4",  # the host's wait, from the call's start
    "wait_ended_s": "f4",
    "gpu_began_us": "u4",  # a stream's wait, by the low bits of its GPU's clock
    "gpu_wait_s": "f4",
    "after_pause": "?",  # some waits before that one were not timed
    "host_ahead": "?",  # the host queued it before the previous one had ended
}
MESSAGE, UNPAIRED = -1, -2


class State(IntFlag):
    SYNCHRONOUS = 1  # a call from Python without `async_op`
    RETURNED = 1 << Mark.RETURNED
    REJECTED = 1 << Mark.REJECTED
    WAITING = 1 << Mark.WAITING
    WAITED = 1 << Mark.WAITED
    WAIT_FAILED = 1 << Mark.WAIT_FAILED
    POLLED = 1 << Mark.POLLED
    FUTURE_TAKEN = 1 << Mark.FUTURE_TAKEN
    DROPPED = 1 << Mark.DROPPED
    COMPLETED = 1 << Mark.COMPLETED
    ENDING_BATCH = 1 << Mark.ENDING_BATCH
    ENDED_BATCH = 1 << Mark.ENDED_BATCH
    OUTWAITED = 1 << 14  # a host that stopped for it has gone on


def is_waited(state: Any) -> Any:
    """For one state or an array. From torch 2.8 a synchronous NCCL call has no handle, so its return is its wait."""
    without_handle = State.SYNCHRONOUS.value | State.RETURNED.value
    return (state & State.WAITED.value != 0) | (state & (without_handle | State.WAITING.value) == without_handle)


class History:
    def __init__(self) -> None:
        self.size = 0
        self.total = 0
        self.whole_from = 0  # of the calls below this id, it keeps only a few
        self._columns = {name: np.zeros(0, kind) for name, kind in (COLUMNS | TIMES).items()}
        self.newest_ns = 0  # when a call or a wait last began, or ended well
        self._by_position: dict[int, tuple[Table, Table]] = {}  # a cache, by sequence: sorted positions, their rows

    def __getitem__(self, column: str) -> Table:
        return self._columns[column][: self.size]

    def extend(self, track: Track) -> slice:
        """Add a track's calls, and return their rows."""
        self._by_position.clear()
        rows = slice(self.size, self.size + len(track.calls))
        if rows.stop > len(self._columns["id"]):
            self._move(np.arange(self.size), max(rows.stop, self.size * 3 // 2))
        for name in ("id", "index", "thread", "flags", "entered_ns"):
            self._columns[name][rows] = track.calls[name]
        sites = np.empty(len(track.sites), object)
        sites[:] = track.sites
        self._columns["site"][rows] = sites[track.calls["site"]]
        synchronous = np.array([site.signature.is_async is False for site in track.sites], bool)
        from_python = track.calls["flags"] & CallFlag.INTERNAL.value == 0
        self._columns["state"][rows] = synchronous[track.calls["site"]] & from_python
        self.size, self.total = rows.stop, self.total + len(track.calls)
        return rows

    def take_times(self, track: Track) -> None:
        """Call this after `extend`."""
        if not self.size:
            return
        self.newest_ns = max(self.newest_ns, int(self["entered_ns"][-1]))
        if track.marked_ns is not None and len(track.marks):
            self._time_marks(track.marks, track.marked_ns)
        if track.timed_waits is not None:
            self._time_waits(track.timed_waits)

    def _time_marks(self, marks: Table, times_ns: Table) -> None:
        kinds = marks["kind"].copy()
        rows, known = self._rows_of(marks["call"].copy())
        after_s = np.maximum((times_ns - self["entered_ns"][rows]) / 1e9, 1e-9)
        begins = np.flatnonzero(known & (kinds == Mark.WAITING.value))
        self["wait_began_s"][rows[begins]] = after_s[begins]
        # A synchronous call with no handle has waited by the time that it returns.
        returns = (kinds == Mark.RETURNED.value) & (self["state"][rows] & State.SYNCHRONOUS.value != 0)
        ends = np.flatnonzero(known & (returns | (kinds == Mark.WAITED.value)))
        self["wait_ended_s"][rows[ends]] = after_s[ends]
        own = times_ns[(kinds <= Mark.WAITED.value) | (kinds >= Mark.SYNCHRONIZED.value)]
        self.newest_ns = max(self.newest_ns, int(own.max(initial=0)))

    def _time_waits(self, waits: Table) -> None:
        rows, known = self._rows_of(waits["call"].copy())
        at, gpu = rows[known & waits["on_gpu"]], waits[known & waits["on_gpu"]]
        self["gpu_began_us"][at], self["gpu_wait_s"][at] = gpu["began_us"], gpu["took_us"] / 1e6
        self["after_pause"][at[gpu["after_pause"]]] = True
        self["host_ahead"][at] = gpu["host_ahead"]
        at, host = rows[known & ~waits["on_gpu"]], waits[known & ~waits["on_gpu"]]
        began_s = (host["began_us"] * 1000 - self["entered_ns"][at]) / 1e9
        self["wait_began_s"][at], self["wait_ended_s"][at] = began_s, began_s + host["took_us"] / 1e6

    def _rows_of(self, calls: Table) -> tuple[Table, Table]:
        """A row for each id, and whether that is the call's."""
        rows = np.minimum(self["id"].searchsorted(calls), self.size - 1)
        return rows, self["id"][rows] == calls

    def mark(self, marks: Table) -> None:
        if not self.size or not len(marks):
            return
        rows, known = self._rows_of(marks["call"].copy())
        kinds = marks["kind"] * (known & (marks["kind"] <= Mark.ENDED_BATCH.value))
        for kind in (np.flatnonzero(np.bincount(kinds)[1:]) + 1).tolist():
            chosen = np.flatnonzero(kinds == kind)  # and a call that is waited for has returned
            self["state"][rows[chosen]] |= np.uint16(1 << kind | (kind == Mark.WAITING) << Mark.RETURNED)
            if kind == Mark.WAITING:
                first = chosen[self["wait_id"][rows[chosen]] == 0][::-1]
                self["wait_id"][rows[first]] = marks["id"][first]
                self["wait_thread"][rows[first]] = marks["thread"][first]

    def mark_outwaited(self, calls: Table) -> None:
        if self.size:
            rows, known = self._rows_of(calls)
            self["state"][rows[known]] |= np.uint16(State.OUTWAITED)

    def row(self, call: int) -> int | None:
        row = int(np.searchsorted(self["id"], call))
        return row if row < self.size and self["id"][row] == call else None

    def values(self, row: int) -> list[Any]:
        """One call, in the order of COLUMNS."""
        return [self._columns[name].item(row) for name in COLUMNS]

    def rows(self, rows: Table) -> Iterator[tuple[Any, ...]]:
        """As `values`, for many calls."""
        return zip(*(self._columns[name][rows].tolist() for name in COLUMNS), strict=True)

    def row_at(self, sequence: int, position: int) -> int | None:
        """Of the newest call at that position of a sequence."""
        if sequence not in self._by_position:
            rows = self.on(sequence)
            rows = rows[np.argsort(self["index"][rows], kind="stable")]
            self._by_position[sequence] = self["index"][rows], rows
        positions, rows = self._by_position[sequence]
        place = int(positions.searchsorted(position, "right")) - 1
        return int(rows[place]) if place >= 0 and positions[place] == position else None

    def having(self, state: int) -> Table:
        """A mask of the calls with any of those bits."""
        return np.asarray(self["state"] & np.uint16(state) != 0)

    def waited_after(self, at: int) -> Table:
        """A mask of the later calls that have been waited for."""
        return np.asarray((self["id"] > at) & is_waited(self["state"]))

    def on(self, sequence: int) -> Table:
        """The rows of a sequence's calls."""
        return np.flatnonzero((self["sequence"] == sequence) & ~self.having(State.REJECTED))

    @property
    def overfull(self) -> bool:
        return self.size > 2 * KEPT_CALLS

    def trim(self, pinned: Iterable[int]) -> None:
        keep = np.isin(self["id"], list(pinned))
        keep[-KEPT_CALLS:] = True
        self.whole_from = int(self["id"][-KEPT_CALLS])
        self._move(np.flatnonzero(keep), 2 * KEPT_CALLS)

    def _move(self, rows: Table, capacity: int) -> None:
        self._by_position.clear()
        for name, old in self._columns.items():
            self._columns[name] = np.zeros(max(capacity, len(rows)), old.dtype)
            self._columns[name][: len(rows)] = old[rows]
        self.size = len(rows)
