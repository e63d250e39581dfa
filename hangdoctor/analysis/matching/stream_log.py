"""What stand-in GPUs record of one process: the calls that its streams wait for, and where its hosts stop for them."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from hangdoctor.model.evidence import Mark, Table, Track
from hangdoctor.model.stacks import Frame, Stack

KEPT_WAITS = 40_000
MOST_LINES = 4096
STREAM_WAIT = np.dtype([("call", "i8"), ("earlier", "i8"), ("stack", "O")])
HOST_STOP = np.dtype([("id", "i8"), ("call", "i8"), ("thread", "u2"), ("stack", "O")])


@dataclass(frozen=True, slots=True)
class HostStop:
    """A thread's wait for one call to complete on the GPU."""

    id: int
    call: int
    thread: int
    stack: Stack | None
    queue_full: bool = False  # it only waits for room to launch more work


class StreamLog:
    """Memory stays bounded unless it `keeps_all`, as a prediction needs."""

    def __init__(self, *, keeps_all: bool) -> None:
        self.keeps_all = keeps_all
        self.newest_stops: dict[int, dict[int, HostStop]] = {}  # by thread and call: those that no record follows
        self.handle_waits: set[Frame] = set()  # the user's lines that wait for a call's handle
        self._waits = [np.zeros(0, STREAM_WAIT)]
        self._stops = [np.zeros(0, HOST_STOP)]
        self._count = 0

    def waits_of(self, first: int, last: int) -> dict[int, list[tuple[int, Stack | None]]]:
        """For the calls between those ids: the earlier calls that they follow, and the lines that ask for that."""
        rows = self._sorted_waits()
        found: dict[int, list[tuple[int, Stack | None]]] = {}
        for call, earlier, stack in _between(rows, "call", first, last + 1).tolist():
            found.setdefault(call, []).append((earlier, stack))
        return found

    def stops_between(self, low: int, high: int) -> list[HostStop]:
        """Those that any run would make. Only a log that `keeps_all` has them."""
        if len(self._stops) > 1:
            self._stops = [np.concatenate(self._stops)]
        return [HostStop(*row) for row in _between(self._stops[0], "id", low, high).tolist()]

    def take_track(self, track: Track) -> Table:
        """Returns the calls whose stops a thread has now got past, and which have therefore completed."""
        if track.after_loss:
            self.newest_stops.clear()
        marks, kinds = track.marks, track.marks["kind"].copy()
        stacks = np.empty(len(track.stacks) + 1, object)  # so that -1 gives None
        stacks[:-1] = track.stacks
        for stack in stacks[np.unique(marks["stack"][kinds == Mark.WAITING.value])].tolist():
            if stack is not None and len(self.handle_waits) < MOST_LINES:
                self.handle_waits.update(stack.user[:1])
        self._take_waits(marks.compress(kinds == Mark.AFTER.value), stacks)
        is_stop = kinds == Mark.HOST_STOP.value
        stops = marks.compress(is_stop)
        if self.keeps_all:
            lasting = stops.compress(stops["value"] == 0)
            columns = lasting["id"], lasting["call"], lasting["thread"], stacks[lasting["stack"]]
            self._stops.append(_table(HOST_STOP, *columns))
        others = marks.compress(~is_stop & (kinds != Mark.DROPPED.value))  # any thread may free a handle
        passed = [np.zeros(0, np.int64)]
        for thread in {*self.newest_stops, *np.unique(stops["thread"]).tolist()}:
            moved_at = max(int(each["id"][each["thread"] == thread].max(initial=0)) for each in (track.calls, others))
            passed += self._follow(thread, stops.compress(stops["thread"] == thread), moved_at, stacks)
        return np.concatenate(passed)

    def _follow(self, thread: int, stops: Table, moved_at: int, stacks: Table) -> list[Table]:
        """One stop leaves a mark for each call that it waits for, so only a mark from another line ends it."""
        standing = self.newest_stops.pop(thread, {})
        left: list[HostStop] = []
        if moved_at > min((stop.id for stop in standing.values()), default=moved_at):
            left, standing = list(standing.values()), {}
        for mark_id, _, call, _, stack, queue_full in stops.compress(stops["id"] > moved_at).tolist():
            if standing and next(iter(standing.values())).stack != stacks[stack]:
                left, standing = [*left, *standing.values()], {}
            standing[call] = HostStop(mark_id, call, thread, stacks[stack], bool(queue_full))
        if standing:
            self.newest_stops[thread] = standing
        earlier = stops["call"][(stops["id"] < moved_at) & (stops["value"] == 0)]
        return [earlier, np.array([stop.call for stop in left if not stop.queue_full], np.int64)]

    def _take_waits(self, marks: Table, stacks: Table) -> None:
        if not len(marks):
            return
        self._waits.append(_table(STREAM_WAIT, marks["call"], marks["call"] - marks["value"], stacks[marks["stack"]]))
        self._count += len(marks)
        if self._count > 2 * KEPT_WAITS and not self.keeps_all:
            self._waits, self._count = [self._sorted_waits()[-KEPT_WAITS:].copy()], KEPT_WAITS

    def _sorted_waits(self) -> Table:
        if len(self._waits) > 1:
            rows = np.concatenate(self._waits)
            self._waits = [rows[np.argsort(rows["call"], kind="stable")]]
        return self._waits[0]


def _table(kind: np.dtype[np.void], *columns: Table) -> Table:
    table = np.empty(len(columns[0]), kind)
    for name, column in zip(kind.names or (), columns, strict=True):
        table[name] = column
    return table


def _between(table: Table, column: str, low: int, high: int) -> Table:
    """numpy's own search would copy the whole column first."""
    values = table[column]
    return table[bisect_left(values, low) : bisect_left(values, high)]
