"""All ranks time out but one, one node or a few, and the log is known to cover those that print nothing."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge import backends, exceptions
from hangdoctor.analysis.knowledge.advice import WHERE_IT_IS
from hangdoctor.analysis.logs import counters
from hangdoctor.analysis.logs.context import LogContext, TimedOutCall
from hangdoctor.analysis.logs.coverage import TIME_TO_REPORT_S, goes_on_s, may_be_filtered, present, without_symptoms
from hangdoctor.analysis.logs.pending import PendingCalls
from hangdoctor.analysis.logs.positions import needs
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.log_events import (
    GroupProgress,
    LogEvent,
    MessageKind,
    PrintedException,
    StacksDumped,
    TextRead,
    TimedOut,
    WorkerEnded,
    WorkerSignalled,
)
from hangdoctor.model.ops import COLLECTIVES, RECV, SEND
from hangdoctor.model.ranks import doing, named

_CALM_LINES = 3  # a log that starts with fewer may have lost the silent rank's lines with its head
_LONGEST_ERROR = 100  # lines that can follow a rank's last word of its wait
_LONG_AFTER_S = 30
_FIRST_MESSAGES = 16
_END_AT_ONCE = ("mpirun", "mpiexec")  # these end all ranks as soon as one aborts
_NODE = "look at that node: `dmesg`, the scheduler's log, its disks and data; then `hangdoctor run` next time"


def find(context: LogContext) -> Iterator[Finding]:
    silent = without_symptoms(context)
    if not silent or not context.timed_out_calls:
        return
    one_node = len(silent) > 1 and _are_one_node(context, silent)
    few = silent <= present(context) and (len(silent) == 1 or _outlast(context, silent))
    if not one_node and (not few or may_be_filtered(context, silent) or _may_be_connecting(context, silent)):
        return
    # The members of another group may all be waiting as well, with a longer timeout.
    if len(silent) > 1 and not needs(context.timed_out_calls, silent, context.size or len(context.victims | silent)):
        return
    if _may_have_reported(context, silent) or not _would_have_reported(context, silent):
        return
    wait = min(context.timed_out_calls, key=lambda wait: wait.event.seq or 0)
    call = f"`{wait.op}`" if wait.op else "a call"
    position = "" if wait.event.seq is None else f" at call {wait.event.seq} of {wait.group_text('their group')}"
    elsewhere = len({(each.event.group, each.event.seq) for each in context.timed_out_calls if each.event.group}) > 1
    roots = {event.rank for event in context.events_of(WorkerEnded) if event.first} - {None, *silent}
    who = f"{named(silent)} is the only one that never reports"
    if len(silent) > 1:
        who = f"{named(silent)}, a whole node, never report" if one_node else doing(silent, "never reports")
    yield context.finding(
        Kind.MISSING_CALL,
        f"{who} a wait, while the others time out in {call}{position}{' and in other calls' * elsewhere}",
        _NODE if one_node else WHERE_IT_IS,
        on=[wait.event, *_signs_of(context, silent)[:1]],
        culprits=silent,
        waiting=context.victims | counters.also_waiting(context),
        calls=[Label(tuple(sorted(silent)), "silent to the end"), *context.wait_labels()],
        details=[
            "this rests on silence: a rank that was ended just before its own timeout looks the same",
            "the launcher's `Root Cause` is only the first process that it saw die" if roots else "",
            wait.caveat,
        ],
    )


def _signs_of(context: LogContext, silent: set[int]) -> list[LogEvent]:
    """The lines that show these ranks to be in the log."""
    answers = [answer for rank, answer in counters.answers(context).items() if rank in silent]
    ends = [event for event in context.events_of(WorkerEnded) if event.rank in silent]
    by_srun = [event for event in context.events_of(WorkerEnded) if event.launcher == "srun" and event.rank is None]
    return [*answers, *ends, *_signals(context, silent), *by_srun[-1:]]


def _signals(context: LogContext, silent: set[int]) -> list[WorkerSignalled]:
    """The launchers' signals that went to these ranks, or else all that may have."""
    signals = context.events_of(WorkerSignalled)
    return [event for event in signals if event.rank in silent] or [event for event in signals if event.rank is None]


def _are_one_node(context: LogContext, silent: set[int]) -> bool:
    """Whether they are all the ranks of a node, and its own launcher or srun accounts for it."""
    count, first = len(silent), min(silent)
    if first % count or max(silent) != first + count - 1 or count > len(context.victims):
        return False
    if any(len(node.pids) == count and node.base in (first, None) for node in context.nodes):
        return silent <= present(context)
    ends = context.events_of(WorkerEnded)
    hosts = {event.host for event in ends if event.rank in silent}
    if len(hosts) == 1 and None not in hosts and {event.rank for event in ends if event.host in hosts} == silent:
        return True
    heard = {event.host.partition(".")[0] for event in ends if event.host and event.rank in context.victims}
    files = {event.file for event in context.symptoms}
    by_srun = {event.host for event in ends if event.launcher == "srun" and event.file in files}
    sized_alike = {node.least_size for node in context.nodes} == {count}
    return sized_alike and len(heard) * count == len(context.victims) and len(by_srun - heard) == 1


