"""Joins the processes' parts of each NCCL communicator. Pointers differ between processes, so they play no part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.model.log_events import Communicator, MessageKind


def joined(context: LogContext) -> list[list[Communicator]]:
    """Only communicators whose parts fit together: no more than its size, and each group rank once."""
    keys: dict[Hashable, int] = {}  # of each part, the number of its communicator
    numbers: dict[Hashable, int] = {}
    repeats: Counter[Hashable] = Counter()
    parts: dict[Hashable, list[Communicator]] = {}
    processes = len({(comm.host, comm.pid) for comm in context.events_of(Communicator)})
    for comm in sorted(context.events_of(Communicator), key=lambda comm: comm.at):
        if comm.comm_id is None and (comm.size or 0) < processes:
            continue  # without an id, nothing tells two subgroups of one size apart
        name = (comm.size, comm.comm_id, keys.get((comm.file, comm.parent)))
        repeats[comm.host, comm.pid, name] += 1
        key = keys[comm.file, comm.at] = numbers.setdefault((name, repeats[comm.host, comm.pid, name]), len(numbers))
        parts.setdefault(key, []).append(comm)
    return [members for members in parts.values() if _fit(members)]


def _fit(members: list[Communicator]) -> bool:
    group_ranks = [comm.group_rank for comm in members if comm.group_rank is not None]
    return 1 < len(members) <= (members[0].size or 0) and len(set(group_ranks)) == len(group_ranks)


def lines_lost(context: LogContext) -> bool:
    """Whether counting COLL lines can mislead."""
    damaged = any(each.values == ("call",) for each in context.messages(MessageKind.DAMAGED))
    return damaged or bool(context.messages(MessageKind.FOLDED))
