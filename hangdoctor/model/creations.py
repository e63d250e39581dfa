"""Gives back the single creations that a `NonMemberCreations` fact stands for."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from hangdoctor.model import facts
from hangdoctor.model.evidence import Table

MOST_BYTES = 1 << 20


def pattern_counts(creations: bytes) -> list[tuple[int, int]]:
    """How many follow each pattern. Raises if they make no sense; otherwise nothing below will."""
    patterns = _unpacked(creations)[0]
    if patterns.tobytes() == patterns[:1].tobytes() * len(patterns):
        return [(patterns.item(0), len(patterns))]
    return list(zip(*(each.tolist() for each in np.unique(patterns, return_counts=True)), strict=True))


def _unpacked(creations: bytes) -> Table:
    try:
        return np.frombuffer(zlib.decompressobj().decompress(creations, MOST_BYTES), "<i4").reshape(3, -1)
    except zlib.error as error:
        raise ValueError("creations that cannot be unpacked") from error


@lru_cache(maxsize=256)
def _columns(creations: bytes) -> tuple[Table, Table, Table]:
    """Each creation's pattern, its first member, and its id less that of the fact."""
    patterns, firsts, ids = _unpacked(creations)
    return patterns, firsts.cumsum(), ids.cumsum()


def members(run: facts.NonMemberCreations) -> Iterator[tuple[int, ...]]:
    offsets = {number: pattern.ranks or () for number, pattern, _ in run.patterns}
    patterns, firsts, _ = _columns(run.creations)
    return map(_shifted, map(offsets.__getitem__, patterns.tolist()), firsts.tolist())


def opening(run: facts.NonMemberCreations, number: int) -> facts.GroupOpening:
    """Of its creation with that number, from 0. It has the time of the whole run."""
    wanted, first, at = (int(column[number]) for column in _columns(run.creations))
    pattern = next(each for known, each, _ in run.patterns if known == wanted)
    place = {"process": run.process, "at": run.at + at, "time_ns": run.time_ns, "thread": run.thread}
    return following(replace(pattern, group=run.group + number, **place), first)


def name_of(run: facts.NonMemberCreations, number: int) -> str | None:
    return None if run.name is None else str(run.name + number)


def following(pattern: facts.GroupOpening, first: int) -> facts.GroupOpening:
    return replace(pattern, ranks=_shifted(pattern.ranks or (), first))


def unfolded(run: facts.NonMemberCreations) -> Iterator[facts.Fact]:
    for number in range(run.count):
        made = opening(run, number)
        yield made
        process, at, time_ns, thread, group = made.process, made.at, made.time_ns, made.thread, made.group
        if (name := name_of(run, number)) is not None:
            yield facts.GroupNamed(process=process, at=at, time_ns=time_ns, thread=thread, group=group, name=name)
        yield facts.GroupOpened(process=process, at=at, time_ns=time_ns, thread=thread, group=group)


@lru_cache(maxsize=8192)
def _shifted(offsets: tuple[int, ...], first: int) -> tuple[int, ...]:
    return tuple([first + offset for offset in offsets])
