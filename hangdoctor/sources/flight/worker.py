"""Decodes dumps in a process of its own, which is run by path and needs only the standard library.

A pickle needs no import to do harm: a few bytes can claim gigabytes, hash for hours or overflow the C stack. So no
global is ever looked up, and memory and time are capped for each dump. What goes back has been checked for its types.
"""

from __future__ import annotations

import gc
import io
import json
import marshal
import pickle
import signal
import struct
import sys
from array import array
from itertools import starmap
from operator import itemgetter
from typing import Any

LENGTH = struct.Struct("<Q")
# The numbers of an entry that are passed on as they are, by our name for each.
COPIED = {
    "record": "record_id",
    "seq": "collective_seq_id",
    "p2p_seq": "p2p_seq_id",
    "op_id": "op_id",
    "retired": "retired",
    "time_ns": "time_created_ns",
}
_NUMBERS, _PACKED = itemgetter(*COPIED.values()), struct.Struct(f"{len(COPIED)}q")
_BASE_BYTES, _BYTES_PER_BYTE = 192 << 20, 40
_BASE_S, _BYTES_PER_S = 5, 2 << 20
_RESERVED_BYTES = 6 << 20  # enough for a dump of 2,000 entries, which is torch's default
_MOST_FRAMES = 200
_MOST_TENSORS = 4096
_CALL = itemgetter("process_group", "profiling_name", "input_sizes", "output_sizes", "input_dtypes", "pg_id")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it refers to `{module[:60]}.{name[:60]}`, which no dump does; nothing was run")


def decode(data: bytes) -> dict[str, Any]:
    buffered = io.BufferedReader(io.BytesIO(data), 1 << 17)  # with `peek`, unpickling is three times as fast
    raw = _PlainUnpickler(buffered).load() if data[:1] == b"\x80" else json.loads(data)
    if isinstance(raw, list):  # late 2023
        raw = {"entries": raw}
    # `last_completed_collective` proves nothing: messages and collectives are numbered apart and both go into it, and
    # the watchdog can set it back.
    enqueued = {int(key): int(counts["last_enqueued_collective"]) for key, counts in raw.get("pg_status", {}).items()}
    config = [
        (_text(name), _text(group.get("desc", "")), _ranks(group.get("ranks", "[]")))
        for name, group in raw.get("pg_config", {}).items()
    ]
    return {
        "version": _text(raw.get("version", "")),
        "enqueued": enqueued,
        "config": config,
        **_entries(raw.get("entries", [])),
    }


def _text(value: object) -> str:
    if not isinstance(value, (str, int)):
        raise TypeError("a name is not text")
    return str(value)[:500].encode(errors="replace").decode()


def _ranks(value: Any) -> bytes:
    return array("i", json.loads(value) if isinstance(value, str) else value).tobytes()


def _shapes(value: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(array("q", shape[:64])) for shape in value[:_MOST_TENSORS])


