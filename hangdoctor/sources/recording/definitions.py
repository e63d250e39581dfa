"""Turns the definitions of a log into signatures, stacks and traces. Ranks that run the same code share them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import msgspec

from hangdoctor.model.evidence import Site
from hangdoctor.model.ops import Signature, SizeLayout
from hangdoctor.model.stacks import PYTHON, TORCH, Frame, Stack, package_of
from hangdoctor.model.traces import PointKind, Trace, TracePoint

T = TypeVar("T")
NamedFrames = tuple[tuple[str, int | None, str | None], ...]  # file, line, function
POINT_KINDS = frozenset(kind.value for kind in PointKind)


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


def typed(raw: object, kind: type[T]) -> T:
    """Not strict, as the probe writes a numpy integer as text."""
    return msgspec.convert(raw, kind, strict=False)


@lru_cache(maxsize=8192)
def definition(payload: bytes) -> Site | _StackDefinition | _TraceDefinition | None:
    """A signature comes as a site without a stack. None for a kind of definition that this release does not know."""
    raw = json.loads(payload)
    if "op" in raw:
        layout = typed(raw["layout"], SizeLayout) if "layout" in raw else None
        if layout and not layout.count:
            raise ValueError("a layout with no sizes")
        return Site(typed({**raw, "is_async": raw.get("async")}, Signature), None, layout)
    if "trace" in raw:
        return typed(raw, _TraceDefinition)
    return typed(raw, _StackDefinition) if "frames" in raw else None


@lru_cache(maxsize=16384)
def _frame(file: str, line: int | None, function: str | None, torch_path: str, stdlib: str) -> Frame:
    package = package_of(file)
    if package is None and torch_path and file.startswith(torch_path + "/"):
        package = TORCH
    elif package is None and stdlib and file.startswith(stdlib + "/"):
        package = PYTHON
    return Frame(file, line, function, package)


@lru_cache(maxsize=8192)
def named_stack(frames: NamedFrames, handling: str | None, *paths: str) -> Stack:
    return Stack(tuple(_frame(file, line, function, *paths) for file, line, function in frames), handling)


class CodeTable(dict[int, tuple[str, ...]]):
    """File and function by a code's id. Equal tables are one object, so its identity is a cheap key for a cache."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


@lru_cache(maxsize=256)
def code_table(codes: tuple[tuple[int, tuple[str, ...]], ...]) -> CodeTable:
    return CodeTable(codes)


@lru_cache(maxsize=8192)
def defined_stack(payload: bytes, codes: CodeTable, paths: tuple[str, str]) -> Stack | None:
    defined = definition(payload)
    if not isinstance(defined, _StackDefinition):
        return None
    named = [(codes.get(code) if isinstance(code, int) else code, line) for code, line in defined.frames]
    return named_stack(tuple((code[0], line, code[1]) for code, line in named if code), defined.handling, *paths)


@lru_cache(maxsize=32768)
def point(file: str, function: str, line: int, kind: str, exception: str | None) -> TracePoint:
    return TracePoint(file, function, line, PointKind(kind), exception)


@lru_cache(maxsize=4096)
def defined_trace(payload: bytes, codes: CodeTable) -> Trace | None:
    defined = definition(payload)
    if not isinstance(defined, _TraceDefinition):
        return None
    known = (each for each in defined.trace if each.kind in POINT_KINDS)
    named = [(codes.get(each.code) if isinstance(each.code, int) else each.code, each) for each in known]
    points = tuple(point(code[0], code[1], each.line, each.kind, each.exception) for code, each in named if code)
    return points if len(points) == len(named) else None
