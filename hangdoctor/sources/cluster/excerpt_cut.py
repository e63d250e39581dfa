"""Cuts an excerpt of a given size from a run folder. It keeps each log's head and its newest records."""

from __future__ import annotations

import base64
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from hangdoctor.model.cluster import LogExcerpt, NodeExcerpt
from hangdoctor.probe import wire
from hangdoctor.sources.cluster import codec
from hangdoctor.sources.recording.events import EVENT
from hangdoctor.sources.recording.frames import FrameFile

# Events of each rank, and whether the source goes with them. The first that fits is taken.
SIZES = ((4096, True), (1024, True), (256, True), (256, False), (64, False))
FACTS_OF_A_KIND = {"sample": 3, "vitals": 3, "health": 1, "model": 2, "queues": 2, "counters": 1, "counts": 1}
OTHER_FACTS = 64
FULL_UP_TO_RANKS = 1024
CONTEXT_EVENTS = 512  # before the oldest call that may still run
Json = dict[str, Any]


class LogTail:
    """The end of one log. Read it while nothing is being copied into that log."""

    def __init__(self, folder: Path, more: Iterable[Json] = ()) -> None:
        self.process, self.base, self.partial = folder.name, 0, False
        self.defined: dict[int, bytes] = {}
        runs: list[bytes] = []
        facts: list[bytes] = []
        for kind, payload in self._frames(folder):
            if kind == wire.DEFINITION:
                self.defined[wire.ID.unpack_from(payload)[0] & wire.LOW_BITS] = payload[wire.ID.size :]
            elif kind == wire.EVENTS:
                self.base = self.base if runs else wire.ID.unpack_from(payload)[0]
                runs.append(payload[wire.ID.size :])
            elif kind == wire.LOSS:
                runs, self.partial = [], True
            elif kind == wire.FACT:
                facts.append(payload)
        self.events = np.frombuffer(b"".join(runs), EVENT)
        self.facts = _newest(facts)
        head = FrameFile(folder / wire.HEAD_NAME).read()
        self.head: list[Json] = [*(json.loads(payload) for kind, payload in head if kind == wire.FACT), *more]

    def _frames(self, folder: Path) -> list[tuple[int, bytes]]:
        names = sorted(name for name in os.listdir(folder) if name.endswith(wire.SEGMENT_SUFFIX))[-2:]
        if names and (folder / names[-1]).stat().st_size > 2 * SIZES[0][0] * EVENT.itemsize:
            names = names[-1:]
        self.partial = bool(names) and names[0] != wire.segment_name(1)
        return [frame for name in names for frame in FrameFile(folder / name).read()]

    def events_from(self, call: int) -> int:
        return int(np.count_nonzero(self.events["id"] - np.uint32(call & wire.LOW_BITS) < 1 << 31))

    def forget_stacks(self) -> None:
        self.facts = [fact for fact in self.facts if json.loads(fact)["type"] not in ("sample", "vitals")]

    def cut(self, count: int, texts: dict[str, int]) -> LogExcerpt:
        def index_of(text: str) -> int:
            return texts.setdefault(text, len(texts))

        counted = np.flatnonzero(self.events["kind"] != wire.SIZES)  # a call comes with its sizes, however many
        events = self.events[counted[-count - 1] + 1 :] if len(counted) > count else self.events
        used = sorted(self.defined.keys() & {*events["a"].tolist(), *events["b"].tolist()})
        definitions = (json.loads(self.defined[number]) for number in used)
        places = (place for each in definitions for place in each.get("frames") or each.get("trace") or ())
        codes = {place[0] for place in places if isinstance(place[0], int)}
        head = [
            # Without their times, these are the same in most ranks.
            {name: fact[name] for name in ("type", "id", "file", "function")} if fact["type"] == "code" else fact
            for fact in self.head
            if fact["type"] != "source" and (fact["type"] != "code" or fact["id"] in codes)
        ]
        columns = np.frombuffer(events.tobytes(), np.uint8).reshape(-1, EVENT.itemsize).T
        return LogExcerpt(
            process=self.process,
            head=tuple(index_of(wire.encode(fact).decode()) for fact in head),
            facts=tuple(index_of(fact.decode()) for fact in self.facts),
            definitions=tuple((number, index_of(self.defined[number].decode())) for number in used),
            base=self.base,
            events=base64.b64encode(columns.tobytes()).decode(),
            partial=self.partial or len(events) < len(self.events),
        )


def events_to_send(tails: Iterable[LogTail], world_size: int, oldest_open: Mapping[str, int]) -> int:
    """For each rank. The leader reads them all, so a large job sends fewer, but all from a call that may still run."""
    needed = (
        tail.events_from(oldest_open[tail.process]) + CONTEXT_EVENTS for tail in tails if tail.process in oldest_open
    )
    return max(SIZES[0][0] * FULL_UP_TO_RANKS // max(world_size, 1), SIZES[1][0], *needed)


def cut(
    blank: NodeExcerpt,
    tails: list[LogTail],
    sources: Mapping[str, str],
    most_bytes: int,
    most_events: int = SIZES[0][0],
) -> bytes:
    """`blank` with as much of the logs as fits, packed. In the worst case some ranks are left out."""
    sizes = list(dict.fromkeys((min(count, most_events), with_source, len(tails)) for count, with_source in SIZES))
    sizes += [(SIZES[-1][0], False, len(tails) >> halvings) for halvings in range(1, len(tails).bit_length() + 1)]
    for count, with_source, ranks in sizes:
        texts: dict[str, int] = {}
        logs = tuple(tail.cut(count, texts) for tail in tails[:ranks])
        kept = tuple(sources.items()) if with_source else ()
        packed = codec.pack(replace(blank, logs=logs, texts=tuple(texts), sources=kept))
        if len(packed) <= most_bytes:
            break
    return packed


def _newest(facts: list[bytes]) -> list[bytes]:
    seen: Counter[object] = Counter()
    kept = []
    for payload in reversed(facts):
        fact = json.loads(payload)
        kind = fact["type"], fact.get("group")
        seen[kind] += 1
        if seen[kind] <= FACTS_OF_A_KIND.get(fact["type"], OTHER_FACTS):
            kept.append(payload)
    return kept[::-1]
