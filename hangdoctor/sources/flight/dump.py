"""One rank's dump, with the backends' differences evened out: what is finished, and which entries are one call."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from hangdoctor.model.evidence import Table
from hangdoctor.model.ops import RECV, SEND, Shape
from hangdoctor.model.stacks import Stack
from hangdoctor.sources import names
from hangdoctor.sources.flight.worker import COPIED
from hangdoctor.sources.limits import RANKS, Refused
from hangdoctor.sources.text.events import frame

COALESCED = "coalesced"
Columns = dict[str, Table]  # of the entries: those in `COPIED`, with `site` and `finished`
KEPT = np.dtype([("site", "i4"), ("seq", "i8"), ("finished", "?"), ("unknown", "?"), ("time_ns", "i8")])
_OWN_RECORDER = ("gloo", "nccl", "xccl", None)  # torch records the other backends through `FlightRecorderHook`
_NAME = re.compile(r"(?:([\w-]+):)?(\S*)(?: \d+(?:->|<-)(\d{1,7}))?")
_LAST_NUMBER = re.compile(r"(\d{1,7})(?:\.[A-Za-z]\w{0,6}){0,3}$")


@dataclass(frozen=True, slots=True)
class DumpEntry:
    """The call that an entry describes. Entries that differ only in their numbers, times and state share one."""

    group: str
    op: str
    peer: int | None  # a group rank
    inputs: tuple[Shape, ...] | None
    outputs: tuple[Shape, ...] | None
    dtype: str | None
    stack: Stack | None

    @property
    def is_p2p(self) -> bool:
        return self.op in (SEND, RECV)


@dataclass(eq=False, slots=True)
class Dump:
    file: str
    rank: int
    series: str  # its path without the rank
    backend: str | None
    members: dict[str, tuple[int, ...]]
    largest: int  # of all the ranks that it lists
    roles: dict[str, str]
    entries: tuple[DumpEntry, ...]
    rows: Table  # of KEPT; `seq` is 0 where it cannot be compared between ranks, and an `unknown` one may be finished
    counted: dict[str, int]  # by group, the backend's last number, which may be a message's; -1 for none
    with_messages: set[str]  # groups on which it has sent or received
    wrapped: bool  # the ring buffer has lost its oldest entries
    whole: bool  # finished calls are in it too
    sends: bool  # messages were made that it does not hold
    last_ns: int | None  # when its newest entry was made

    @property
    def hooked(self) -> bool:
        return self.backend not in _OWN_RECORDER


def read_dump(file: str, decoded: dict[str, Any]) -> Dump:
    rank, series = _rank(file)
    sites = decoded["sites"]
    rows = _columns(decoded)
    records = rows["record"]
    if len(records) and not 0 <= rows["seq"].min() <= rows["seq"].max() < 1 << 48:
        raise Refused("its sequence numbers are impossible")
    stacks = [_stack(frames) for frames in decoded["stacks"]]
    entries = [_entry(site[0], *site[3:7], stacks[site[7]]) for site in sites]
    if sites:
        backend = sites[0][3].partition(":")[0] or None  # as in `nccl:all_reduce`
    else:
        backend = "gloo" if decoded["config"] and not decoded["config"][0][0] else None  # Gloo names no group
    members = {name: found for name, _, ranks in decoded["config"] if (found := _members(ranks)) and name}
    if any(rank not in ranks for ranks in members.values()):
        advice = "name each dump after its rank: `rank_3`"
        raise Refused(f"its name says rank {rank}, which is not in its groups", advice)
    kept = _calls(rows, entries, backend, _version(decoded["version"]))
    return Dump(
        file=file,
        rank=rank,
        series=series,
        backend=backend,
        members=members,
        largest=max((_largest(ranks) for _, _, ranks in decoded["config"]), default=0),
        roles={site[0]: site[1] for site in sites} | {name: role for name, role, _ in decoded["config"]},
        entries=tuple(entries),
        rows=kept,
        counted=_enqueued(decoded),
        with_messages={entries[site].group for site in set(rows["site"][rows["p2p_seq"] > 0].tolist())},
        wrapped=bool(len(records) and records[0] > 0),
        whole=bool(rows["retired"].any() and records[-1] - records[0] + 1 == len(records)),
        sends=backend == "gloo" and bool((rows["op_id"] != rows["seq"]).any()),
        last_ns=int(rows["time_ns"].max()) or None if len(records) else None,
    )


def _columns(decoded: dict[str, Any]) -> Columns:
    copied = np.frombuffer(decoded["copied"], np.int64).reshape(-1, len(COPIED)).T.copy()
    site, finished = np.frombuffer(decoded["site"], np.intc), np.frombuffer(decoded["finished"], bool).copy()
    return dict(zip(COPIED, copied, strict=True), site=site, finished=finished)


def _rank(file: str) -> tuple[int, str]:
    """A dump does not hold its rank. torch appends it to the file's name."""
    base = names.base_name(file)
    rank = names.rank_in(base)
    if rank is None and (found := _LAST_NUMBER.search(base)):
        rank = int(found[1])
    rank = names.rank_in(file) if rank is None else rank
    if rank is None or rank >= RANKS:
        advice = "end each dump's name in its rank: `rank_3`"
        raise Refused("a dump does not hold its rank, and this name gives none", advice)
    return rank, file[: len(file) - len(base)] + re.sub(r"\d+", "#", base)


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d{1,4}", text))


