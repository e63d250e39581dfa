"""Turns the model's frozen data into compressed JSON and back. Nothing of the wrong type or size gets through.

msgspec cannot do this: it has no way to rename a dataclass's field, and it would demand `Stack`'s cached hash.
"""

from __future__ import annotations

import json
import math
import types
import typing
import zlib
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, TypeVar

import numpy as np

from hangdoctor.sources.recording.facts import MALFORMED

T = TypeVar("T")
VERSION = 1
MOST_BYTES = 32 << 20


def pack(value: object) -> bytes:
    return zlib.compress(json.dumps([VERSION, value], separators=(",", ":"), default=_fields_of).encode())


def unpack(kind: type[T], data: bytes | None) -> T | None:
    """None for what is damaged, too large, or of another version. Fields that we do not know are skipped."""
    try:
        version, raw = json.loads(zlib.decompressobj().decompress(data or b"", MOST_BYTES))
        return typing.cast(T, _converter(typing.cast(Any, kind))(raw)) if version == VERSION else None
    except (*MALFORMED, zlib.error):
        return None


def _fields_of(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return {wire_name(field): getattr(value, field.name) for field in fields(value) if field.init}


def wire_name(field: Field[Any]) -> str:
    """Nodes may run different releases, so a field that is renamed keeps its old name here."""
    return str(field.metadata.get("wire", field.name))


@cache
def _converter(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        present = _converter(next(each for each in arguments if each is not type(None)))
        return lambda raw: None if raw is None else present(raw)
    if origin is tuple and arguments[-1] is Ellipsis:
        item = _converter(arguments[0])
        return lambda raw: tuple(map(item, _exactly(list, raw)))
    if origin is tuple:
        items = [_converter(each) for each in arguments]
        return lambda raw: tuple(convert(each) for convert, each in zip(items, _exactly(list, raw), strict=True))
    if isinstance(kind, type) and is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        known = [(each.name, wire_name(each), _converter(hints[each.name])) for each in fields(kind) if each.init]
        return lambda raw: kind(**{name: convert(raw[key]) for name, key, convert in known if key in raw.keys()})
    if issubclass(kind, Enum):
        return typing.cast(Callable[[Any], Any], kind)
    return _finite if kind is float else lambda raw: _exactly(kind, raw)


def _exactly(kind: type, raw: Any) -> Any:
    if type(raw) is not kind:
        raise TypeError(f"not a {kind.__name__}")
    return raw


def _finite(raw: Any) -> float:
    if not math.isfinite(raw):
        raise ValueError("not a finite number")
    return float(raw)
