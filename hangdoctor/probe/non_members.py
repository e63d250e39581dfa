"""Folds the facts about groups that a process makes without being a member into one fact for each run of them.

In Megatron or a DeviceMesh every rank calls `new_group` for every group, so these are nearly all that a large job
makes. Each is a pattern, which is a call with its stack and the offsets of its members, and a first rank.
"""

from __future__ import annotations

import re
import zlib
from array import array
from typing import Any, Dict, Iterator, List, Sequence

Fact = Dict[str, Any]
MOST_IN_A_RUN = 8192
_BARE_OPENED = {"at", "time_ns", "thread", "type", "group"}
_COUNTED = re.compile("0|[1-9][0-9]{0,8}")  # torch names groups by counting them
_LONGEST_PAUSE = 1 << 16  # in ids, between two creations of a run


def folded(facts: Sequence[Fact]) -> Iterator[Fact]:
    """The same facts in their order. A creation that has failed, or has not ended among these, stays as it is."""
    openings: List[Fact] = []
    ended: Fact = {}
    position = 0
    while position < len(facts):
        fact, length = facts[position], _creation_length(facts, position)
        if length == 3:
            fact = {**fact, "name": int(facts[position + 1]["name"])}
        if openings and not (length and continues(openings, fact)):
            yield run(openings, ended)
            openings = []
        if length:
            openings.append(fact)
            ended = facts[position + length - 1]
        else:
            yield fact
        position += length or 1
    if openings:
        yield run(openings, ended)


def continues(openings: Sequence[Fact], opening: Fact) -> bool:
    """Whether it can be the next of that run."""
    last = openings[-1]
    name = None if last.get("name") is None else last["name"] + 1
    is_next = (opening["group"], opening.get("name"), opening["thread"]) == (last["group"] + 1, name, last["thread"])
    return is_next and 0 < opening["at"] - last["at"] < _LONGEST_PAUSE and len(openings) < MOST_IN_A_RUN


def run(openings: Sequence[Fact], ended: Fact) -> Fact:
    """The fact for those creations, the last of which has ended with that `opened`. An opening holds its name."""
    fact = {name: ended[name] for name in ("at", "time_ns", "thread")}
    fact.update(type="non_member", group=openings[0]["group"], name=openings[0].get("name"))
    fact["checksum"] = openings[-1].get("checksum")
    patterns, firsts, ids = ([each[name] for each in openings] for name in ("pattern", "first", "at"))
    columns = array("i", [*patterns, *_steps(firsts, 0), *_steps(ids, ended["at"])])
    fact["creations"] = zlib.compress(columns.tobytes()).hex()
    return fact


def _steps(values: List[int], start: int) -> List[int]:
    """The steps repeat as the job's loop does, and so compress well."""
    return [value - before for before, value in zip([start, *values], values)]


def _creation_length(facts: Sequence[Fact], position: int) -> int:
    """How many facts from here on are one whole creation, or 0. torch names none that is synchronised locally."""
    opening = facts[position]
    if "pattern" not in opening or "again" in opening:
        return 0
    kinds = ("named", "opened") if "checksum" in opening else ("opened",)
    rest = facts[position + 1 : position + 1 + len(kinds)]
    is_whole = [(each["type"], each.get("group")) for each in rest] == [(kind, opening["group"]) for kind in kinds]
    is_plain = is_whole and rest[-1].keys() == _BARE_OPENED and _COUNTED.fullmatch(rest[0].get("name", "0"))
    return 1 + len(kinds) if is_plain else 0