@lru_cache(maxsize=4096)
def _members(packed: bytes) -> tuple[int, ...]:
    ranks = tuple(np.frombuffer(packed, np.intc).tolist())
    if ranks and (min(ranks) < 0 or max(ranks) >= RANKS or len(set(ranks)) < len(ranks)):
        raise Refused(f"a group lists a rank twice, or one outside 0 to {RANKS - 1}")
    return ranks


@lru_cache(maxsize=4096)
def _largest(packed: bytes) -> int:
    return max(_members(packed), default=0)


@lru_cache(maxsize=4096)
def _stack(frames: tuple[tuple[str, int, str], ...]) -> Stack | None:
    python = tuple(frame(*each) for each in frames if each[0].endswith((".py", ">")))  # TORCH_FR_CPP_STACK adds others
    return Stack(python) if python else None


@lru_cache(maxsize=16384)
def _entry(
    group: str, name: str, inputs: tuple[Shape, ...], outputs: tuple[Shape, ...], dtype: str | None, stack: Stack | None
) -> DumpEntry:
    parts = _NAME.match(name)
    assert parts
    op = names.op_family(parts[2])
    # What the root of a gather or a scatter records differs by backend, and a barrier's tensor is the backend's own.
    if op in ("barrier", "gather", "scatter", COALESCED):
        return DumpEntry(group, op, None, None, None, None, stack)
    dtype = names.dtype_name(dtype) if dtype else None
    return DumpEntry(group, op, int(parts[3]) if parts[3] else None, inputs or None, outputs or None, dtype, stack)


def _enqueued(decoded: dict[str, Any]) -> dict[str, int]:
    """`pg_status` goes by a local id. Entries give its name; so does order, as both are given out at creation."""
    status = decoded["enqueued"]
    known = {site[2]: site[0] for site in decoded["sites"]}
    listed = [name for name, _, _ in decoded["config"]]
    if len(listed) == len(status) and all(name.isascii() and name.isdigit() for name in listed):
        by_order = dict(zip(sorted(status), sorted(listed, key=int), strict=True))
        if all(by_order.get(local_id, name) == name for local_id, name in known.items()):
            known = by_order
    return {known[local_id]: max(number, -1) for local_id, number in status.items() if local_id in known}


