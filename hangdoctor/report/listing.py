"""Recorded calls as JSON lines, or as a table with a column for each class of alike ranks."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from hangdoctor.model.diagnosis import GroupRef, WorldId
from hangdoctor.model.listing import ListedCall
from hangdoctor.model.ranks import named
from hangdoctor.model.times import length_text, time_of_day
from hangdoctor.report.escape import no_command, one_line
from hangdoctor.report.json import inert

NARROWEST_COLUMN = 24
Cell = tuple[str, str]  # the call with its arguments, which ranks are compared by, and all that is shown of it
TIMES_WIDTH = 26
Key = tuple[WorldId, GroupRef, str, bool]  # of a table: its group, the type of device, and whether it has messages


@dataclass(slots=True)
class RowTimes:
    """When the first of a row's ranks made its call, and the longest that any of them waited."""

    entered_ns: int
    utc_offset_s: int | None
    wait_s: float | None = None

    def add(self, call: ListedCall) -> None:
        self.entered_ns = min(self.entered_ns, call.entered_ns)
        if call.wait_s is not None:
            self.wait_s = max(self.wait_s or 0, call.wait_s)


def group_names(call: ListedCall) -> tuple[str | None, ...]:
    return call.group.name, call.group.role, "default" if call.group.name in ("0", None) else None


def json_line(call: ListedCall) -> str:
    frames = call.stack.outside_torch if call.stack else ()
    arguments = {**asdict(call.signature), "peer": call.peer, "root": call.root}
    arguments["async"] = arguments.pop("is_async")
    record = {
        "world": asdict(call.world),
        "rank": call.rank,
        "index": call.index,
        **arguments,
        "group": {"name": call.group.name, "ranks": call.group.ranks},
        "thread": call.thread,
        "entered_ns": call.entered_ns,
        "time": time_of_day(call.entered_ns, call.utc_offset_s).isoformat(timespec="microseconds"),
        "wait_s": None if call.wait_s is None else round(call.wait_s, 6),
        "state": call.state,
        "stack": [{"file": frame.file, "line": frame.line, "function": frame.function} for frame in frames],
    }
    return inert(json.dumps(record))


def side_by_side(calls: Iterable[ListedCall], width: int) -> Iterator[str]:
    """A table per group: its collectives by position, then its messages in each rank's order."""
    tables: dict[Key, dict[int, dict[int, Cell]]] = {}
    times: dict[Key, dict[int, RowTimes]] = {}
    for call in calls:
        is_p2p, device_type = call.signature.is_p2p, call.signature.device_type or "cpu"
        key = call.world, call.group, device_type, is_p2p
        column = tables.setdefault(key, {}).setdefault(call.rank, {})
        position = len(column) + 1 if is_p2p else call.index
        column[position] = call.text, _line(call)
        times.setdefault(key, {}).setdefault(position, RowTimes(call.entered_ns, call.utc_offset_s)).add(call)
    for number, (key, columns) in enumerate(tables.items()):
        world, group, device_type, is_p2p = key
        first = next(iter(times[key].values()))
        kind = "messages" if is_p2p else "collectives"
        title = f"{kind} of group {group.role or group.name} ({named(group.ranks or ())})"
        title += f" on {device_type}" if device_type != "cpu" else ""
        title += f", attempt {world.attempt}" if world.attempt else ""
        title += f", world {world.index}" if world.index else ""
        title += f", from {time_of_day(first.entered_ns, first.utc_offset_s):%Y-%m-%d %Z}"
        yield ("\n" if number else "") + no_command(one_line(title))
        yield from _table(columns, times[key], width, compare=not is_p2p)


def _line(call: ListedCall) -> str:
    frames = (call.stack.user or call.stack.outside_torch) if call.stack else ()
    place = f"  {os.path.basename(frames[0].file)}:{frames[0].line}" if frames else ""
    state = f"  [{call.state.replace('_', ' ')}]" if call.state not in ("returned", "waited") else ""
    return one_line(f"{call.text}{place}{state}")


def _table(
    columns: dict[int, dict[int, Cell]], times: dict[int, RowTimes], width: int, *, compare: bool
) -> Iterator[str]:
    alike: dict[tuple[tuple[int, Cell], ...], list[int]] = {}
    for rank in sorted(columns):
        alike.setdefault(tuple(columns[rank].items()), []).append(rank)
    shown = list(alike.values())[: max(2, (width - 10 - TIMES_WIDTH) // NARROWEST_COLUMN)]
    cells = [columns[ranks[0]] for ranks in shown]
    widths = [max(len(named(ranks)), *(len(text) for _, text in columns[ranks[0]].values())) + 3 for ranks in shown]

    utc_offset_s = next(iter(times.values())).utc_offset_s

    def line(mark: str, position: object, time: str, wait: str, texts: Iterable[str]) -> str:
        return (f"{mark}{position:>7}  {time:12} {wait:>10}   " + "".join(map(str.ljust, texts, widths))).rstrip()

    yield line(" ", "call", "time", "max wait", map(named, shown))
    for position in sorted({position for each in cells for position in each}):
        calls, texts = zip(*(each.get(position, ("", "")) for each in cells), strict=True)
        row = times[position]
        time = f"{time_of_day(row.entered_ns, utc_offset_s):%H:%M:%S.%f}"[:-3]
        wait = "" if row.wait_s is None else length_text(row.wait_s)
        yield line(">" if compare and len(set(calls)) > 1 else " ", position, time, wait, texts)
    if hidden := [rank for ranks in list(alike.values())[len(shown) :] for rank in ranks]:
        yield f"  {named(hidden)} differ again; pick them with --rank"