def _outlast(context: LogContext, silent: set[int]) -> bool:
    """Whether they are the fewer, and long after the others' timeout in one call still have none of their own."""
    calls = {(wait.event.op, wait.event.seq) for wait in context.timed_out_calls}
    left_s = _left_s(context, silent)
    long_after = (goes_on_s(context) if left_s is None else left_s) >= _LONG_AFTER_S
    return long_after and len(calls) == 1 and calls.pop()[0] in COLLECTIVES and len(silent) <= len(context.victims)


def _may_be_connecting(context: LogContext, silent: set[int]) -> bool:
    """A rank's first message to a peer blocks its host, and no watchdog sees that wait.

    So among a job's first messages a silent rank may only be waiting, unless a dump shows that it is waited for.
    """
    early = any(
        wait.op in (SEND, RECV) and (wait.event.seq or 0) <= _FIRST_MESSAGES and _is_queued(wait)
        for wait in context.timed_out_calls
    )
    peers = {head.peer for head in PendingCalls(context.events_of(DumpSummary)).heads}
    return early and len(context.victims) > 1 and not peers & silent


def _is_queued(wait: TimedOutCall) -> bool:
    return backends.by_name(wait.event.backend).queued


def _timeouts_s(context: LogContext) -> list[int]:
    return [wait.event.clock_s for wait in context.timed_out_calls if wait.event.clock_s is not None]


def _left_s(context: LogContext, silent: set[int]) -> int | None:
    """From the first timeout until the launcher ended these ranks."""
    timeouts = _timeouts_s(context)
    ends = [event.clock_s for event in _signals(context, silent) if event.clock_s is not None]
    return min(ends) - min(timeouts) if timeouts and ends else None


def _may_have_reported(context: LogContext, silent: set[int]) -> bool:
    if context.messages(MessageKind.FOLDED, MessageKind.HEARTBEAT_LOST):
        return True
    if any(wait.event.rank is None for wait in context.timed_out_calls):
        return True
    others = (event for event in context.symptoms if not isinstance(event, TimedOut))
    if any(event.rank is None and event.stack for event in others):
        return True
    quoting = {(event.file, event.line) for event in context.events_of(TimedOut)}
    unranked = (error for error in context.events_of(PrintedException) if error.rank is None and error.known)
    if any((error.file, error.line) not in quoting and not _is_launchers(error) for error in unranked):
        return True
    own = (*context.events_of(PrintedException), *context.events_of(StacksDumped), *context.events_of(DumpSummary))
    pending = filter(counters.is_pending, context.events_of(GroupProgress))
    died = (event for event in context.events_of(WorkerEnded) if event.signal not in ("SIGTERM", "SIGKILL"))
    return any(event.rank in silent for event in (*own, *context.messages(MessageKind.DAMAGED), *pending, *died))


def _is_launchers(error: PrintedException) -> bool:
    from_agent = error.stack is not None and error.stack.passes("elastic/agent/server/api.py")
    return from_agent or exceptions.is_of_a_child(error.type)


def _would_have_reported(context: LogContext, silent: set[int]) -> bool:
    """Whether their timeouts would be in the log, had they waited too.

    They would not if the launcher ended the ranks before that, or if the log's start was cut off.
    """
    queued = _is_queued(context.timed_out_calls[0])
    timeouts, left_s = _timeouts_s(context), _left_s(context, silent)
    had_time = left_s is not None and left_s >= TIME_TO_REPORT_S
    if not _starts_in_time(context, queued):
        alone = len({event.pid for event in context.events_of(WorkerSignalled)}) == 1
        return had_time and alone
    # Gloo closes its connections at a timeout, which wakes every rank that waits.
    if had_time or not queued:
        return True
    if left_s is None:
        at_once = any(event.launcher in _END_AT_ONCE for event in context.events_of(WorkerEnded))
        return (len(context.victims) > 1 and not at_once) or goes_on_s(context) >= TIME_TO_REPORT_S
    # Ranks that wait in one call time out together, so one more had needed no longer than the others did.
    return len(context.victims) > 1 and left_s >= max(1, 2 * (max(timeouts) - min(timeouts)))


def _starts_in_time(context: LogContext, queued: bool) -> bool:
    """Whether each file starts before the trouble. That takes less where several watchdogs' first lines are there."""
    several = queued and sum(not wait.event.echo for wait in context.timed_out_calls) >= _CALM_LINES
    first_lines = {event.file: event.line or 0 for event in sorted(context.symptoms, key=lambda event: -event.at)}
    return all(
        read.calm_lines >= _CALM_LINES - several or first_lines[read.file] > _LONGEST_ERROR
        for read in context.events_of(TextRead)
        if read.file in first_lines
    )
