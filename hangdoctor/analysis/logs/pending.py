"""What each rank's Flight Recorder dump leaves unfinished, and whom that waits for.

The host runs ahead of the device, so of a rank's many unfinished calls the oldest is the one that holds it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hangdoctor.analysis.knowledge import agreement, backends
from hangdoctor.analysis.logs.context import group_name
from hangdoctor.model.diagnosis import GroupRef, Label
from hangdoctor.model.dump_summary import DumpedCall, DumpedGroup, DumpSummary
from hangdoctor.model.grouping import group_by
from hangdoctor.model.ops import RECV, SEND

PARTIAL = (*agreement.ROOTED, "coalesced")  # some ranks can finish these without the others
MOST_FAILED = 8  # more "finished" calls that a member never entered mean dumps of different moments
GroupKey = tuple[str, int, int]  # name, first member and size: disjoint groups can share a name


@dataclass(frozen=True, slots=True)
class PendingCall:
    """One rank's unfinished call."""

    rank: int
    call: DumpedCall
    group: DumpedGroup

    @property
    def peer(self) -> int | None:
        peer = self.call.peer
        return self.group.ranks[peer] if peer is not None and peer < len(self.group.ranks) else None

    @property
    def sync_point(self) -> tuple[object, ...]:
        """Equal for the calls that complete each other."""
        if self.call.op in (SEND, RECV):
            return (key(self.group), *((self.rank, self.peer) if self.call.op == SEND else (self.peer, self.rank)))
        return key(self.group), self.call.seq

    @property
    def needs(self) -> tuple[int, ...]:
        if self.call.op in (SEND, RECV):
            return () if self.peer is None else (self.peer,)
        return self.group.ranks if self.call.seq is not None else ()

    @property
    def text(self) -> str:
        call = self.call
        if call.op in (SEND, RECV):
            return f"{call.op} {'to' if call.op == SEND else 'from'} rank {self.peer}"
        sized = call.op not in ("all_to_all", "gather", "scatter") and call.inputs and len(call.inputs) == 1
        return f"{call.op} {call.dtype or ''}{list(call.inputs[0])}" if sized and call.inputs else call.op

    @property
    def where(self) -> str:
        name = group_name(self.group.name, self.group.role)
        return f"at call {self.call.seq} of {name}" if self.call.seq else f"on {name}"


def key(group: DumpedGroup) -> GroupKey:
    return group.name, group.ranks[0], len(group.ranks)


class PendingCalls:
    def __init__(self, dumps: Iterable[DumpSummary]) -> None:
        self.dumps = {dump.rank: dump for dump in dumps if dump.rank is not None}
        self.views: dict[GroupKey, dict[int, DumpedGroup]] = {}
        for rank, dump in self.dumps.items():
            for group in dump.groups:
                self.views.setdefault(key(group), {})[rank] = group
        self._filled = {
            name: min((view.reached for view in views.values() if view.reached is not None), default=None)
            for name, views in self.views.items()
        }
        self.open = {rank: list(self._open(rank, dump)) for rank, dump in self.dumps.items()}

    @property
    def without_dump(self) -> set[int]:
        return set(range(max(dump.size for dump in self.dumps.values()))) - self.dumps.keys()

    def on_device(self, rank: int) -> bool:
        return backends.by_name(self.dumps[rank].backend).queued

    def _open(self, rank: int, dump: DumpSummary) -> Iterator[PendingCall]:
        """A call that a member never entered has not finished, whatever its state says: it failed."""
        groups = {group.name: group for group in dump.groups}
        for call in dump.calls:
            group = groups[call.group]
            filled = self._filled[key(group)]
            needs_all = call.op not in PARTIAL or not self.on_device(rank)
            lacks_a_member = needs_all and call.seq is not None and filled is not None and call.seq > filled
            if call.finished is False or lacks_a_member:
                yield PendingCall(rank, call, group)

    @cached_property
    def skewed(self) -> bool:
        """Whether the dumps were taken at different moments of a job that still moved."""
        for name, views in self.views.items():
            filled, ends = self._filled[name], {view.finished for view in views.values()} - {None}
            calm = not any(each.call.finished is False for rank in views for each in self.open[rank])
            beyond = [end - filled for end in ends if end is not None and filled is not None and end > filled]
            if calm and beyond and (max(beyond) > MOST_FAILED or len(beyond) > 1):
                return True
        return False

    @cached_property
    def sync_points(self) -> dict[tuple[object, ...], list[PendingCall]]:
        """All unfinished calls by their sync point. Those that are some rank's oldest come first."""
        found: dict[tuple[object, ...], list[PendingCall]] = {head.sync_point: [] for head in self.heads}
        for calls in self.open.values():
            for each in {each.sync_point: each for each in reversed(calls)}.values():
                found.setdefault(each.sync_point, []).append(each)
        return found

    @cached_property
    def heads(self) -> list[PendingCall]:
        """Each rank's oldest."""
        return [calls[0] for calls in self.open.values() if calls]

    def finishers(self, each: PendingCall) -> list[int]:
        """The members that have finished this collective."""
        seq, views, filled = each.call.seq, self.views[key(each.group)], self._filled[key(each.group)]
        if seq is None or (filled is not None and seq > filled):
            return []
        ends = {rank: view.counted if view.finished is None else view.finished for rank, view in views.items()}
        return [rank for rank, end in ends.items() if end is not None and end >= seq]

    def absent(self, together: list[PendingCall]) -> list[int]:
        """The members that these calls of one sync point still need, and that have not enqueued their part."""
        there = {each.rank for each in together} | set(self.finishers(together[0]))
        seq, views = together[0].call.seq, self.views[key(together[0].group)]
        entered = {rank for rank, view in views.items() if seq is not None and (view.reached or 0) >= seq}
        return [rank for rank in together[0].needs if rank not in there and rank not in entered]


def labels(calls: Iterable[PendingCall]) -> list[Label]:
    alike = group_by(calls, lambda each: (each.sync_point, each.text, each.call.stack))
    return [
        Label(
            tuple(sorted(each.rank for each in same)),
            same[0].text,
            same[0].call.op,
            GroupRef(same[0].group.name, same[0].group.ranks, same[0].group.role),
            same[0].call.seq,
            same[0].call.stack,
        )
        for same in alike.values()
    ]
