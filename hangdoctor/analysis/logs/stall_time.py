"""When a job stopped moving, where its timeouts or its dumps show that. In doubt there is no time."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta, timezone

from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.analysis.logs.pending import PendingCalls
from hangdoctor.analysis.logs.timeline import went_on
from hangdoctor.model.diagnosis import Note, StallTime
from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.log_events import (
    CLOCKS_APART_S,
    UNKNOWN_YEAR,
    LogEvent,
    LoggedWait,
    StacksDumped,
    TimedOut,
)
from hangdoctor.model.times import clock_text

_MOST_TRIED = 64
_ZONE_STEP_S = 900
_FARTHEST_ZONE_S = 14 * 3600
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_PLAUSIBLE_YEARS = range(2020, 2200)  # a damaged dump holds any number


def began(context: LogContext, *, ranks_wait: bool) -> StallTime | None:
    """`ranks_wait` says that a finding has ranks that wait: the dumps of a healthy job hold unfinished calls too."""
    wait = _first_wait(context)
    dumps = context.events_of(DumpSummary)
    enqueued = _oldest_unfinished(dumps) if dumps and (ranks_wait or context.timed_out_calls) else None
    if wait is None:
        return StallTime(enqueued) if enqueued else None
    has_zone_from_dumps = enqueued and wait.since.tzinfo is None and _same_but_for_the_zone(wait.since, enqueued)
    return StallTime(enqueued if enqueued and has_zone_from_dumps else wait.since, wait.lasted_s)


def when_sampled(events: Sequence[LogEvent]) -> list[Note]:
    """Stacks do not show since when a rank stands where it does, so `attach` can only say when it looked."""
    times = sorted({each.sampled for each in events if isinstance(each, StacksDumped) and each.sampled})
    if not times:
        return []
    first, last = clock_text(times[0]), clock_text(times[-1])
    when = f"at {first}" if len(times) == 1 else f"between {first} and {last}"
    return [Note(f"the ranks were sampled {when}; stacks do not show when a stall began")]


def _first_wait(context: LogContext) -> LoggedWait | None:
    """Of the timeouts that the job did not outlive, that of the call which began first."""
    waits = [(event.wait, event) for event in context.events_of(TimedOut) if event.wait]
    if all(wait.since.tzinfo for wait, _ in waits):
        waits.sort(key=lambda pair: pair[0].since)
    else:
        over_new_year = {1, 12} <= {wait.since.month for wait, _ in waits}
        waits.sort(key=lambda pair: (over_new_year and pair[0].since.month == 1, _reading(pair[0].since)))
    return next((wait for wait, event in waits[:_MOST_TRIED] if not went_on(context, event)), None)


def _oldest_unfinished(dumps: Sequence[DumpSummary]) -> datetime | None:
    """The host runs ahead, so of a rank's unfinished calls the oldest is the one at which it stopped.

    A call that is much older than a finished one, such as a receive that was posted early, did not stop the job.
    """
    pending = PendingCalls(dumps)
    if pending.skewed:
        return None
    unfinished = {id(each.call) for calls in pending.open.values() for each in calls}
    finished = [call for dump in dumps for call in dump.calls if call.finished and id(call) not in unfinished]
    moved_ns = max((call.created_ns or 0 for call in finished), default=0) - CLOCKS_APART_S * 10**9
    times_ns = [time_ns for head in pending.heads if (time_ns := head.call.created_ns) and time_ns >= moved_ns]
    oldest = _EPOCH + timedelta(microseconds=min(times_ns, default=0) // 1000)
    return oldest if oldest.year in _PLAUSIBLE_YEARS else None


def _same_but_for_the_zone(logged: datetime, dumped: datetime) -> bool:
    apart_s = abs((_reading(logged) - _reading(dumped)).total_seconds()) + CLOCKS_APART_S
    return apart_s <= _FARTHEST_ZONE_S + 2 * CLOCKS_APART_S and apart_s % _ZONE_STEP_S <= 2 * CLOCKS_APART_S


def _reading(when: datetime) -> datetime:
    """What its clock showed, so that it can be compared with a time that lacks its year or its zone."""
    return when.replace(year=UNKNOWN_YEAR, tzinfo=None)
