"""Recorded calls as JSON lines, or as a table with a column for each class of alike ranks."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from hangdoctor.model.listing import ListedCall
from hangdoctor.model.ranks import named
from hangdoctor.report.json import inert
from hangdoctor.report.plain import no_command, one_line

NARROWEST_COLUMN = 24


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
        "state": call.state,
        "stack": [{"file": frame.file, "line": frame.line, "function": frame.function} for frame in frames],
    }
    return inert(json.dumps(record))


def side_by_side(calls: Iterable[ListedCall], width: int) -> Iterator[str]:
    """A table per group: its collectives by position, then its messages in each rank's order."""
    tables: dict[tuple[object, str], dict[int, dict[int, str]]] = {}
    for call in calls:
        kind = "messages" if call.signature.is_p2p else "collectives"
        title = f"{kind} of group {call.group.role or call.group.name} ({named(call.group.ranks or ())})"
        title += f" on {call.signature.device_type}" if call.signature.device_type not in ("cpu", None) else ""
        title += f", attempt {call.world.attempt}" * bool(call.world.attempt)
        title += f", world {call.world.index}" * bool(call.world.index)
        column = tables.setdefault((call.world, title), {}).setdefault(call.rank, {})
        column[len(column) + 1 if call.signature.is_p2p else call.index] = _cell(call)
    for number, ((_, title), columns) in enumerate(tables.items()):
        yield "\n" * bool(number) + no_command(one_line(title))
        yield from _table(columns, width, compare=title.startswith("collectives"))


def _cell(call: ListedCall) -> str:
    frames = (call.stack.user or call.stack.outside_torch) if call.stack else ()
    place = f"  {os.path.basename(frames[0].file)}:{frames[0].line}" if frames else ""
    state = f"  [{call.state.replace('_', ' ')}]" if call.state not in ("returned", "waited") else ""
    return one_line(f"{call.text}{place}{state}")


def _table(columns: dict[int, dict[int, str]], width: int, *, compare: bool) -> Iterator[str]:
    alike: dict[tuple[tuple[int, str], ...], list[int]] = {}
    for rank in sorted(columns):
        alike.setdefault(tuple(columns[rank].items()), []).append(rank)
    shown = list(alike.values())[: max(2, (width - 10) // NARROWEST_COLUMN)]
    cells = [columns[ranks[0]] for ranks in shown]
    widths = [max(len(named(ranks)), *map(len, each.values())) + 3 for ranks, each in zip(shown, cells, strict=True)]

    def line(mark: str, position: object, texts: Iterable[str]) -> str:
        return (f"{mark}{position:>7}  " + "".join(map(str.ljust, texts, widths))).rstrip()

    yield line(" ", "call", map(named, shown))
    for position in sorted({position for each in cells for position in each}):
        texts = [each.get(position, "") for each in cells]
        differs = compare and len({text.partition("  ")[0] for text in texts}) > 1
        yield line(">" if differs else " ", position, texts)
    if hidden := [rank for ranks in list(alike.values())[len(shown) :] for rank in ranks]:
        yield f"  {named(hidden)} differ again; pick them with --rank"