def _entries(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Column by column, which keeps most of the loops in C."""
    entries = [
        entry if "collective_seq_id" in entry and "pg_id" in entry else _in_current_format(entry, position)
        for position, entry in enumerate(entries)
    ]
    sites, stacks, numbers = _sites(entries)
    return {
        "sites": sites,
        "stacks": stacks,
        "copied": b"".join(starmap(_PACKED.pack, map(_NUMBERS, entries))),
        "site": struct.pack(f"{len(numbers)}i", *numbers),
        "finished": bytes([entry["state"] == "completed" for entry in entries]),
    }


def _sites(entries: list[dict[str, Any]]) -> tuple[list[Any], list[Any], list[int]]:
    """The distinct calls, the distinct stacks, and which of those calls each entry is."""
    sites: list[tuple[Any, ...]] = []
    stacks: dict[tuple[Any, ...], int] = {}
    seen: dict[tuple[Any, ...], int] = {}
    latest: dict[bytes, tuple[Any, int]] = {}
    successors: dict[int, tuple[Any, Any, int]] = {}  # steps repeat: what came after each call the last time
    numbers, number = [], -1
    for entry in entries:
        call, frames, guess = _CALL(entry), entry.get("frames") or (), successors.get(number)
        if guess is None or guess[0] != call or guess[1] != frames:
            packed = marshal.dumps(call, 2)
            known = latest.get(packed)
            if known is None or known[0] != frames:
                key = (packed, *map(id, frames))  # torch shares equal frames
                if key not in seen:
                    seen[key] = len(sites)
                    sites.append((*_site(*call), stacks.setdefault(_stack(frames), len(stacks))))
                known = latest[packed] = frames, seen[key]
            guess = successors[number] = call, frames, known[1]
        number = guess[2]
        numbers.append(number)
    return sites, list(stacks), numbers


def _stack(frames: Any) -> tuple[tuple[str, int, str], ...]:
    return tuple((_text(each["filename"]), int(each["line"]), _text(each["name"])) for each in frames[:_MOST_FRAMES])


def _site(group: Any, name: Any, inputs: Any, outputs: Any, dtypes: Any, local_id: Any) -> tuple[Any, ...]:
    dtype = _text(dtypes[0]) if dtypes else None
    return _text(group[0]), _text(group[1]), int(local_id), _text(name), _shapes(inputs), _shapes(outputs), dtype


def _in_current_format(entry: dict[str, Any], position: int) -> dict[str, Any]:
    """Before format 2.0 there was one `seq_id`, and at first no name for the group and no dtypes."""
    local_id = entry.get("pg_id", 0)
    defaults = {
        "process_group": (f"#{local_id}" if local_id else "0", ""),
        "profiling_name": "nccl:unknown",
        "record_id": position,
        "collective_seq_id": entry.get("seq_id"),
        "retired": entry.get("state") == "completed",
        "pg_id": local_id,
    }
    empty = dict.fromkeys(("input_sizes", "output_sizes", "input_dtypes"), ())
    return {**defaults, **empty, **dict.fromkeys(("p2p_seq_id", "op_id", "time_created_ns"), 0), **entry}


def _limit_time_and_memory(size: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    signal.alarm(_BASE_S + size // _BYTES_PER_S)  # its default action ends even a loop in C
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        with open("/proc/self/statm") as usage:
            used = int(usage.read().split()[0]) * resource.getpagesize()
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        most = used + _BASE_BYTES + _BYTES_PER_BYTE * size
        resource.setrlimit(resource.RLIMIT_AS, (most if hard < 0 else min(most, hard), hard))


def _answer(data: bytes) -> bytes:
    try:
        return marshal.dumps(decode(data))
    except MemoryError:
        return marshal.dumps("it claims far more memory than a dump of its size needs")
    except Exception as error:  # unpickling raises nearly anything on damaged input
        cut = isinstance(error, EOFError) or "truncated" in str(error)[:100]
        return marshal.dumps("it is cut short" if cut else _text(f"{type(error).__name__}: {error}")[:200])


def _reserve_memory() -> list[bytes]:
    """Python hands a block of memory back as soon as it is empty, so each dump would fault the same pages in again.

    One small object that stays in each block prevents that, for as long as the result is kept.
    """
    return [bytes(400) for _ in range(_RESERVED_BYTES // 400)][::250]


def serve() -> None:
    _reserved = _reserve_memory()
    gc.disable()  # unpickling takes half the time; the rare cycle is collected below
    gc.freeze()
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    while len(header := requests.read(LENGTH.size)) == LENGTH.size:
        (size,) = LENGTH.unpack(header)
        _limit_time_and_memory(size)
        answer = _answer(requests.read(size))
        gc.collect()
        if sys.platform != "win32":
            signal.alarm(0)
        answers.write(LENGTH.pack(len(answer)) + answer)
        answers.flush()


if __name__ == "__main__":
    serve()
