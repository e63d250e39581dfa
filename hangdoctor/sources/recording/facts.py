"""Turns the JSON of a log into facts, signatures and stacks. A value of the wrong type raises; none gets through.

The JSON's keys are the names of the fields in `model/facts.py`. Keys that this release does not know are skipped.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hangdoctor.model import facts
from hangdoctor.model.ops import Signature
from hangdoctor.model.stacks import PYTHON, TORCH, Frame, Stack, package_of
from hangdoctor.model.traces import PointKind, Trace, TracePoint
from hangdoctor.sources.limits import RANKS

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, msgspec.MsgspecError)
Json = dict[str, Any]
T = TypeVar("T")
_NamedFrames = tuple[tuple[str, int | None, str | None], ...]  # file, line, function
_CountedPoints = tuple[tuple[str, str, int, str, str | None, int], ...]  # a point's fields, and its count
_POINT_KINDS = frozenset(kind.value for kind in PointKind)

TYPES: dict[str, type[facts.Fact]] = {
    "started": facts.Started,
    "opening": facts.GroupOpening,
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


@dataclass(frozen=True, slots=True)
class _StackDefinition:
    frames: tuple[tuple[int | tuple[str, str], int | None], ...]  # a code's id, or its file and function; the line
    handling: str | None = None


class _DefinedPoint(msgspec.Struct, frozen=True, array_like=True):
    code: int | tuple[str, str]
    line: int
    kind: str = "line"
    exception: str | None = None


@dataclass(frozen=True, slots=True)
class _TraceDefinition:
    trace: tuple[_DefinedPoint, ...]


def _typed(raw: object, kind: type[T]) -> T:
    """Not strict, as the probe writes a numpy integer as text."""
    return msgspec.convert(raw, kind, strict=False)


def _known(raw: Json) -> Json:
    return {name: value for name, value in raw.items() if value is not None}


@lru_cache(maxsize=4096)
def _shared(ranks: tuple[int, ...]) -> tuple[int, ...]:
    """One tuple for all the members of a group, who each list its ranks."""
    return ranks


@lru_cache(maxsize=8192)
def definition(payload: bytes) -> Signature | _StackDefinition | _TraceDefinition | None:
    """None for a kind of definition that this release does not know."""
    raw = json.loads(payload)
    if "op" in raw:
        return _typed({**raw, "is_async": raw.get("async")}, Signature)
    if "trace" in raw:
        return _typed(raw, _TraceDefinition)
    return _typed(raw, _StackDefinition) if "frames" in raw else None


@lru_cache(maxsize=16384)
def _frame(file: str, line: int | None, function: str | None, torch_path: str, stdlib: str) -> Frame:
    package = package_of(file)
    if package is None and torch_path and file.startswith(torch_path + "/"):
        package = TORCH
    elif package is None and stdlib and file.startswith(stdlib + "/"):
        package = PYTHON
    return Frame(file, line, function, package)


@lru_cache(maxsize=8192)
def _stack(frames: _NamedFrames, handling: str | None, *paths: str) -> Stack:
    return Stack(tuple(_frame(file, line, function, *paths) for file, line, function in frames), handling)


class _CodeTable(dict[int, tuple[str, ...]]):
    """File and function by a code's id. Equal tables are one object, so its identity is a cheap key for a cache."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


@lru_cache(maxsize=256)
def _code_table(codes: tuple[tuple[int, tuple[str, ...]], ...]) -> _CodeTable:
    return _CodeTable(codes)


@lru_cache(maxsize=8192)
def _defined_stack(payload: bytes, codes: _CodeTable, paths: tuple[str, str]) -> Stack | None:
    defined = definition(payload)
    if not isinstance(defined, _StackDefinition):
        return None
    named = [(codes.get(code) if isinstance(code, int) else code, line) for code, line in defined.frames]
    return _stack(tuple((code[0], line, code[1]) for code, line in named if code), defined.handling, *paths)


@lru_cache(maxsize=32768)
def _point(file: str, function: str, line: int, kind: str, exception: str | None) -> TracePoint:
    return TracePoint(file, function, line, PointKind(kind), exception)


@lru_cache(maxsize=4096)
def _defined_trace(payload: bytes, codes: _CodeTable) -> Trace | None:
    defined = definition(payload)
    if not isinstance(defined, _TraceDefinition):
        return None
    known = (each for each in defined.trace if each.kind in _POINT_KINDS)
    named = [(codes.get(each.code) if isinstance(each.code, int) else each.code, each) for each in known]
    points = tuple(_point(code[0], code[1], each.line, each.kind, each.exception) for code, each in named if code)
    return points if len(points) == len(named) else None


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
        self._table: _CodeTable | None = None

    def stack(self, payload: bytes) -> Stack | None:
        """Most ranks run the same code, and then share the work of resolving each stack."""
        return _defined_stack(payload, self._shared_codes(), self.paths)

    def trace(self, payload: bytes) -> Trace | None:
        return _defined_trace(payload, self._shared_codes())

    def _shared_codes(self) -> _CodeTable:
        if self._table is None:
            self._table = _code_table(tuple(self.codes.items()))
        return self._table

    def fact(self, raw: Json) -> facts.Fact | None:
        """None for a fact that only this decoder needs, or that this release does not know."""
        kind = raw["type"]
        if kind == "code":
            self.codes[int(raw["id"])] = (str(raw["file"]), str(raw["function"]))
            self._table = None
        elif kind == "source" and str(raw["digest"]).isalnum():
            text = _source_text(self.sources / raw["digest"])
            return None if text is None else facts.SourceText(process=self.process, file=str(raw["file"]), text=text)
        elif kind == "started":
            self.paths = (str(raw.get("torch_path") or ""), str(raw.get("stdlib") or ""))
        if kind not in TYPES:
            return None
        fields = _known({**raw, "process": self.process, "type": raw.get("exception")})
        fact = _typed(fields | self._reshaped(kind, fields), TYPES[kind])
        if isinstance(fact, (facts.GroupOpening, facts.GroupNamed)):
            if not all(-1 <= (number or 0) <= RANKS for number in (fact.rank, fact.size)):
                raise ValueError("no such rank")
            for name in ("ranks", "parent"):
                if ranks := getattr(fact, name, None):
                    object.__setattr__(fact, name, _shared(ranks))
        return fact

    def _reshaped(self, kind: str, raw: Json) -> Json:
        """The fields that have another shape in the log than in the model."""
        fields: Json = {"stack": self._named_stack(raw["stack"], raw.get("handling"))} if "stack" in raw else {}
        if kind == "started":
            fields |= {"env": sorted(raw.get("env", {}).items()), "packages": list(raw.get("packages", {}).items())}
        elif kind == "sample":
            fields["threads"] = [
                {"thread": None, "name": None, **_known(thread), "stack": self._named_stack(thread["stack"])}
                for thread in raw["threads"]
            ]
        elif kind == "vitals":
            fields["children"] = [(pid, self._named_stack(stack)) for pid, stack in raw.get("children", ())]
        elif kind == "counts":
            rows = _typed(raw.get("points", ()), _CountedPoints)
            fields["points"] = [(_point(*row[:5]), row[5]) for row in rows if row[3] in _POINT_KINDS]
        elif kind == "queues":
            fields["groups"] = [
                (group, [("pending" if state == "pending" else "unknown", *times) for state, *times in runs])
                for group, runs in raw.get("groups", ())
            ]
        return fields

    def _named_stack(self, frames: object, handling: object = None) -> Stack:
        return _stack(_typed(frames, _NamedFrames), None if handling is None else str(handling), *self.paths)
