"""Turns the JSON of a log into facts. A value of the wrong type raises; none gets through.

The JSON's keys are the names of the fields in `model/facts.py`. Keys that this release does not know are skipped.
"""

from __future__ import annotations

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hangdoctor.model import creations, facts
from hangdoctor.model.stacks import Stack
from hangdoctor.model.traces import Trace
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.recording import definitions
from hangdoctor.sources.recording.definitions import typed

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, msgspec.MsgspecError)
# How the probe's own facts start. What follows is mostly the same in all ranks.
PLACE = re.compile(rb'\{"at":(\d{1,18}),"time_ns":(\d{1,19}),"thread":(\d{1,5}),')
Json = dict[str, Any]
_CountedPoints = tuple[tuple[str, str, int, str, str | None, int], ...]  # a point's fields, and its count

TYPES: dict[str, type[facts.Fact]] = {
    "started": facts.Started,
    "opening": facts.GroupOpening,
    "pattern": facts.GroupOpening,
    "named": facts.GroupNamed,
    "opened": facts.GroupOpened,
    "closing": facts.GroupClosing,
    "closed": facts.GroupClosed,
    "thread": facts.ThreadNamed,
    "device": facts.DeviceUsed,
    "store": facts.StoreUsed,
    "raised": facts.Raised,
    "script_ended": facts.ScriptEnded,
    "exiting": facts.Exiting,
    "ended": facts.Ended,
    "stopped": facts.Stopped,
    "model": facts.ModelWrapped,
    "unfinished": facts.ReductionUnfinished,
    "unordered": facts.Unordered,
    "queues": facts.CompletionStatus,
    "counters": facts.Counters,
    "sample": facts.Sampled,
    "vitals": facts.Vitals,
    "health": facts.HealthRead,
    "tracing": facts.Tracing,
    "untraced": facts.Untraced,
    "counts": facts.PointsCounted,
    "unsupported": facts.FeatureRefused,
    "blind": facts.RecordingEnded,
    "steps": facts.StepsTaken,
    "chance": facts.Chance,
    "provoked": facts.Provoked,
}


class _Patterned(msgspec.Struct):
    """An `opening` that follows a pattern, or a `non_member` fact."""

    group: int
    at: int = 0
    time_ns: int = 0
    thread: int = 0
    checksum: int | None = None
    name: int | None = None
    pattern: int = 0
    first: int = 0
    creations: str = ""


def _known(raw: Json) -> Json:
    return {name: value for name, value in raw.items() if value is not None}


@lru_cache(maxsize=4096)
def _shared(ranks: tuple[int, ...]) -> tuple[int, ...]:
    """One tuple for all the members of a group, who each list its ranks."""
    return ranks


@lru_cache(maxsize=256)
def _source_text(path: Path) -> str | None:
    try:
        return path.read_bytes().decode("utf-8-sig", "replace")
    except OSError:
        return None


