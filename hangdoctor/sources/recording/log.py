"""Follows one process's log. What cannot be read is marked as lost, and never looks like a call that was not made."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from hangdoctor.model import creations
from hangdoctor.model.evidence import CALL, Track
from hangdoctor.model.facts import Ended, Fact, HealthRead, NonMemberCreations, RecordingEnded, Sampled, Stopped, Vitals
from hangdoctor.probe import wire
from hangdoctor.sources.recording import format1
from hangdoctor.sources.recording.events import EventDecoder
from hangdoctor.sources.recording.facts import MALFORMED, FactDecoder
from hangdoctor.sources.recording.frames import FrameFile

_FROM_OUTSIDE = (Stopped, Vitals, Sampled, HealthRead)  # written from outside, so `at` is the id of the next record


class LogReader:
    def __init__(self, folder: Path, sources: Path, event_bytes: int | None = None) -> None:
        """`event_bytes` limits what is read of each segment, as in `FrameFile`."""
        self.folder, self._event_bytes = folder, event_bytes
        self.process = folder.name
        self.closed = False  # the head says that nothing of use will follow
        self._decoder = FactDecoder(self.process, sources)
        self._head = FrameFile(f"{folder}/{wire.HEAD_NAME}")
        self._segment: FrameFile | None = None
        self._number = 0
        self._events = EventDecoder(self._decoder)
        self._seen: set[int] = set()  # permanent facts are written again after an overrun
        self._folded: list[range] = []  # the numbers of the groups in each `NonMemberCreations`
        self._lost = False
        self._expected_last = 0  # the id of the last event, as the head states it once the process has ended
        self._cut: int | None = None  # the id at which the job was stopped; what follows is no evidence

    def head(self) -> list[Fact]:
        """The facts that the head has gained."""
        if not self._head.offset and not os.path.exists(self._head.path):
            return []
        payloads = [payload for kind, payload in self._head.read() if kind == wire.FACT]
        facts = self._facts(format1.upgraded(payloads) if self._head.version == 1 else payloads, permanent=True)
        return self._before_cut(facts)

    def skip_to(self, segment: int) -> None:
        """Call this before `frames`. What is skipped counts as lost."""
        if segment > 1:
            self._number, self._lost = segment - 1, True

    def read_ahead(self) -> None:
        """Has the system start to fetch the next segment, so that the disk works while other logs are decoded."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), open(self._segment_path(self._number + 1), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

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
            self._number, self._segment = number, FrameFile(self._segment_path(number), self._event_bytes)
            self._events.defined = {}

    def decode(self, frames: list[tuple[int, bytes]]) -> tuple[list[Fact], list[Track]]:
        """Call `head` between `frames` and this, for a segment may use what the head has just gained."""
        tracks: list[Track] = []
        events: list[bytes] = []
        for kind, payload in frames:
            if kind == wire.DEFINITION and len(payload) >= wire.ID.size:
                self._events.defined[wire.ID.unpack_from(payload)[0] & wire.LOW_BITS] = payload[wire.ID.size :]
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
        elif self._events.last_id < self._expected_last or (self._segment is not None and self._segment.damaged):
            reason = "its log is cut short or damaged"
        else:
            return []
        return [RecordingEnded(process=self.process, at=self._events.last_id + 1, reason=reason)]

    def _before_cut(self, facts: list[Fact]) -> list[Fact]:
        cut = self._cut
        if cut is None:
            return facts
        if any(isinstance(fact, NonMemberCreations) and fact.at >= cut for fact in facts):  # it may have begun before
            parts = (creations.unfolded(f) if isinstance(f, NonMemberCreations) and f.at >= cut else [f] for f in facts)
            facts = [fact for part in parts for fact in part]
        before = (fact for fact in facts if fact.at < cut or (fact.at == cut and isinstance(fact, _FROM_OUTSIDE)))
        return [fact for fact in before if not isinstance(fact, Ended)]

    def _segment_path(self, number: int) -> str:
        return f"{self.folder}/{wire.segment_name(number)}"  # several times as fast as pathlib

    def _next_number(self) -> int | None:
        if os.path.exists(self._segment_path(self._number + 1)):
            return self._number + 1
        if self._segment is not None and not self._segment.damaged and self._events.last_id >= self._expected_last:
            if os.path.exists(self._segment.path):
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
            track = self._events.track(payloads, self._cut, after_loss=self._lost) if payloads else None
        except (*MALFORMED, struct.error):
            track, self._lost = None, True
        if self._lost and track is None and self._cut is None:
            track = Track(self.process, (), np.zeros(0, CALL), after_loss=True)
        self._lost &= track is None
        return [] if track is None else [track]
