"""Follows one process's log. What cannot be read is marked as lost, and never looks like a call that was not made."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from hangdoctor.model import creations
from hangdoctor.model.evidence import CALL, MARK, TIMED_WAIT, TRACE, Mark, Site, Table, Track
from hangdoctor.model.facts import Ended, Fact, HealthRead, NonMemberCreations, RecordingEnded, Sampled, Stopped, Vitals
from hangdoctor.model.ops import Signature
from hangdoctor.model.stacks import Stack
from hangdoctor.probe import wire
from hangdoctor.sources.recording import format1
from hangdoctor.sources.recording.facts import MALFORMED, FactDecoder, definition
from hangdoctor.sources.recording.frames import FrameFile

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
_FROM_OUTSIDE = (Stopped, Vitals, Sampled, HealthRead)  # written from outside, so `at` is the id of the next record
_IS_MARK = np.isin(np.arange(256), [mark.value for mark in Mark if mark is not Mark.COMPLETED])  # by an event's kind
_BLOCKING_P2P = ("send", "recv")


class LogReader:
    def __init__(self, folder: Path, sources: Path, event_bytes: int | None = None) -> None:
        """`event_bytes` limits what is read of each segment, as in `FrameFile`."""
        self.folder, self._event_bytes = folder, event_bytes
        self.process = folder.name
        self.closed = False  # the head says that nothing of use will follow
        self._decoder = FactDecoder(self.process, sources)
        self._head = FrameFile(folder / wire.HEAD_NAME)
        self._segment: FrameFile | None = None
        self._number = 0
        self._defined: dict[int, bytes] = {}
        self._seen: set[int] = set()  # permanent facts are written again after an overrun
        self._folded: list[range] = []  # the numbers of the groups in each `NonMemberCreations`
        self._lost = False
        self._last_event = 0
        self._expected_last = 0  # the id of the last event, as the head states it once the process has ended
        self._cut: int | None = None  # the id at which the job was stopped; what follows is no evidence

    def head(self) -> list[Fact]:
        """The facts that the head has gained."""
        if not self._head.offset and not self._head.path.exists():
            return []
        payloads = [payload for kind, payload in self._head.read() if kind == wire.FACT]
        facts = self._facts(format1.upgraded(payloads) if self._head.version == 1 else payloads, permanent=True)
        return self._before_cut(facts)

    def skip_to(self, segment: int) -> None:
        """Call this before `frames`. What is skipped counts as lost."""
        if segment > 1:
            self._number, self._lost = segment - 1, True

    def frames(self) -> list[tuple[int, bytes]] | None:
        """The next frames of the segments, or None if there are none yet."""
        while True:
            if self._segment is not None and (frames := self._segment.read()):
                return frames
            number = self._next_number()
            if number is None:
                return None
            if self._segment is not None:
                if frames := self._segment.read():  # it may have grown before its successor appeared
                    return frames
                self._lost |= self._segment.damaged or self._segment.unfinished
            self._lost |= number != self._number + 1
            self._number, self._segment = number, FrameFile(self.folder / wire.segment_name(number), self._event_bytes)
            self._defined = {}

    def decode(self, frames: list[tuple[int, bytes]]) -> tuple[list[Fact], list[Track]]:
        """Call `head` between `frames` and this, for a segment may use what the head has just gained."""
        tracks: list[Track] = []
        events: list[bytes] = []
        for kind, payload in frames:
            if kind == wire.DEFINITION and len(payload) >= wire.ID.size:
                self._defined[wire.ID.unpack_from(payload)[0] & wire.LOW_BITS] = payload[wire.ID.size :]
            elif kind == wire.EVENTS:
                events.append(payload)
            elif kind == wire.LOSS:
                tracks += self._tracks(events)
                events, self._lost = [], True
        tracks += self._tracks(events)
        facts = self._facts([payload for kind, payload in frames if kind == wire.FACT], permanent=False)
        return self._before_cut(facts), tracks

    def damage(self) -> list[Fact]:
        """Call this last. It gives a `RecordingEnded` fact if the log ends before the process's calls did."""
        if self._head.damaged or not self._head.offset:
            reason = "the head of its log is missing or damaged"
        elif self._last_event < self._expected_last or (self._segment is not None and self._segment.damaged):
            reason = "its log is cut short or damaged"
        else:
            return []
        return [RecordingEnded(process=self.process, at=self._last_event + 1, reason=reason)]

    def _before_cut(self, facts: list[Fact]) -> list[Fact]:
        cut = self._cut
        if cut is None:
            return facts
        if any(isinstance(fact, NonMemberCreations) and fact.at >= cut for fact in facts):  # it may have begun before
            parts = (creations.unfolded(f) if isinstance(f, NonMemberCreations) and f.at >= cut else [f] for f in facts)
            facts = [fact for part in parts for fact in part]
        before = (fact for fact in facts if fact.at < cut or (fact.at == cut and isinstance(fact, _FROM_OUTSIDE)))
        return [fact for fact in before if not isinstance(fact, Ended)]

    def _next_number(self) -> int | None:
        if (self.folder / wire.segment_name(self._number + 1)).exists():
            return self._number + 1
        if self._segment is not None and not self._segment.damaged and self._last_event >= self._expected_last:
            if self._segment.path.exists():
                return None
        try:
            names = [name.removesuffix(wire.SEGMENT_SUFFIX) for name in os.listdir(self.folder)]
        except OSError:
            return None
        return min((int(n) for n in names if n.isascii() and n.isdigit() and int(n) > self._number), default=None)

    def _facts(self, payloads: Iterable[bytes], *, permanent: bool) -> list[Fact]:
        facts = []
        for payload in payloads:
            try:
                raw, fact = self._decoder.decode(payload, cached=permanent)
                if fact is None or (raw.get("again") and self._has_seen(fact)):
                    continue
                if permanent and "thread" in raw:
                    self._seen.add(fact.at)
                if isinstance(fact, NonMemberCreations):
                    self._folded.append(range(fact.group, fact.group + fact.count))
                elif isinstance(fact, (Ended, Stopped)):
                    self._close(fact, int(raw.get("upto", 0)))
            except MALFORMED:
                fact = RecordingEnded(process=self.process, reason="its log holds a record that makes no sense")
            facts.append(fact)
        return facts

    def _has_seen(self, fact: Fact) -> bool:
        return fact.at in self._seen or any(getattr(fact, "group", -1) in numbers for numbers in self._folded)

    def _close(self, fact: Ended | Stopped, last_event: int) -> None:
        if not self.closed:
            self.closed, self._expected_last = True, last_event
        if isinstance(fact, Stopped) and self._cut is None:
            self._cut, self._expected_last = fact.at, last_event

    def _tracks(self, payloads: list[bytes]) -> list[Track]:
        try:
            tracks = self._decode_events(payloads) if payloads else []
        except (*MALFORMED, struct.error):
            tracks, self._lost = [], True
        if self._lost and not tracks and self._cut is None:
            tracks, self._lost = [Track(self.process, (), np.zeros(0, CALL), after_loss=True)], False
        return tracks

    def _decode_events(self, payloads: list[bytes]) -> list[Track]:
        base = wire.ID.unpack_from(payloads[0])[0]
        events = np.frombuffer(b"".join(payload[wire.ID.size :] for payload in payloads), EVENT)
        ids = base + ((events["id"].astype(np.int64) - base) & wire.LOW_BITS)
        self._last_event = int(ids[-1])
        if self._cut is not None:
            end = int(ids.searchsorted(self._cut))
            events, ids = events[:end], ids[:end]
        is_call = events["kind"] == wire.CALL
        unknown = is_call & ~np.isin(events["a"], list(self._defined)) if self._lost else is_call[:0]
        if unknown.any():  # calls whose definitions were lost with an overrun
            start = int(np.flatnonzero(unknown)[-1]) + 1
            events, ids, is_call = events[start:], ids[start:], is_call[start:]
        if not len(events):
            return []
        is_mark = _IS_MARK[events["kind"]]
        sites, calls = self._calls(events.compress(is_call), ids[is_call])
        stacks, marks = self._marks(events.compress(is_mark), ids[is_mark])
        is_trace = events["kind"] == wire.TRACE
        traces = self._traces(events["a"][is_trace], ids[is_trace])
        lost, self._lost = self._lost, False
        marked_ns = events["time_ns"][is_mark]
        return [Track(self.process, sites, calls, marks, stacks, lost, traces, marked_ns, _timed_waits(events, ids))]

    def _traces(self, definitions: Table, ids: Table) -> Table:
        traces = np.empty(len(ids), TRACE)
        if len(ids):
            used, inverse = np.unique(definitions, return_inverse=True)
            decoded = np.empty(len(used), object)
            for place, number in enumerate(used.tolist()):
                decoded[place] = self._decoder.trace(self._defined[number]) if number in self._defined else None
            traces["id"], traces["trace"] = ids, decoded[inverse]
        return traces

    def _calls(self, events: Table, ids: Table) -> tuple[tuple[Site, ...], Table]:
        pairs, inverse = np.unique(events["a"].astype(np.uint64) << np.uint64(32) | events["b"], return_inverse=True)
        calls = np.empty(len(events), CALL)
        calls["id"], calls["site"], calls["index"] = ids, inverse, events["c"]
        calls["thread"], calls["flags"], calls["entered_ns"] = events["thread"], events["flags"], events["time_ns"]
        return tuple(self._site(pair >> 32, pair & wire.LOW_BITS) for pair in pairs.tolist()), calls

    def _marks(self, events: Table, ids: Table) -> tuple[tuple[Stack, ...], Table]:
        marks = np.empty(len(events), MARK)
        marks["id"], marks["kind"], marks["thread"], marks["value"] = ids, events["kind"], events["thread"], events["c"]
        marks["call"], marks["stack"] = ids - ((ids - events["a"]) & wire.LOW_BITS), -1
        with_stack = np.flatnonzero(events["b"])
        used, marks["stack"][with_stack] = np.unique(events["b"][with_stack], return_inverse=True)
        return tuple(self._stack(number) or Stack() for number in used.tolist()), marks

    def _site(self, signature_id: int, stack_id: int) -> Site:
        return _site(self._defined[signature_id], self._stack(stack_id))

    def _stack(self, number: int) -> Stack | None:
        return self._decoder.stack(self._defined[number]) if number in self._defined else None


