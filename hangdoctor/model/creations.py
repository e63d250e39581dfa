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


@lru_cache(maxsize=256)
def columns(creations: bytes) -> tuple[Table, Table, Table]:
    """Each creation's pattern, its first member, and its id less that of the fact. Raises if they make no sense."""
    patterns, firsts, ids = np.frombuffer(zlib.decompressobj().decompress(creations, MOST_BYTES), "<i4").reshape(3, -1)
    return patterns, firsts.cumsum(), ids.cumsum()


def members(run: facts.NonMemberCreations) -> Iterator[tuple[int, ...]]:
    offsets = {number: pattern.ranks or () for number, pattern, _ in run.patterns}
    patterns, firsts, _ = columns(run.creations)
    return map(_shifted, map(offsets.__getitem__, patterns.tolist()), firsts.tolist())


def opening(run: facts.NonMemberCreations, number: int) -> facts.GroupOpening:
    """Of its creation with that number, from 0. It has the time of the whole run."""
    wanted, first, at = (int(column[number]) for column in columns(run.creations))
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
