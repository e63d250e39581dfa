"""Keeps what a process's backend last reported of its queued calls. `completion` draws the conclusions."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from hangdoctor.model import facts


class Completion(Enum):
    DONE = "done"
    PENDING = "pending"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class CompletionSnapshot:
    """What the backend said of one group at one moment, in the ids of our calls."""

    at: int
    done_through: int  # the calls up to this one are done, apart from those in `runs`
    runs: tuple[tuple[Completion, int, int], ...] = ()  # with the first and the last call

    def of(self, call: int) -> Completion:
        unlisted = Completion.DONE if call <= self.done_through else Completion.UNKNOWN
        return next((state for state, first, last in self.runs if first <= call <= last), unlisted)


class CompletionReports:
    def __init__(self) -> None:
        self.synchronized: dict[str | None, int] = {}  # by device: the newest call that a synchronisation covers
        self.newest_queued = 0
        self.reason: str | None = None  # why the backend cannot be asked
        self.by_group: dict[int, facts.CompletionStatus | facts.Counters] = {}  # the latest report of each
        self.newest: facts.CompletionStatus | None = None
        self.snapshots: dict[int, CompletionSnapshot] = {}  # by group; a cache that new reports and new calls clear

    def take(self, fact: facts.CompletionStatus | facts.Counters) -> bool:
        """Returns whether it shows that something has completed."""
        self.snapshots.clear()
        if isinstance(fact, facts.Counters):
            earlier = self.by_group.get(fact.group)
            highest = earlier.completed if isinstance(earlier, facts.Counters) else -1
            if fact.enqueued >= 0 and fact.completed >= highest:
                self.by_group[fact.group] = fact
            return fact.completed > highest
        before, self.newest, self.reason = self.newest, fact, fact.reason
        self.by_group.update({group: fact for group, _ in fact.groups})
        return before is not None and bool(fact.groups) and not _oldest(before) <= _oldest(fact)


def _oldest(report: facts.CompletionStatus) -> set[tuple[int, int]]:
    return {(group, first) for group, runs in report.groups for state, first, _ in runs if state == "pending"}
