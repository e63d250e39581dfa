"""Which ranks a log is known to cover, so that their silence means something."""

from __future__ import annotations

from collections.abc import Hashable

from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.model.log_events import Reaped, Signalled, Topic


def covered(hearing: Hearing) -> set[int]:
    """Ranks whose end a launcher accounts for. torchrun numbers a node's workers without holes."""
    ranks = {said.rank for said in hearing.of(Reaped) if said.rank is not None}
    pids: dict[Hashable, set[int | None]] = {}
    for said in (*hearing.of(Reaped), *hearing.of(Signalled)):
        pids.setdefault((said.file, said.process), set()).add(said.pid)
    nodes: dict[Hashable, set[int]] = {}
    for said in hearing.of(Reaped):
        if said.rank is not None and said.local_rank is not None and said.rank >= said.local_rank:
            nodes.setdefault((said.file, said.process), set()).add(said.rank - said.local_rank)
            ranks.update(range(said.rank - said.local_rank, said.rank))
    failed = {(said.file, said.process) for said in hearing.of(Reaped) if said.launcher == "torchrun"}
    if not nodes and len(failed) == 1 and hearing.size == len(pids[min(failed)] - {None}):
        nodes[min(failed)] = {0}  # its summary is cut off, but it had the whole world
    for launcher, bases in nodes.items():
        if len(bases) == 1:
            ranks.update(range(min(bases), min(bases) + len(pids[launcher] - {None})))
    if hearing.size and (hearing.of(Reaped) or hearing.remarks(Topic.CANCELLED)):
        ranks |= hearing.ranks  # they spoke earlier, and the log goes on to the job's end
    return ranks


def unheard(hearing: Hearing) -> set[int]:
    """Ranks that exist, and of which no wait is known."""
    return set(range(hearing.size or max(hearing.ranks | covered(hearing), default=-1) + 1)) - hearing.victims
