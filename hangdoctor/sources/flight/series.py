"""Sorts dumps into jobs, and gives each as tracks for the matcher and as a summary of what is unfinished."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from hangdoctor.model import facts
from hangdoctor.model.dump_summary import DumpedCall, DumpedGroup, DumpSummary
from hangdoctor.model.evidence import CALL, MARK, Evidence, Mark, Site, Track
from hangdoctor.model.ops import COLLECTIVES, Signature
from hangdoctor.sources import names
from hangdoctor.sources.flight.dump import Dump

FAR_APART_NS = 3600 * 10**9  # between the last calls of two ranks of one job
_PENDING, _RECENT = 128, 16  # how many of the oldest unfinished calls, and of the last calls, a summary holds
GroupRanks = dict[str, tuple[int, ...]]


def evidence(dumps: Sequence[Dump]) -> Iterator[Evidence]:
    for number, job in enumerate(_jobs(dumps)):
        members = _members(job)
        mixed = {group for dump in job for group in dump.with_messages}
        hooked = any(dump.hooked for dump in job)  # a dump without entries does not name its backend
        store = f"dumps {number}"
        yield Evidence(facts=tuple(fact for dump in job for fact in _facts(dump, store, members)))
        for dump in job:
            summary = _summary(dump, store, members, _counts(dump, mixed, hooked))
            yield Evidence(log_events=(summary,), tracks=tuple(_tracks(dump, store, members)))


def _jobs(dumps: Sequence[Dump]) -> list[list[Dump]]:
    """Dumps in one folder whose names differ only in numbers are one job's, unless some are left from an earlier job.

    Folders are joined as the nodes of one job if their dumps are named alike and have no rank in common.
    """
    folders: dict[str, list[Dump]] = {}
    copies = set()
    for dump in dumps:
        if dump.last_ns is None or (dump.rank, dump.last_ns) not in copies:  # the same dump as pickle and as JSON
            copies.add((dump.rank, dump.last_ns))
            folders.setdefault(dump.series, []).append(dump)
    jobs: list[dict[int, Dump]] = []
    for part in (part for folder in folders.values() for part in _by_time(folder)):
        home = next((job for job in jobs[-64:] if _fits(job, part)), None)
        if home is None:
            jobs.append(part)
        else:
            home.update(part)
    return [[job[rank] for rank in sorted(job)] for job in jobs]


def _by_time(dumps: list[Dump]) -> list[dict[int, Dump]]:
    parts: list[dict[int, Dump]] = [{}]
    previous = None
    for dump in sorted(dumps, key=lambda dump: (dump.last_ns is None, dump.last_ns)):  # undated ones join the newest
        if dump.rank in parts[-1] or (previous and dump.last_ns and dump.last_ns - previous > FAR_APART_NS):
            parts.append({})
        parts[-1][dump.rank], previous = dump, dump.last_ns
    return parts


def _fits(job: dict[int, Dump], part: dict[int, Dump]) -> bool:
    one, other = next(iter(job.values())), next(iter(part.values()))
    if names.base_name(one.series) != names.base_name(other.series) or not job.keys().isdisjoint(part):
        return False
    if one.last_ns and other.last_ns and abs(one.last_ns - other.last_ns) > FAR_APART_NS:
        return False
    return all(other.members.get(name, ranks) == ranks for name, ranks in one.members.items())


def _members(job: list[Dump]) -> GroupRanks:
    """For groups that a dump does not describe, as with Gloo: the ranks that are seen to use them."""
    users: dict[str, set[int]] = {}
    for dump in job:
        for entry in dump.entries:
            users.setdefault(entry.group, set()).add(dump.rank)
    size = max(job[-1].rank, *(dump.largest for dump in job)) + 1
    return {name: tuple(sorted(ranks)) for name, ranks in users.items()} | {"0": tuple(range(size))}


def _numbers(dump: Dump) -> dict[str, int]:
    """The groups that it uses, numbered as a recording would. A local id means nothing on other ranks."""
    used = dict.fromkeys(entry.group for entry in dump.entries if not entry.group.startswith("#"))
    return {name: number for number, name in enumerate({"0": None} | used)}


def _facts(dump: Dump, store: str, members: GroupRanks) -> Iterator[facts.Fact]:
    process = f"{store} {dump.file}"
    backend = dump.backend or "nccl"
    yield facts.Started(process=process, observes=("calls",))
    for name, group in _numbers(dump).items():
        opening = partial(facts.GroupOpening, process=process, group=group, how="found")
        if group == 0:
            yield opening(store=store, rank=dump.rank, size=len(members["0"]))
        else:
            yield opening(world=0, ranks=dump.members.get(name) or members[name], role=dump.roles.get(name))
        yield facts.GroupNamed(process=process, group=group, name=name)
        yield facts.GroupOpened(process=process, group=group, backends=((_device(dump), backend, None),))


def _device(dump: Dump) -> str:
    return "cpu" if dump.backend == "gloo" else "cuda"


def _tracks(dump: Dump, store: str, members: GroupRanks) -> Iterator[Track]:
    """Collectives only: nothing in a dump numbers a message in the same way on both of its ranks."""
    numbers = _numbers(dump)
    comparable = np.array([entry.group in numbers and not entry.is_p2p for entry in dump.entries] or [False])
    rows = dump.rows.compress(comparable.take(dump.rows["site"]) & (dump.rows["seq"] > 0))
    if not len(rows):
        return
    sites = tuple(
        Site(Signature(e.op, numbers.get(e.group, 0), e.dtype, e.inputs, e.outputs, device=_device(dump)), e.stack)
        if e.op in COLLECTIVES
        else Site(Signature(e.op, numbers.get(e.group, 0), device=_device(dump)), e.stack)
        for e in dump.entries
    )
    calls = np.zeros(len(rows), CALL)
    calls["id"], calls["site"], calls["index"] = 3 * np.arange(1, len(rows) + 1), rows["site"], rows["seq"]
    stated = np.stack([rows["finished"] | (dump.backend != "gloo"), rows["finished"]], axis=1)
    places = np.flatnonzero(stated)  # two for each call: it has returned, it has completed
    call, completed = calls["id"].take(places >> 1), places & 1
    marks = np.zeros(len(places), MARK)
    marks["id"], marks["call"], marks["stack"] = call + 1 + completed, call, -1
    marks["kind"] = np.where(completed, Mark.COMPLETED, Mark.RETURNED)
    yield Track(f"{store} {dump.file}", sites, calls, marks, after_loss=dump.wrapped)


def _counts(dump: Dump, mixed: set[str], hooked: bool) -> dict[str, int]:
    """How many collectives it has enqueued on each group without messages. `FlightRecorderHook` counts from 0."""
    return {name: last + 1 if hooked else max(last, 0) for name, last in dump.counted.items() if name not in mixed}


def _summary(dump: Dump, store: str, members: GroupRanks, counts: dict[str, int]) -> DumpSummary:
    rows = dump.rows
    oldest = np.flatnonzero(~rows["finished"] & ~rows["unknown"])[:_PENDING]
    wanted = sorted({*oldest.tolist(), *range(max(0, len(rows) - _RECENT), len(rows))})
    calls = []
    for site, seq, done, unknown, time_ns in rows.take(wanted).tolist():
        e, finished = dump.entries[site], None if unknown else done
        arguments = e.peer, e.inputs, e.outputs, e.dtype
        calls.append(DumpedCall(e.group, e.op, seq or None, *arguments, e.stack, finished, time_ns or None))
    used = {entry.group for entry in dump.entries}
    of_row = np.array([entry.group for entry in dump.entries] or [""]).take(rows["site"])
    groups = []
    for name in sorted(used | dump.members.keys() | {"0"}):
        own = rows.compress((of_row == name) & (rows["seq"] > 0)) if name in used else rows[:0]
        pending = own["seq"][~own["finished"]]
        never_used = dump.whole and not dump.wrapped and name not in used
        reached = int(own["seq"].max(initial=0)) if len(own) or never_used else None
        finished_up_to = int(pending.min()) - 1 if len(pending) else reached
        role = None if dump.roles.get(name) in ("", "undefined", "default_pg") else dump.roles.get(name)
        ranks = dump.members.get(name) or members[name]
        groups.append(DumpedGroup(name, role, ranks, reached, finished_up_to, counts.get(name)))
    return DumpSummary(
        process="",
        file=dump.file,
        rank=dump.rank,
        job=store,
        backend=dump.backend,
        size=len(members["0"]),
        groups=tuple(groups),
        calls=tuple(calls),
        hides_messages=dump.sends or any(call.finished is None and call.peer is not None for call in calls),
    )