def _calls(rows: Columns, entries: list[DumpEntry], backend: str | None, version: tuple[int, ...]) -> Table:
    """The rows that are calls, as KEPT. Only entries say what has finished, and never the groups' counters."""
    groups = np.array([entry.group for entry in entries] or [""]).take(rows["site"])
    keep, kept = np.ones(len(groups), bool), np.zeros(len(groups), KEPT)
    if backend == "gloo":  # its state stays `scheduled`
        rows["finished"] = rows["retired"] != 0
    else:
        keep = _resolve_batches(rows, entries, groups, version < (2, 4))
        if backend not in _OWN_RECORDER:  # the hook retires a call at once if the backend will not report its end
            kept["unknown"] = (rows["retired"] != 0) & ~rows["finished"]
        elif not rows["retired"].any():
            kept["unknown"] = _resolve_active_only(rows, entries, groups)
    for name in ("site", "seq", "finished", "time_ns"):
        kept[name] = rows[name]
    return kept.compress(keep)  # ten times as fast as `kept[keep]`, which copies field by field


def _resolve_batches(rows: Columns, entries: list[DumpEntry], groups: Table, drifts: bool) -> Table:
    """A batch's entries stay `scheduled` for ever, and the `coalesced` one after them has their state.

    Returns which rows are calls: a batch's messages, or else its `coalesced` entry.
    """
    is_p2p = np.array([entry.is_p2p for entry in entries] or [False])[rows["site"]]
    closes = np.array([entry.op == COALESCED for entry in entries] or [False])[rows["site"]]
    keep = np.ones(len(groups), bool)
    drifting = set()
    if closes.any():
        batch = list(zip(groups.tolist(), is_p2p.tolist(), rows["seq"].tolist(), rows["p2p_seq"].tolist(), strict=True))
        stops = (closes | rows["finished"]).tolist()
        for end in np.flatnonzero(closes).tolist():
            start = end
            is_batch = end > 0 and _belongs(batch[end - 1], batch[end], drifts)
            while is_batch and start and not stops[start - 1] and batch[start - 1] == batch[end - 1]:
                start -= 1
            rows["finished"][start:end] = rows["finished"][end]
            if start == end or batch[start][1]:
                keep[end] = False
                drifting |= {batch[end][0]} if drifts else set()
            else:
                keep[start:end] = False
    # Up to format 2.3 a batch of messages also takes a collective's number, so healthy ranks drift apart.
    rows["seq"][is_p2p | np.isin(groups, list(drifting)) if drifting else is_p2p] = 0
    return keep


def _belongs(member: tuple[str, bool, int, int], closing: tuple[str, bool, int, int], drifts: bool) -> bool:
    """Coalesced collectives have no entry but the closing one, which takes a new number and may follow any message."""
    return member[0] == closing[0] and (member[2] == closing[2] or (drifts and member[1]))


def _resolve_active_only(rows: Columns, entries: list[DumpEntry], groups: Table) -> Table:
    """A dump of active entries keeps a finished batch's messages, but not the `coalesced` entry that says so.

    Returns which rows are unknown: messages that may be a finished batch of one, or else an unfinished plain call.
    """
    unknown = np.zeros(len(groups), bool)
    records = set(rows["record"].tolist())
    none_left_out = records == set(range(len(groups)))
    runs: dict[tuple[str, int], list[int]] = {}
    for place, (site, number) in enumerate(zip(rows["site"].tolist(), rows["p2p_seq"].tolist(), strict=True)):
        if entries[site].is_p2p and number > 0:  # the messages of a batch share one
            runs.setdefault((groups[place], number), []).append(place)
    for places in runs.values():
        last = places[-1]
        closing = int(rows["record"][last]) + 1  # where a `coalesced` entry would be
        if rows["finished"][last] or closing in records:
            continue
        stack = entries[rows["site"][last]].stack
        if len(places) > 1 or (stack and stack.passes("distributed_c10d.py", "batch_isend_irecv")):
            rows["finished"][places] = True
        elif stack is None and not none_left_out:
            unknown[places] = True
    return unknown
