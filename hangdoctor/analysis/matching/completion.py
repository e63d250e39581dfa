"""Whether a call has run to its end: done, pending or unknown. Nothing else in the analysis decides that.

A backend such as NCCL returns before its calls have run, so each answer needs evidence. In order of trust: a wait that
blocks the host has returned; the host has synchronised with the GPU or got past a stop for the call; the group was
destroyed or the process ended well; the Flight Recorder's entries.
"""

from __future__ import annotations

import numpy as np

from hangdoctor.analysis.matching.completion_reports import Completion, CompletionSnapshot
from hangdoctor.analysis.matching.history import MESSAGE, State
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.model import facts
from hangdoctor.model.evidence import CallFlag
from hangdoctor.model.ops import BARRIERS

MOST_OPEN_CALLS = 4096  # a device's launch queue is shorter, so older calls have run
_KNOWN_DONE = (State.COMPLETED | State.OUTWAITED).value


def of(call: Call) -> Completion:
    process = call.process
    if call.state & _KNOWN_DONE or _returned_after_blocking(call):
        return Completion.DONE
    if not call.rules.queued or call.flags & CallFlag.CAPTURED:
        return Completion.UNKNOWN
    if not call.returned:
        return Completion.PENDING
    if call.id <= process.completions.synchronized.get(call.signature.device, 0) or _was_drained(call):
        return Completion.DONE
    group = call.signature.group
    state = _snapshot(process, group).of(call.id) if group in process.completions.by_group else Completion.UNKNOWN
    return Completion.UNKNOWN if state is Completion.PENDING and not _still_holds(process, group) else state


def is_done(call: Call) -> bool:
    return of(call) is Completion.DONE


def is_pending(call: Call) -> bool:
    return of(call) is Completion.PENDING


def got_past(call: Call) -> bool:
    """Whether the call has not held its rank up, although its end may be unknown."""
    process = call.process
    finished = process.exiting is not None and process.crash is None
    later = process.history.waited_after(call.id)
    return is_done(call) or finished or (not call.rules.queued and not call.wait_id and bool(later.any()))


def open_calls(process: Process) -> list[Call]:
    """The calls on a backend that queues which are not known to be done, oldest first."""
    history = process.history
    captured = history["flags"] & CallFlag.CAPTURED.value != 0
    rows = np.flatnonzero((history["id"] > _all_done_up_to(process)) & ~history.having(_KNOWN_DONE) & ~captured)
    stopped_for = [call for stops in process.streams.newest_stops.values() for call in stops]
    older = rows[:-MOST_OPEN_CALLS]
    calls = process.calls(np.concatenate((older[np.isin(history["id"][older], stopped_for)], rows[-MOST_OPEN_CALLS:])))
    return [call for call in calls if call.rules.queued and of(call) is not Completion.DONE]


def oldest_pending(process: Process) -> list[Call]:
    """The first call of each run of calls that the backend reports as pending. It is cheap enough for every tick."""
    groups = [group for group in process.completions.by_group if _still_holds(process, group)]
    runs = (run for group in groups for run in _snapshot(process, group).runs)
    calls = (process.call(first) for state, first, _ in runs if state is Completion.PENDING)
    return [call for call in calls if call and is_pending(call)]


def _all_done_up_to(process: Process) -> int:
    """The id up to which all calls are known to be done, which spares a look at each of them."""
    newest = process.completions.newest
    if newest is None or newest.reason is not None:
        return 0
    return min([newest.issued, *(run[1] - 1 for group, _ in newest.groups for run in _snapshot(process, group).runs)])


def _still_holds(process: Process, group: int) -> bool:
    """Whether the group's last report still counts: no later call, report or orderly exit has outdated it."""
    report, exiting = process.completions.by_group[group], process.exiting
    if isinstance(report, facts.CompletionStatus) and report is not process.completions.newest:
        return False
    ended_by_choice = exiting is not None and process.crash is None and exiting.at > report.at
    return report.at >= process.completions.newest_queued and not ended_by_choice


def _snapshot(process: Process, group: int) -> CompletionSnapshot:
    if group not in process.completions.snapshots:
        report = process.completions.by_group[group]
        if isinstance(report, facts.Counters):
            process.completions.snapshots[group] = _from_counters(process, report)
        else:
            runs = dict(report.groups)[group]
            timed = ((state, _made(process, group, first), _made(process, group, last)) for state, first, last in runs)
            in_ids = tuple((Completion(state), first, last) for state, first, last in timed)
            process.completions.snapshots[group] = CompletionSnapshot(report.at, report.issued, in_ids)
    return process.completions.snapshots[group]


def _made(process: Process, group: int, created_ns: int) -> int:
    """The call that made an entry: the group's last one before it, by the clock that both use; 0 if lost."""
    history = process.history
    for row in np.flatnonzero(history["entered_ns"] <= created_ns)[::-1][:MOST_OPEN_CALLS].tolist():
        if history.site_table[history["site"][row]].signature.group == group and (call := process.call_at(row)):
            if call.rules.queued:
                return call.id
    return 0


def _from_counters(process: Process, counters: facts.Counters) -> CompletionSnapshot:
    """With messages or batches the counters mix two sequences, and say nothing."""
    own = process.calls_before(counters.at + 1, MOST_OPEN_CALLS)
    covered = [call for call in own if call.signature.group == counters.group and call.rules.queued]
    covered = [call for call in covered if call.returned and not call.flags & CallFlag.CAPTURED]
    pending = counters.enqueued - max(counters.completed, 0)
    has_several_fifos = any(call.sequence == MESSAGE or call.batched for call in covered)
    if not covered or not counters.exact or has_several_fifos or not 0 <= pending <= len(covered):
        return CompletionSnapshot(counters.at, 0)
    runs = ((Completion.PENDING, covered[-pending].id, covered[-1].id),) if pending else ()
    return CompletionSnapshot(counters.at, covered[-1].id, runs)


def _returned_after_blocking(call: Call) -> bool:
    if call.signature.op not in BARRIERS or not call.rules.queued:
        return bool(call.state & State.WAITED) and call.rules.wait_blocks_host
    return call.waited and not call.flags & CallFlag.CAPTURED


def _was_drained(call: Call) -> bool:
    """Destroying a group waits for its work, and a process that ends well has none left that matters."""
    process, membership = call.process, call.membership
    if process.crash is not None or process.failed_waits:
        return False
    closed = any(
        each and each.closed and not each.closed_in_error for each in (membership, membership.world_membership)
    )
    return closed or (process.gone and process.exiting is not None and not process.exiting.code)
