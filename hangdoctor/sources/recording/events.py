"""Turns the events of one log into tracks, all of a kind at once."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from hangdoctor.model.evidence import CALL, MARK, SIZE, TIMED_WAIT, TRACE, Mark, Site, Table, Track
from hangdoctor.model.stacks import Stack
from hangdoctor.probe import wire
from hangdoctor.sources.recording.definitions import definition
from hangdoctor.sources.recording.facts import FactDecoder

EVENT = np.dtype(
    [
        ("id", "<u4"),
        ("kind", "u1"),
        ("flags", "u1"),
        ("thread", "<u2"),
        ("time_ns", "<i8"),
        ("a", "<u4"),
        ("b", "<u4"),
        ("c", "<u4"),
        ("again", "<u4"),
    ]
)
_NO_EVENTS = np.zeros(0, EVENT)
_MARKS = {mark.value for mark in Mark if mark is not Mark.COMPLETED}
_IS_MARK = bytes(kind in _MARKS for kind in range(256))
_BLOCKING_P2P = ("send", "recv")


class EventDecoder:
    def __init__(self, facts: FactDecoder) -> None:
        self.defined: dict[int, bytes] = {}  # in the open segment, by the low bits of their ids
        self.last_id = 0
        self._facts = facts
        self._sizes_ahead = _NO_EVENTS  # of a call that the next frame starts with

    def track(self, payloads: list[bytes], cut: int | None, *, after_loss: bool) -> Track | None:
        """Of the events below `cut`, or None if there are none. It raises if they make no sense."""
        ahead, self._sizes_ahead = _NO_EVENTS if after_loss else self._sizes_ahead, _NO_EVENTS
        base = wire.ID.unpack_from(payloads[0])[0] - len(ahead)
        data = b"".join([ahead.tobytes(), *(memoryview(payload)[wire.ID.size :] for payload in payloads)])
        events = np.frombuffer(data, EVENT)
        ids = (events["id"] - np.uint32(base & wire.LOW_BITS)).astype(np.int64) + base
        self.last_id = int(ids[-1])
        kinds = events["kind"].tobytes()
        end = len(kinds.rstrip(bytes([wire.SIZES])))
        self._sizes_ahead = events[end:].copy() if end < len(kinds) else _NO_EVENTS
        end = end if cut is None else min(end, int(ids.searchsorted(cut)))
        start = self._first_whole(events[:end]) if after_loss else 0
        return self._track(events[start:end], ids[start:end], kinds[start:end], after_loss) if start < end else None

    def _first_whole(self, events: Table) -> int:
        """The place after the last call whose definition or sizes were lost."""
        rows = np.flatnonzero(events["kind"] == wire.CALL)
        unknown = rows[~np.isin(events["a"][rows], list(self.defined))]
        if len(unknown) or not len(rows):
            return int(unknown[-1]) + 1 if len(unknown) else 0
        layout = self._site(int(events["a"][rows[0]]), 0).layout
        return int(rows[0]) + 1 if layout and rows[0] < _events_for(layout.count) else 0

    def _track(self, events: Table, ids: Table, kinds: bytes, after_loss: bool) -> Track:
        of_each = np.frombuffer(kinds, np.uint8)
        rows = (of_each == wire.CALL).nonzero()[0]
        sites, calls = self._calls(events.take(rows), ids[rows])
        sizes = _sizes(events, rows, sites, calls["site"]) if any(site.layout for site in sites) else None
        rows = np.frombuffer(kinds.translate(_IS_MARK), bool).nonzero()[0]
        marked = events.take(rows)
        stacks, marks = self._marks(marked, ids[rows])
        rows = (of_each == wire.TRACE).nonzero()[0] if wire.TRACE in kinds else rows[:0]
        traces = self._traces(events["a"][rows], ids[rows])
        is_timed = wire.DDP_WAITED in kinds or wire.GPU_WAITED in kinds
        waits = _timed_waits(events, ids) if is_timed else None
        return Track(
            self._facts.process, sites, calls, marks, stacks, after_loss, traces, marked["time_ns"].copy(), waits, sizes
        )

    def _traces(self, definitions: Table, ids: Table) -> Table:
        traces = np.empty(len(ids), TRACE)
        if len(ids):
            used, inverse = np.unique(definitions, return_inverse=True)
            decoded = np.empty(len(used), object)
            for place, number in enumerate(used.tolist()):
                decoded[place] = self._facts.trace(self.defined[number]) if number in self.defined else None
            traces["id"], traces["trace"] = ids, decoded[inverse]
        return traces

    def _calls(self, events: Table, ids: Table) -> tuple[tuple[Site, ...], Table]:
        pairs, inverse = _distinct(events["a"].astype(np.uint64) << np.uint64(32) | events["b"])
        calls = np.empty(len(events), CALL)
        calls["id"], calls["site"], calls["index"] = ids, inverse, events["c"]
        calls["thread"], calls["flags"], calls["entered_ns"] = events["thread"], events["flags"], events["time_ns"]
        return tuple([self._site(pair >> 32, pair & wire.LOW_BITS) for pair in pairs.tolist()]), calls

    def _marks(self, events: Table, ids: Table) -> tuple[tuple[Stack, ...], Table]:
        marks = np.empty(len(events), MARK)
        marks["id"], marks["kind"], marks["thread"], marks["value"] = ids, events["kind"], events["thread"], events["c"]
        marks["call"], marks["stack"] = ids - (events["id"] - events["a"]), -1
        with_stack = (events["b"] != 0).nonzero()[0]
        if not len(with_stack):
            return (), marks
        used, marks["stack"][with_stack] = _distinct(events["b"][with_stack])
        return tuple(self._stack(number) or Stack() for number in used.tolist()), marks

    def _site(self, signature_id: int, stack_id: int) -> Site:
        stack = self._stack(stack_id)
        return _shared_site(self.defined[signature_id], stack, stack and stack.handling)

    def _stack(self, number: int) -> Stack | None:
        return self._facts.stack(self.defined[number]) if number in self.defined else None


def _distinct(values: Table) -> tuple[Table, Table]:
    """As `np.unique` with its inverse, but several times as fast where few values repeat often."""
    ordered = np.sort(values)
    used = np.concatenate((ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]))
    return used, used.searchsorted(values)


def _events_for(numbers: int) -> int:
    return -(-numbers // wire.SIZES_PER_EVENT)


def _sizes(events: Table, rows: Table, sites: tuple[Site, ...], of_call: Table) -> Table:
    """Those of a call stand in the events just before it."""
    sizes, words = np.empty(len(rows), object), events.view(SIZE).reshape(len(events), -1)
    counts = np.array([site.layout.count if site.layout else 0 for site in sites])[of_call]
    for count in set(np.unique(counts).tolist()) - {0}:
        chosen = np.flatnonzero(counts == count)
        if rows[chosen[0]] < _events_for(count) or len(chosen) * _events_for(count) > len(events):
            raise ValueError("a call without its sizes")
        places = rows[chosen, None] + np.arange(-_events_for(count), 0)
        if (events["kind"][places] != wire.SIZES).any():
            raise ValueError("a call without its sizes")
        numbers = words[places, 2:-1].reshape(len(chosen), -1)[:, :count]
        sizes[chosen] = np.ascontiguousarray(numbers).view(f"V{count * SIZE.itemsize}").ravel().tolist()
    return sizes


def _timed_waits(events: Table, ids: Table) -> Table:
    chosen = np.flatnonzero((events["kind"] == wire.DDP_WAITED) | (events["kind"] == wire.GPU_WAITED))
    events, ids, waits = events.take(chosen), ids[chosen], np.empty(len(chosen), TIMED_WAIT)
    waits["call"], waits["took_us"] = ids - (events["id"] - events["a"]), events["c"]
    waits["on_gpu"], waits["after_pause"] = events["kind"] == wire.GPU_WAITED, events["flags"] & wire.AFTER_PAUSE
    waits["host_ahead"] = events["flags"] & wire.HOST_AHEAD
    waits["began_us"] = np.where(waits["on_gpu"], events["b"], events["time_ns"] // 1000 - events["c"])
    return waits


@lru_cache(maxsize=8192)
def _shared_site(payload: bytes, stack: Stack | None, _: object) -> Site:
    """The last argument is the exception that is being handled, in which equal stacks may differ."""
    site = definition(payload)
    if not isinstance(site, Site):
        raise ValueError("a call without a signature")
    signature = site.signature
    if signature.is_p2p and stack is not None:  # to the dispatcher, `send` is an `isend` that gets waited for
        blocking = Stack(stack.frames[:4]).passes("distributed_c10d.py", *_BLOCKING_P2P)
        signature = replace(signature, is_async=not blocking)
    return Site(signature, stack, site.layout)
