"""Which ranks a log is known to cover, so that their silence means something."""

from __future__ import annotations

from collections.abc import Hashable

from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.model.log_events import MessageKind, WorkerEnded, WorkerSignalled


def covered(context: LogContext) -> set[int]:
    """Ranks whose end a launcher accounts for. torchrun numbers a node's workers without holes."""
    ranks = {event.rank for event in context.events_of(WorkerEnded) if event.rank is not None}
    pids: dict[Hashable, set[int | None]] = {}
    for event in (*context.events_of(WorkerEnded), *context.events_of(WorkerSignalled)):
        pids.setdefault((event.file, event.process), set()).add(event.pid)
    nodes: dict[Hashable, set[int]] = {}
    for event in context.events_of(WorkerEnded):
        if event.rank is not None and event.local_rank is not None and event.rank >= event.local_rank:
            nodes.setdefault((event.file, event.process), set()).add(event.rank - event.local_rank)
            ranks.update(range(event.rank - event.local_rank, event.rank))
    failed = {(event.file, event.process) for event in context.events_of(WorkerEnded) if event.launcher == "torchrun"}
    if not nodes and len(failed) == 1 and context.size == len(pids[min(failed)] - {None}):
        nodes[min(failed)] = {0}  # its summary is cut off, but it had the whole world
    for launcher, bases in nodes.items():
        if len(bases) == 1:
            ranks.update(range(min(bases), min(bases) + len(pids[launcher] - {None})))
    if context.size and (context.events_of(WorkerEnded) or context.messages(MessageKind.CANCELLED)):
        ranks |= context.ranks  # they printed something earlier, and the log goes on to the job's end
    return ranks


def without_symptoms(context: LogContext) -> set[int]:
    """Ranks that exist, and of which no wait is known."""
    return set(range(context.size or max(context.ranks | covered(context), default=-1) + 1)) - context.victims
