"""Turns what nodes tell each other into compressed JSON and back. Nothing of the wrong type or size gets through."""

from __future__ import annotations

import json
import math
import zlib
from typing import TypeVar

import msgspec

from hangdoctor.model.cluster import NodeExcerpt
from hangdoctor.sources.recording.facts import MALFORMED

T = TypeVar("T")
VERSION = 2  # of an excerpt, which holds parts of logs and so follows their format
MESSAGE_VERSION = 1  # of all else
MOST_BYTES = 32 << 20


def pack(value: object) -> bytes:
    plain = msgspec.to_builtins(value, enc_hook=lambda numpy_number: numpy_number.item())
    version = VERSION if isinstance(value, NodeExcerpt) else MESSAGE_VERSION
    # Not msgspec's JSON, which refuses the surrogates in the name of a file that is not UTF-8.
    return zlib.compress(json.dumps([version, plain], separators=(",", ":")).encode())


def unpack(kind: type[T], data: bytes | None) -> T | None:
    """None for what is damaged, too large, or of a later version. Fields that we do not know are skipped."""
    try:
        text = zlib.decompressobj().decompress(data or b"", MOST_BYTES)
        version, raw = json.loads(text, parse_float=_finite, parse_constant=_finite)
        return msgspec.convert(raw, kind) if version in (MESSAGE_VERSION, VERSION) else None
    except (*MALFORMED, zlib.error):
        return None


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError("not a finite number")
    return float(text)
