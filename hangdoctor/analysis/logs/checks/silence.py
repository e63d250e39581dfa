"""All ranks but one time out, and the log is known to cover the one that prints nothing."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge import backends
from hangdoctor.analysis.knowledge.advice import WHERE_IT_IS
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.analysis.logs.coverage import covered, without_symptoms
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.log_events import (
    GroupProgress,
    MessageKind,
    PrintedException,
    StacksDumped,
    TextRead,
    TimedOut,
    WorkerEnded,
    WorkerSignalled,
)

_CALM_LINES = 3  # a log that starts with fewer may have lost the silent rank's lines with its head
_TIME_TO_REPORT_S = 3


def find(context: LogContext) -> Iterator[Finding]:
    silent = without_symptoms(context)
    if len(silent) != 1 or not context.timed_out_calls or not silent <= covered(context):
        return
    rank = min(silent)
    if _may_have_reported(context, rank) or not _would_have_reported(context, rank):
        return
    wait = context.timed_out_calls[0]
    call = f"`{wait.op}`" if wait.op else "a call"
    position = "" if wait.event.seq is None else f" at call {wait.event.seq} of {wait.group_text('their group')}"
    roots = {event.rank for event in context.events_of(WorkerEnded) if event.first} - {None, rank}
    all_ends = (*context.events_of(WorkerEnded), *context.events_of(WorkerSignalled))
    ends = [event for event in all_ends if event.rank in (rank, None)]
    yield context.finding(
        Kind.MISSING_CALL,
        f"rank {rank} is the only one that never reports a wait, while the others time out in {call}{position}",
        WHERE_IT_IS,
        on=[wait.event, *[event for event in ends if isinstance(event, WorkerSignalled) or event.rank == rank][:1]],
        culprits=[rank],
        calls=[Label((rank,), "silent to the end"), *context.wait_labels()],
        details=[
            "this rests on its silence: a rank that was ended just before its own timeout looks the same",
            "the launcher's `Root Cause` is only the first process that it saw die" if roots else "",
        ],
    )


def _may_have_reported(context: LogContext, rank: int) -> bool:
    if context.messages(MessageKind.FOLDED, MessageKind.HEARTBEAT_LOST):
        return True
    known = {(event.rank, getattr(event, "seq", None)) for event in context.events_of(TimedOut)}
    for event in context.symptoms:  # a wait without a rank could be this rank's, unless it repeats another's
        group_rank = getattr(event, "group_rank", None)
        echo = group_rank is not None and (group_rank, getattr(event, "seq", None)) in known
        if event.rank is None and not echo and (isinstance(event, TimedOut) or event.stack or not context.victims):
            return True
    if any(error.rank is None and error.known for error in context.events_of(PrintedException)):
        return True
    own = (*context.events_of(PrintedException), *context.events_of(StacksDumped), *context.events_of(DumpSummary))
    pending = (event for event in context.events_of(GroupProgress) if event.enqueued != event.completed)
    died = (event for event in context.events_of(WorkerEnded) if event.signal not in ("SIGTERM", "SIGKILL"))
    return any(event.rank == rank for event in (*own, *context.messages(MessageKind.DAMAGED), *pending, *died))


def _would_have_reported(context: LogContext, rank: int) -> bool:
    """Whether its timeout would be in the log, had it waited too.

    It would not if the launcher ended the rank before that timeout, or if the log's start was cut off.
    """
    files = {event.file for event in context.symptoms}
    whole = all(read.calm_lines >= _CALM_LINES for read in context.events_of(TextRead) if read.file in files)
    signalled = [event for event in context.events_of(WorkerSignalled) if event.rank in (rank, None)]
    timeouts = [wait.event.clock_s for wait in context.timed_out_calls if wait.event.clock_s is not None]
    ends = [event.clock_s for event in signalled if event.clock_s is not None]
    had_time = bool(timeouts and ends) and min(ends) - min(timeouts) >= _TIME_TO_REPORT_S
    if not whole:
        return had_time and len({event.pid for event in context.events_of(WorkerSignalled)}) == 1
    # Gloo closes its connections at a timeout, which wakes every rank that waits.
    woken = not backends.by_name(context.timed_out_calls[0].event.backend).queued
    undated = not (timeouts and ends)
    return had_time or woken or (undated and len(context.victims) > 1)
