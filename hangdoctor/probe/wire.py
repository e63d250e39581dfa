"""The format of a log, as docs/recording-format.md describes it. What is released here never changes meaning."""

from __future__ import annotations

import json
import struct
import zlib
from typing import Any

VERSION = 2
MAGIC = b"HANGDOC\n"
FILE_HEADER = struct.Struct("<8sI")
HEAD_NAME = "head"
SEGMENT_SUFFIX = ".seg"

FRAME = struct.Struct("<III")  # type, length, CRC-32 of the payload
FACT, DEFINITION, EVENTS, LOSS = 1, 2, 3, 4
ID = struct.Struct("<Q")  # opens a DEFINITION (its id), EVENTS (no id in it is lower) and LOSS (the next id)

EVENT = struct.Struct("<IBBHQIIII")  # id, kind, flags, thread, time, a, b, c, id again
LOW_BITS = 0xFFFFFFFF
CALL, RETURNED, REJECTED, WAITING, WAITED, WAIT_FAILED, POLLED, FUTURE_TAKEN, DROPPED = range(1, 10)
SYNCHRONIZED, ENDING_BATCH, ENDED_BATCH, TRACE = range(11, 15)
AFTER, HOST_STOP = 15, 16  # only the stand-in GPUs of `rehearse` write these
DDP_WAITED, GPU_WAITED = 17, 18
SIZES, SIZES_PER_EVENT = 19, 5
SIZES_EVENT = struct.Struct("<IBBH20sI")  # its numbers take the place of the time, a, b and c
AFTER_PAUSE, HOST_AHEAD = 1, 2  # the flags of GPU_WAITED
BATCHED, OPENS_BATCH, CAPTURED, INTERNAL = 1, 2, 4, 8
POINTS_OF_CODE = ("line", "enter", "leave")  # the other points of a trace are steps of training


def file_header() -> bytes:
    return FILE_HEADER.pack(MAGIC, VERSION)


def frame(kind: int, payload: bytes) -> bytes:
    return FRAME.pack(kind, len(payload), zlib.crc32(payload)) + payload


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=str).encode("ascii")


def segment_name(number: int) -> str:
    return "%08d%s" % (number, SEGMENT_SUFFIX)
