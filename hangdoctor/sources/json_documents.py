"""JSON documents other than dumps: RAS answers, `py-spy dump --json`, and what `hangdoctor attach` saved."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from typing import Any

from hangdoctor.model.log_events import DumpedThread, LogEvent, StacksDumped, TextRead
from hangdoctor.model.stacks import Stack
from hangdoctor.rundir import ATTACH_KEY
from hangdoctor.sources import limits, names
from hangdoctor.sources.limits import Refused
from hangdoctor.sources.recording.facts import MALFORMED
from hangdoctor.sources.text import ras
from hangdoctor.sources.text.stackdumps import ARGUMENTS, spied_frame

ATTACH_FORMAT = 1
_KEYS = (b'"communicators_count"', b'"PEER_DEAD"', b'"owns_gil"', f'"{ATTACH_KEY}"'.encode())
_NEXT = re.compile(r'[\[{](?=\s{0,100}[{"])')
_START = re.compile(f"^{_NEXT.pattern}", re.MULTILINE)


def is_document(head: bytes) -> bool:
    return re.search(rb"(?m)^[\[{]\s*[{\"]", head[:2000]) is not None and any(key in head for key in _KEYS)


def read_documents(name: str, data: bytes) -> tuple[LogEvent, ...]:
    """Several can follow each other, as when a command's output is appended again."""
    facts: list[LogEvent] = []
    text = ras.mend_json(data.decode(json.detect_encoding(data), "ignore"))  # as `json.loads` decodes bytes
    position = 0
    try:
        while start := _NEXT.match(text, position) or _START.search(text, position):
            document, position = json.JSONDecoder(strict=False).raw_decode(text, start.start())
            facts += _events(name, document, len(facts))
    except json.JSONDecodeError as error:
        if not facts:
            advice = "collect it again, straight into a file"
            raise Refused(f"its JSON is damaged at line {error.lineno}", advice) from None
    except MALFORMED as error:
        raise Refused(f"its JSON has an unknown layout ({type(error).__name__}: {str(error)[:80]})") from None
    return (*facts, TextRead(process="", at=len(facts), file=name, named_rank=names.rank_in(name)))


def _events(name: str, document: Any, at: int) -> Iterator[LogEvent]:
    if isinstance(document, list):
        for pid, listed in groupby(document, key=lambda thread: int(thread["pid"])):
            threads = tuple(_thread(thread) for thread in listed if thread["frames"])
            yield StacksDumped(process="", at=at, file=name, pid=pid, threads=threads)
    elif ATTACH_KEY in document:
        if document[ATTACH_KEY] != ATTACH_FORMAT:
            raise Refused("a newer hangdoctor wrote it", "upgrade hangdoctor")
        yield from (_attached(name, document, process) for process in document["processes"])
    elif "communicators" in document or document.get("event") == "PEER_DEAD":
        yield ras.from_json(document, name, at)


def _attached(name: str, document: dict[str, Any], process: dict[str, Any]) -> StacksDumped:
    rank, size = (None if process[key] is None else int(process[key]) for key in ("rank", "world_size"))
    if not 0 <= (rank or 0) < limits.RANKS:
        raise ValueError(f"rank {rank}")
    return StacksDumped(
        process="",
        file=name,
        host=str(document["host"]),
        pid=int(process["pid"]),
        rank=rank,
        world_size=size,
        job=process["job"] and str(process["job"]),
        state=str(process["state"]),
        uses_gpu=None if process["uses_gpu"] is None else bool(process["uses_gpu"]),
        watched_s=float(document["watched_s"]),
        sampled=_sampled(document),
        changed=bool(process["changed"]),
        woke=bool(process["woke"]),
        unreadable=process["unreadable"] and str(process["unreadable"]),
        threads=tuple(_thread(thread, bool(process["woke"])) for thread in process["threads"] if thread["frames"]),
        workers=tuple(_worker(name, worker) for worker in process.get("workers", ())),
    )


def _sampled(document: dict[str, Any]) -> datetime | None:
    """Release 0.1.0 saved none, and the stacks are worth reading without it."""
    try:
        sampled = datetime.fromisoformat(document["sampled"])
    except MALFORMED:
        return None
    return sampled if sampled.tzinfo and 2000 <= sampled.year < 3000 else None


def _worker(name: str, worker: dict[str, Any]) -> StacksDumped:
    return StacksDumped(
        process="",
        file=name,
        pid=int(worker["pid"]),
        state=str(worker["state"]),
        changed=bool(worker["changed"]),
        awaited=bool(worker["awaited"]),
        threads=tuple(_thread(thread) for thread in worker["threads"] if thread["frames"]),
    )


def _thread(thread: dict[str, Any], main_woke: bool | None = None) -> DumpedThread:
    frames = thread["frames"][: limits.FRAMES]
    stack = Stack(tuple(spied_frame(str(each["filename"]), int(each["line"]), str(each["name"])) for each in frames))
    arguments = {
        str(local["name"]): str(local["repr"])[:100]
        for frame in frames
        if str(frame["filename"]).endswith("distributed_c10d.py")
        for local in frame.get("locals") or ()
        if local["name"] in ARGUMENTS and local["arg"]
    }
    name = thread.get("thread_name") and str(thread["thread_name"])
    main = name == "MainThread" or (thread.get("os_thread_id") or -1) == thread.get("pid")
    source = thread.get("source") and str(thread["source"])
    state = str(thread.get("state", "R" if thread.get("active") else "") or "")
    wait = str(thread.get("kernel_wait") or "")
    woke = main_woke if main else None if thread.get("woke") is None else bool(thread["woke"])
    loop = tuple(str(called) for called in thread.get("loop_calls", ()))
    return DumpedThread(name or None, stack, main, state, source or None, tuple(arguments.items()), wait, woke, loop)