def _timed_waits(events: Table, ids: Table) -> Table | None:
    chosen = np.flatnonzero((events["kind"] == wire.DDP_WAITED) | (events["kind"] == wire.GPU_WAITED))
    if not len(chosen):
        return None
    events, ids, waits = events[chosen], ids[chosen], np.empty(len(chosen), TIMED_WAIT)
    waits["call"], waits["took_us"] = ids - ((ids - events["a"]) & wire.LOW_BITS), events["c"]
    waits["on_gpu"], waits["after_pause"] = events["kind"] == wire.GPU_WAITED, events["flags"] & wire.AFTER_PAUSE
    waits["host_ahead"] = events["flags"] & wire.HOST_AHEAD
    waits["began_us"] = np.where(waits["on_gpu"], events["b"], events["time_ns"] // 1000 - events["c"])
    return waits


def _site(payload: bytes, stack: Stack | None) -> Site:
    return _shared_site(payload, stack, stack and stack.handling)  # equal stacks may handle different exceptions


@lru_cache(maxsize=8192)
def _shared_site(payload: bytes, stack: Stack | None, _: object) -> Site:
    signature = definition(payload)
    if not isinstance(signature, Signature):
        raise ValueError("a call without a signature")
    if signature.is_p2p and stack is not None:  # to the dispatcher, `send` is an `isend` that gets waited for
        blocking = Stack(stack.frames[:4]).passes("distributed_c10d.py", *_BLOCKING_P2P)
        signature = replace(signature, is_async=not blocking)
    return Site(signature, stack)