class FactDecoder:
    """Decodes one process's facts, and keeps what later ones need: its code table, and where torch and Python lie."""

    def __init__(self, process: str, sources: Path) -> None:
        self.process, self.sources = process, sources
        self.codes: dict[int, tuple[str, ...]] = {}
        self.paths = ("", "")
        self._table: definitions.CodeTable | None = None
        self._patterns: dict[int, facts.GroupOpening] = {}

    def stack(self, payload: bytes) -> Stack | None:
        """Most ranks run the same code, and then share the work of resolving each stack."""
        return definitions.defined_stack(payload, self._shared_codes(), self.paths)

    def trace(self, payload: bytes) -> Trace | None:
        return definitions.defined_trace(payload, self._shared_codes())

    def _shared_codes(self) -> definitions.CodeTable:
        if self._table is None:
            self._table = definitions.code_table(tuple(self.codes.items()))
        return self._table

    def decode(self, payload: bytes, *, cached: bool) -> tuple[Json, facts.Fact | None]:
        """Its fields, which must not be changed, and its fact, unless only this decoder or a later release needs it.

        `cached` is for facts that other processes are likely to state too.
        """
        place = PLACE.match(payload)
        text = b'{"thread":0,' + payload[place.end() :] if place else payload
        parse = _parsed_once if cached and not payload.endswith(b'"started"}') else _parsed
        raw, fact = parse(text, self.paths)
        kind = raw["type"]
        if kind == "code":
            self.codes[int(raw["id"])] = (str(raw["file"]), str(raw["function"]))
            self._table = None
        elif kind == "source" and str(raw["digest"]).isalnum():
            source = _source_text(self.sources / raw["digest"])
            fact = None if source is None else facts.SourceText(process="", file=str(raw["file"]), text=source)
        elif kind == "started":
            self.paths = (str(raw.get("torch_path") or ""), str(raw.get("stdlib") or ""))
        elif kind == "pattern" and isinstance(fact, facts.GroupOpening):
            self._patterns[int(raw["id"])], fact = fact, None
        elif kind == "non_member" or (kind == "opening" and "pattern" in raw):
            fact = self._from_patterns(raw)
        if fact is None:
            return raw, None
        if not place:
            return raw, replace(fact, process=self.process)
        return raw, replace(fact, process=self.process, at=int(place[1]), time_ns=int(place[2]), thread=int(place[3]))

    def _from_patterns(self, raw: Json) -> facts.Fact | None:
        """None if a pattern was lost in an overrun, after which the probe states all of it again."""
        own = typed(_known(raw), _Patterned)
        place: Json = {"at": own.at, "time_ns": own.time_ns, "thread": own.thread}
        if raw["type"] == "opening":
            pattern = self._patterns.get(own.pattern)
            return pattern and creations.following(
                replace(pattern, group=own.group, checksum=own.checksum, **place), own.first
            )
        packed = bytes.fromhex(own.creations)
        counts = creations.pattern_counts(packed)
        if not all(number in self._patterns for number, _ in counts):
            return None
        return facts.NonMemberCreations(
            process="",
            group=own.group,
            name=own.name,
            count=sum(count for _, count in counts),
            patterns=tuple((number, self._patterns[number], count) for number, count in counts),
            creations=packed,
            checksum=own.checksum,
            **place,
        )


def _parsed(text: bytes, paths: tuple[str, str]) -> tuple[Json, facts.Fact | None]:
    """The fact is of no process yet."""
    raw = json.loads(text.decode())
    kind = raw["type"]
    if kind not in TYPES or (kind == "opening" and "pattern" in raw):
        return raw, None
    fields = _known({**raw, "process": "", "type": raw.get("exception")})
    fact = typed(fields | _reshaped(kind, fields, paths), TYPES[kind])
    if isinstance(fact, (facts.GroupOpening, facts.GroupNamed)):
        if not all(-1 <= (number or 0) <= RANKS for number in (fact.rank, fact.size)):
            raise ValueError("no such rank")
        shared = {name: _shared(ranks) for name in ("ranks", "parent") if (ranks := getattr(fact, name, None))}
        fact = replace(fact, **shared)
    return raw, fact


_parsed_once = lru_cache(maxsize=2048)(_parsed)


def _reshaped(kind: str, raw: Json, paths: tuple[str, str]) -> Json:
    """The fields that have another shape in the log than in the model."""

    def stack_of(frames: object, handling: object = None) -> Stack:
        return definitions.named_stack(
            typed(frames, definitions.NamedFrames), None if handling is None else str(handling), *paths
        )

    fields: Json = {"stack": stack_of(raw["stack"], raw.get("handling"))} if "stack" in raw else {}
    if kind == "started":
        fields |= {"env": sorted(raw.get("env", {}).items()), "packages": list(raw.get("packages", {}).items())}
    elif kind == "pattern":
        fields["group"] = -1
    elif kind == "sample":
        fields["threads"] = [
            {"thread": None, "name": None, **_known(thread), "stack": stack_of(thread["stack"])}
            for thread in raw["threads"]
        ]
    elif kind == "vitals":
        fields["children"] = [(pid, stack_of(stack)) for pid, stack in raw.get("children", ())]
    elif kind == "counts":
        rows = typed(raw.get("points", ()), _CountedPoints)
        fields["points"] = [(definitions.point(*row[:5]), row[5]) for row in rows if row[3] in definitions.POINT_KINDS]
    elif kind == "queues":
        fields["groups"] = [
            (group, [("pending" if state == "pending" else "unknown", *times) for state, *times in runs])
            for group, runs in raw.get("groups", ())
        ]
    return fields
