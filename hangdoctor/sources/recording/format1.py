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

_BARE_OPENED = re.compile(PLACE.pattern + rb'"group":(\d+),"type":"opened"\}')
_LONGEST_PAUSE = 1 << 16  # in ids, between two creations of a run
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
    position, ended, series = 0, None, None
    while position < len(payloads):
        found = _creation(payloads, position) if payloads[position].endswith(b'"opening"}') else None
        if found is None:
            yield from _run(openings, ended)
            yield payloads[position]
            position += 1
            continue
        opening, at, end = found
        if opening.pattern not in stated:
            stated.add(opening.pattern)
            yield opening.pattern_fact
        is_next = openings and opening.group == openings[-1]["group"] + 1 and at - openings[-1]["at"] < _LONGEST_PAUSE
        if not is_next or series != (end[3], opening.local_sync) or len(openings) >= non_members.MOST_IN_A_RUN:
            yield from _run(openings, ended)
        openings.append({"at": at, "group": opening.group, "pattern": opening.pattern, "first": opening.first})
        position, ended, series = position + 3 - opening.local_sync, end, (end[3], opening.local_sync)
    yield from _run(openings, ended)


def _run(openings: list[Json], ended: re.Match[bytes] | None) -> Iterator[bytes]:
    """The fact for those, if there are any. It empties the list."""
    if openings and ended:
        place = {"at": int(ended[1]), "time_ns": int(ended[2]), "thread": int(ended[3])}
        yield wire.encode(non_members.run(openings, place))
        openings.clear()


def _creation(payloads: Sequence[bytes], position: int) -> tuple[_Opening, int, re.Match[bytes]] | None:
    """If a non-member's whole creation starts here: its opening, the id of that, and its `opened`."""
    place = PLACE.match(payloads[position])
    opening = place and _opening(payloads[position][place.end() :])
    if not place or not opening or (last := position + 2 - opening.local_sync) >= len(payloads):
        return None
    if not opening.local_sync and b'],"rank":null,' not in payloads[position + 1]:  # `named`, with no rank in the group
        return None
    ended, at = _BARE_OPENED.fullmatch(payloads[last]), int(place[1])
    is_own = ended and int(ended[4]) == opening.group and 0 < int(ended[1]) - at < _LONGEST_PAUSE
    return (opening, at, ended) if ended and is_own else None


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
