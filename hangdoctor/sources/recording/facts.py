"""Turns the JSON of a log into facts, signatures and stacks. A value of the wrong type raises; none gets through."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from hangdoctor.model import facts
from hangdoctor.model.ops import Signature
from hangdoctor.model.stacks import PYTHON, TORCH, Frame, Stack, package_of

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
MOST_RANKS = 1 << 20
Json = dict[str, Any]


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


def _lists(values: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(map(_ints, values))


def _texts(values: Any) -> tuple[str, ...]:
    return tuple(map(str, values))


def _rank(value: Any) -> int:
    if not -1 <= int(value) <= MOST_RANKS:
        raise ValueError("no such rank")
    return int(value)


def _run(value: Any) -> tuple[str, int, int]:
    state, first_ns, last_ns = value
    return "pending" if state == "pending" else "unknown", int(first_ns), int(last_ns)


def _maybe(convert: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else convert(value)


@lru_cache(maxsize=4096)
def _shared(ranks: tuple[int, ...]) -> tuple[int, ...]:
    return ranks


FIELDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys("at time_ns thread pid attempt group world call earlier_call code round".split(), int),
    **dict.fromkeys("issued enqueued completed root peer tag stream launcher_pid".split(), int),
    **dict.fromkeys("host cwd torch nccl hip how store backend device_id role name error device uuid".split(), str),
    **dict.fromkeys("action type message ends cause signal reason op dtype reduce_op label counts_as".split(), str),
    **dict.fromkeys("local_sync overlapped exact inside debugger stopped terminal partly is_async bound".split(), bool),
    **dict.fromkeys(("python_store", "replaced", "serves_rpc"), bool),
    **dict.fromkeys(("timeout_s", "cpu_s"), float),
    **dict.fromkeys(("rank", "size"), _rank),
    **dict.fromkeys(("ranks", "parent"), lambda values: _shared(_ints(values))),
    **dict.fromkeys(("input_splits", "output_splits", "callbacks"), _ints),
    **dict.fromkeys(("inputs", "outputs", "split"), _lists),
    **dict.fromkeys(("observes", "keys", "addresses", "handled_signals"), _texts),
    **dict.fromkeys(("executable", "torch_path", "fingerprint"), str),
    "timeouts": lambda values: tuple((int(group), str(kind), float(seconds)) for group, kind, seconds in values),
    "packages": lambda values: tuple((str(name), str(version)) for name, version in values.items()),
    "env": lambda values: tuple(sorted((str(name), str(value)) for name, value in values.items())),
    "backends": lambda values: tuple((str(kind), str(name), _maybe(str, cls)) for kind, name, cls in values),
    "groups": lambda values: tuple((int(group), tuple(map(_run, runs))) for group, runs in values),
    "positions": lambda values: tuple(
        (int(group), str(kind), _maybe(str, op), _maybe(int, peer), int(count))
        for group, kind, op, peer, count in values
    ),
}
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
    "exiting": facts.Exiting,
    "ended": facts.Ended,
    "stopped": facts.Stopped,
    "model": facts.ModelWrapped,
    "unfinished": facts.ReductionUnfinished,
    "unordered": facts.Unordered,
    "queues": facts.Queues,
    "counters": facts.Counters,
    "sample": facts.Sampled,
    "vitals": facts.Vitals,
    "blind": facts.Blind,
}


def _plain_fields(cls: Any, raw: Json) -> Json:
    known = cls.__dataclass_fields__
    return {name: FIELDS[name](v) for name, v in raw.items() if v is not None and name in known and name in FIELDS}


@lru_cache(maxsize=8192)
def definition(payload: bytes) -> Signature | tuple[tuple[tuple[Any, int | None], ...], str | None] | None:
    """A signature; or a stack's frames, as code and line, and its exception; or None for something newer."""
    raw = json.loads(payload)
    if "op" in raw:
        return Signature(**_plain_fields(Signature, {**raw, "is_async": raw.get("async")}))
    if "frames" not in raw:
        return None
    frames = tuple((code if isinstance(code, int) else _texts(code), _maybe(int, line)) for code, line in raw["frames"])
    return frames, _maybe(str, raw.get("handling"))


