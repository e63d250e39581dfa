"""Whether a call has run to its end: done, pending or unknown. Nothing else in the analysis decides that.

A backend such as NCCL returns before its calls have run, so each answer needs evidence. In order of trust: a wait that
blocks the host has returned; the host has synchronised with the GPU; the group was destroyed or the process ended
well; the Flight Recorder's entries.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

import numpy as np

from hangdoctor.analysis.matching.history import MESSAGE, State
from hangdoctor.model import facts
from hangdoctor.model.evidence import CallFlag
from hangdoctor.model.ops import BARRIERS

if TYPE_CHECKING:
    from hangdoctor.analysis.matching.process import Call, Process

MOST_OPEN_CALLS = 4096  # a device's launch queue is shorter, so older calls have run


class Completion(Enum):
    DONE = "done"
    PENDING = "pending"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Reading:
    """What the backend said of one group at one moment, in the ids of our calls."""

    at: int
    issued: int  # the calls up to this one are done, apart from those in `runs`
    runs: tuple[tuple[Completion, int, int], ...] = ()  # with the first and the last call

    def of(self, call: int) -> Completion:
        unlisted = Completion.DONE if call <= self.issued else Completion.UNKNOWN
        return next((state for state, first, last in self.runs if first <= call <= last), unlisted)


class Completions:
    """The evidence on one process's calls."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.synchronized: dict[str | None, int] = {}  # by device: the newest call that a synchronisation covers
        self.newest_queued = 0
        self.reason: str | None = None  # why the backend cannot be asked
        self._reports: dict[int, facts.Queues | facts.Counters] = {}  # the latest of each group
        self._newest: facts.Queues | None = None
        self._readings: dict[int, Reading] = {}

    def take(self, fact: facts.Queues | facts.Counters) -> bool:
        """Returns whether it shows that something has completed."""
        self._readings.clear()
        if isinstance(fact, facts.Counters):
            earlier = self._reports.get(fact.group)
            highest = earlier.completed if isinstance(earlier, facts.Counters) else -1
            if fact.enqueued >= 0 and fact.completed >= highest:
                self._reports[fact.group] = fact
            return fact.completed > highest
        before, self._newest, self.reason = self._newest, fact, fact.reason
        self._reports.update({group: fact for group, _ in fact.groups})
        return before is not None and bool(fact.groups) and not _oldest(before) <= _oldest(fact)

    def calls_added(self) -> None:
        self._readings.clear()

    def of(self, call: Call) -> Completion:
        if call.state & State.COMPLETED or _returned_after_blocking(call):
            return Completion.DONE
        if not call.rules.queued or call.flags & CallFlag.CAPTURED:
            return Completion.UNKNOWN
        if not call.returned:
            return Completion.PENDING
        if call.id <= self.synchronized.get(call.signature.device, 0) or _was_drained(call):
            return Completion.DONE
        group = call.signature.group
        state = self._reading(group).of(call.id) if group in self._reports else Completion.UNKNOWN
        return Completion.UNKNOWN if state is Completion.PENDING and not self._still_holds(group) else state

    def open_calls(self) -> list[Call]:
        """The calls on a backend that queues which are not known to be done, oldest first."""
        history = self.process.history
        captured = history["flags"] & CallFlag.CAPTURED.value != 0
        rows = np.flatnonzero((history["id"] > self._all_done_up_to()) & ~history.having(State.COMPLETED) & ~captured)
        calls = self.process.calls(rows[-MOST_OPEN_CALLS:])
        return [call for call in calls if call.rules.queued and self.of(call) is not Completion.DONE]

    def oldest_pending(self) -> list[Call]:
        """By the backend's word: the first call of each run of pending ones. It is cheap enough for every tick."""
        runs = (run for group in self._reports if self._still_holds(group) for run in self._reading(group).runs)
        calls = (self.process.call(first) for state, first, _ in runs if state is Completion.PENDING)
        return [call for call in calls if call and self.of(call) is Completion.PENDING]

    def _all_done_up_to(self) -> int:
        """It spares a look at each of the older calls."""
        newest = self._newest
        if newest is None or newest.reason is not None:
            return 0
        return min([newest.issued, *(run[1] - 1 for group, _ in newest.groups for run in self._reading(group).runs)])

    def _still_holds(self, group: int) -> bool:
        """What was pending stays so until the process moves on, or stops saying so."""
        report, exiting = self._reports[group], self.process.exiting
        if isinstance(report, facts.Queues) and report is not self._newest:
            return False
        ended_by_choice = exiting is not None and self.process.crash is None and exiting.at > report.at
        return report.at >= self.newest_queued and not ended_by_choice

    def _reading(self, group: int) -> Reading:
        if group not in self._readings:
            report = self._reports[group]
            if isinstance(report, facts.Counters):
                self._readings[group] = self._from_counters(report)
            else:
                runs = dict(report.groups)[group]
                timed = ((state, self._made(group, first), self._made(group, last)) for state, first, last in runs)
                in_ids = tuple((Completion(state), first, last) for state, first, last in timed)
                self._readings[group] = Reading(report.at, report.issued, in_ids)
        return self._readings[group]

    def _made(self, group: int, created_ns: int) -> int:
        """The call that made an entry: the group's last one before it, by the clock that both use; 0 if lost."""
        history = self.process.history
        for row in np.flatnonzero(history["entered_ns"] <= created_ns)[::-1][:MOST_OPEN_CALLS].tolist():
            if history["site"][row].signature.group == group and (call := self.process.call_at(row)):
                if call.rules.queued:
                    return call.id
        return 0

    def _from_counters(self, counters: facts.Counters) -> Reading:
        """With messages or batches the counters mix two sequences, and say nothing."""
        own = self.process.calls_before(counters.at + 1, MOST_OPEN_CALLS)
        covered = [call for call in own if call.signature.group == counters.group and call.rules.queued]
        covered = [call for call in covered if call.returned and not call.flags & CallFlag.CAPTURED]
        pending = counters.enqueued - max(counters.completed, 0)
        mixed = any(call.channel == MESSAGE or call.flags & CallFlag.BATCHED for call in covered)
        if not covered or not counters.exact or mixed or not 0 <= pending <= len(covered):
            return Reading(counters.at, 0)
        runs = ((Completion.PENDING, covered[-pending].id, covered[-1].id),) if pending else ()
        return Reading(counters.at, covered[-1].id, runs)


def _oldest(report: facts.Queues) -> set[tuple[int, int]]:
    return {(group, first) for group, runs in report.groups for state, first, _ in runs if state == "pending"}


def _returned_after_blocking(call: Call) -> bool:
    if call.signature.op not in BARRIERS or not call.rules.queued:
        return bool(call.state & State.WAITED) and call.rules.wait_blocks_host
    return call.waited and not call.flags & CallFlag.CAPTURED


def _was_drained(call: Call) -> bool:
    """Destroying a group waits for its work, and a process that ends well has none left that matters."""
    process, membership = call.process, call.membership
    if process.crash is not None or process.failed_waits:
        return False
    closed = any(each and each.closed and not each.closed_in_error for each in (membership, membership.home))
    return closed or (process.gone and process.exiting is not None and not process.exiting.code)
