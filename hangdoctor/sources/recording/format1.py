"""Brings a head of format 1 to the present format, which folds the groups that a process is no member of.

Such a head can hold thousands of facts, which all ranks write alike but for their ids and times. Each is parsed once.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from hangdoctor.probe import non_members, wire
from hangdoctor.sources.recording.facts import MALFORMED, PLACE, Json

_BARE_OPENED = re.compile(PLACE.pattern + rb'"group":(\d{1,9}),"type":"opened"\}')
_NAMED = re.compile(PLACE.pattern + rb'"group":\d+,"name":"(0|[1-9]\d{0,8})",')
_pattern_ids = itertools.count(1)


class _Opening(NamedTuple):
    group: int
    first: int
    local_sync: bool
    pattern: int
    pattern_fact: bytes


def upgraded(payloads: Sequence[bytes]) -> Iterator[bytes]:
    openings: list[Json] = []
    stated: set[int] = set()
    position, ended = 0, None
    while position < len(payloads):
        found = _creation(payloads, position) if payloads[position].endswith(b'"opening"}') else None
        if openings and ended and not (found and non_members.continues(openings, found[1])):
            yield _run(openings, ended)
            openings = []
        if found is None:
            yield payloads[position]
            position += 1
            continue
        shared, opening, ended = found
        if shared.pattern not in stated:
            stated.add(shared.pattern)
            yield shared.pattern_fact
        openings.append(opening)
        position += 3 - shared.local_sync
    if openings and ended:
        yield _run(openings, ended)


def _run(openings: list[Json], ended: re.Match[bytes]) -> bytes:
    place = {"at": int(ended[1]), "time_ns": int(ended[2]), "thread": int(ended[3])}
    return wire.encode(non_members.run(openings, place))


def _creation(payloads: Sequence[bytes], position: int) -> tuple[_Opening, Json, re.Match[bytes]] | None:
    """If a non-member's whole creation starts here: what all ranks share of it, its opening, and its `opened`."""
    place = PLACE.match(payloads[position])
    shared = place and _opening(payloads[position][place.end() :])
    if not place or not shared or (last := position + 2 - shared.local_sync) >= len(payloads):
        return None
    ended, named, at = _BARE_OPENED.fullmatch(payloads[last]), None, int(place[1])
    if not ended or int(ended[4]) != shared.group or not 0 < int(ended[1]) - at < 1 << 16:
        return None
    if not shared.local_sync:
        if b'],"rank":null,' not in payloads[position + 1] or not (named := _NAMED.match(payloads[position + 1])):
            return None
    opening = {
        "at": at,
        "thread": place[3],
        "group": shared.group,
        "pattern": shared.pattern,
        "first": shared.first,
        "name": named and int(named[4]),
    }
    return shared, opening, ended


@lru_cache(maxsize=16384)  # more than the largest head holds
def _opening(text: bytes) -> _Opening | None:
    try:
        raw = json.loads(b"{" + text)
        group, first = raw.pop("group"), raw["ranks"][0]
        if (
            raw["how"] != "new_group"
            or "again" in raw
            or {type(group), type(first)} != {int}
            or not 0 <= first < 1 << 31
        ):
            return None
        shared = wire.encode({**raw, "ranks": [rank - first for rank in raw["ranks"]], "type": "pattern"})
        return _Opening(group, first, bool(raw["local_sync"]), *_pattern(shared))
    except MALFORMED:
        return None


@lru_cache(maxsize=1024)
def _pattern(shared: bytes) -> tuple[int, bytes]:
    number = next(_pattern_ids)
    return number, b'{"id":%d,%s' % (number, shared[1:])