@lru_cache(maxsize=16384)
def _frame(file: str, line: int | None, function: str | None, torch_path: str, stdlib: str) -> Frame:
    package = package_of(file)
    if package is None and torch_path and file.startswith(torch_path + "/"):
        package = TORCH
    elif package is None and stdlib and file.startswith(stdlib + "/"):
        package = PYTHON
    return Frame(file, line, function, package)


@lru_cache(maxsize=8192)
def _stack(frames: tuple[tuple[str, int | None, str | None], ...], handling: str | None, *paths: str) -> Stack:
    return Stack(tuple(_frame(file, line, function, *paths) for file, line, function in frames), handling)


class _CodeTable(dict[int, tuple[str, ...]]):
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


@lru_cache(maxsize=256)
def _code_table(codes: tuple[tuple[int, tuple[str, ...]], ...]) -> _CodeTable:
    return _CodeTable(codes)


@lru_cache(maxsize=8192)
def _defined_stack(payload: bytes, codes: _CodeTable, paths: tuple[str, str]) -> Stack | None:
    value = definition(payload)
    if not isinstance(value, tuple):
        return None
    named = [(codes.get(code) if isinstance(code, int) else code, line) for code, line in value[0]]
    return _stack(tuple((code[0], line, code[1]) for code, line in named if code), value[1], *paths)


@lru_cache(maxsize=256)
def _source_text(path: Path) -> str | None:
    try:
        return path.read_bytes().decode("utf-8-sig", "replace")
    except OSError:
        return None


class FactDecoder:
    """Knows what one process has said about itself so far."""

    def __init__(self, process: str, sources: Path) -> None:
        self.process, self.sources = process, sources
        self.codes: dict[int, tuple[str, ...]] = {}
        self.paths = ("", "")
        self._table: _CodeTable | None = None

    def stack(self, payload: bytes) -> Stack | None:
        """Most ranks run the same code, and then share the work of resolving each stack."""
        if self._table is None:
            self._table = _code_table(tuple(self.codes.items()))
        return _defined_stack(payload, self._table, self.paths)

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
        fields = _plain_fields(TYPES[kind], {**raw, "type": raw.get("exception")})
        if raw.get("stack") is not None and "stack" in TYPES[kind].__dataclass_fields__:
            fields["stack"] = self._plain_stack(raw["stack"], _maybe(str, raw.get("handling")))
        return TYPES[kind](process=self.process, **fields, **self._nested(kind, raw))

    def _plain_stack(self, frames: Any, handling: str | None = None) -> Stack:
        plain = tuple((str(file), _maybe(int, line), _maybe(str, function)) for file, line, function in frames)
        return _stack(plain, handling, *self.paths)

    def _nested(self, kind: str, raw: Json) -> Json:
        if kind == "model":
            return {"parameters": tuple((str(n), _ints(shape), str(dtype)) for n, shape, dtype in raw["parameters"])}
        if kind == "unfinished":
            return {"parameters": _texts(raw["parameters"])}
        if kind == "sample":
            return {"threads": tuple(map(self._thread, raw["threads"]))}
        if kind == "vitals":
            threads = tuple((int(n), str(s), float(cpu), str(wait)) for n, s, cpu, wait in raw.get("threads", ()))
            children = tuple((int(pid), self._plain_stack(stack)) for pid, stack in raw.get("children", ()))
            return {"threads": threads, "children": children}
        return {}

    def _thread(self, raw: Json) -> facts.ThreadSample:
        return facts.ThreadSample(
            thread=_maybe(int, raw.get("thread")),
            name=_maybe(str, raw.get("name")),
            stack=self._plain_stack(raw["stack"]),
            native_id=_maybe(int, raw.get("native_id")),
            untimed=bool(raw.get("untimed")),
            method=_maybe(str, raw.get("method")),
        )
