"""One process's recent calls, as columns. Memory stays bounded: old calls go unless they still matter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntFlag
from typing import Any

import numpy as np

from hangdoctor.model.evidence import CallFlag, Mark, Site, Table, Track

KEPT_CALLS = 40_000
COLUMNS = {
    "site": "i4",  # a place in `site_table`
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
SIZES = "sizes"  # as `Track.sizes`
MESSAGE, UNPAIRED = -1, -2
_KINDS = {**COLUMNS, **TIMES, SIZES: "O"}
# Plain integers, since numpy is many times slower with enums.
_RETURNED, _WAITING, _WAITED = Mark.RETURNED.value, Mark.WAITING.value, Mark.WAITED.value
_SYNCHRONIZED, _ENDED_BATCH = Mark.SYNCHRONIZED.value, Mark.ENDED_BATCH.value
_INTERNAL, _SYNCHRONOUS = CallFlag.INTERNAL.value, 1
_TIME_OF = {_RETURNED: "wait_ended_s", _WAITING: "wait_began_s", _WAITED: "wait_ended_s"}


class State(IntFlag):
    SYNCHRONOUS = _SYNCHRONOUS  # a call from Python without `async_op`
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
        self.newest_ns = 0  # when a call or a wait last began, or ended well
        self.site_table: list[Site] = []  # by the numbers in the column `site`
        self._site_numbers: dict[int, int] = {}  # by identity, since equal stacks may handle different exceptions
        self._columns: dict[str, Table] = {}  # each is made when it is first used
        self._capacity = 0
        self._by_position: dict[int, tuple[Table, Table]] = {}  # a cache, by sequence: sorted positions, their rows

    def __getitem__(self, column: str) -> Table:
        if column not in self._columns:
            self._columns[column] = np.zeros(self._capacity, _KINDS[column])
        return self._columns[column][: self.size]

    def extend(self, track: Track) -> slice:
        """Add a track's calls, and return their rows."""
        self._by_position.clear()
        calls, rows = track.calls, slice(self.size, self.size + len(track.calls))
        if rows.stop > self._capacity:
            self._move(slice(self.size), max(rows.stop, self.size * 3 // 2))
        self.size, self.total = rows.stop, self.total + len(calls)
        for name in ("id", "index", "thread", "flags", "entered_ns"):
            self[name][rows] = calls[name]
        of_call = calls["site"].astype(np.intp)
        self["site"][rows] = np.array([self._number_of(site) for site in track.sites], np.int32)[of_call]
        synchronous = np.array([site.signature.is_async is False for site in track.sites], bool)
        self["state"][rows] = synchronous[of_call] & (self["flags"][rows] & _INTERNAL == 0)
        if track.sizes is not None:
            self[SIZES][rows] = track.sizes
        if len(calls):
            self.newest_ns = max(self.newest_ns, int(calls["entered_ns"][-1]))
        return rows

    def _number_of(self, site: Site) -> int:
        if (number := self._site_numbers.setdefault(id(site), len(self.site_table))) == len(self.site_table):
            self.site_table.append(site)
        return number

    def mark(self, track: Track, kinds: Table) -> None:
        """Call this after `extend`. `kinds` are those of its marks."""
        if self.size and len(kinds):
            rows, known = self._rows_of(track.marks["call"].copy())
            of_known = kinds * known
            for kind in (np.bincount(of_known)[1 : _ENDED_BATCH + 1].nonzero()[0] + 1).tolist():
                chosen = (of_known == kind).nonzero()[0]
                self._mark_all(track, kind, chosen, rows[chosen])
        if self.size and len(kinds) and track.marked_ns is not None:
            own = (kinds <= _WAITED) | (kinds >= _SYNCHRONIZED)
            self.newest_ns = max(self.newest_ns, int((track.marked_ns * own).max()))
        if self.size and track.timed_waits is not None:
            self._time_waits(track.timed_waits)

    def _mark_all(self, track: Track, kind: int, chosen: Table, rows: Table) -> None:
        """The marks of one kind, by their places in the track, and the rows of their calls."""
        state = self["state"]
        before = state[rows]
        state[rows] = before | (1 << kind | (kind == _WAITING) << _RETURNED)  # a call that is waited for has returned
        if kind == _WAITING:
            first = ((before & (1 << _WAITING)) == 0).nonzero()[0][::-1]
            at, marks = rows[first], chosen[first]
            self["wait_id"][at], self["wait_thread"][at] = track.marks["id"][marks], track.marks["thread"][marks]
        if kind == _RETURNED:  # a synchronous call with no handle has waited by the time that it returns
            synchronous = (before & _SYNCHRONOUS).nonzero()[0]
            chosen, rows = chosen[synchronous], rows[synchronous]
        if kind in _TIME_OF and track.marked_ns is not None and len(rows):
            self[_TIME_OF[kind]][rows] = np.maximum(track.marked_ns[chosen] - self["entered_ns"][rows], 1) * 1e-9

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
        ids = self["id"]
        rows = ids[:-1].searchsorted(calls)
        return rows, ids[rows] == calls

    def mark_outwaited(self, calls: Table) -> None:
        if self.size:
            rows, known = self._rows_of(calls)
            self["state"][rows[known]] |= np.uint16(State.OUTWAITED)

    def row(self, call: int) -> int | None:
        ids = self["id"]
        row = int(ids.searchsorted(call))
        return row if row < self.size and ids.item(row) == call else None

    def sites(self, rows: Table | slice) -> list[Site]:
        """Without the sizes that a call has of its own."""
        return list(map(self.site_table.__getitem__, self["site"][rows].tolist()))

    def sized_sites(self, rows: Table | slice) -> list[Site]:
        sites = self.sites(rows)
        return list(map(Site.sized, sites, self[SIZES][rows].tolist())) if SIZES in self._columns else sites

    def first_of_each_site(self, rows: Table | slice) -> Table:
        """Where each site first comes among those rows, in order."""
        numbers = self["site"][rows]
        firsts = np.full(len(self.site_table), len(numbers))
        firsts[numbers[::-1]] = np.arange(len(numbers) - 1, -1, -1)
        return np.sort(firsts[firsts < len(numbers)])

    def values(self, row: int) -> list[Any]:
        """One call, in the order of COLUMNS."""
        columns = self._columns
        values = [columns[name].item(row) if name in columns else 0 for name in COLUMNS]
        site = self.site_table[values[0]]
        values[0] = site if site.layout is None else site.sized(self[SIZES][row])
        return values

    def rows(self, rows: Table) -> Iterator[tuple[Any, ...]]:
        """As `values`, for many calls."""
        return zip(self.sized_sites(rows), *(self[name][rows].tolist() for name in list(COLUMNS)[1:]), strict=True)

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
        rows = np.flatnonzero(keep)
        self.size = len(rows)
        self._move(rows, max(2 * KEPT_CALLS, len(rows)))
        used, self["site"][:] = np.unique(self["site"], return_inverse=True)
        self.site_table = [self.site_table[number] for number in used.tolist()]
        self._site_numbers = {id(site): number for number, site in enumerate(self.site_table)}

    def _move(self, rows: Table | slice, capacity: int) -> None:
        """Keep those rows, of which there are `size`."""
        self._by_position.clear()
        self._capacity = capacity
        for name, old in self._columns.items():
            self._columns[name] = np.zeros(capacity, old.dtype)
            self._columns[name][: self.size] = old[rows]
