"""Whether the time of a node's event fits that of a job's failure. Neither need name its year or its zone."""

from __future__ import annotations

from datetime import datetime, timezone
from enum import Enum, auto

from hangdoctor.analysis.logs.hardware.jobs import FailureTime
from hangdoctor.model.hardware_events import NO_YEAR
from hangdoctor.model.log_events import CLOCKS_APART_S, DAY_S, clock_of

_YEAR_S = 365 * DAY_S
_ZONE_STEP_S = 1800
_MOST_ZONE_STEPS = 28


class Timing(Enum):
    FITS = auto()
    FITS_IN_ANOTHER_ZONE = auto()
    APART = auto()
    UNDATED = auto()


def timing(when: datetime | None, failure: FailureTime | None) -> tuple[Timing, int | None]:
    """With the seconds by which the event precedes the failure."""
    if when is None or failure is None:
        return Timing.UNDATED, None
    earliest_s = failure.end_s - failure.start_s
    leads_s = _leads_s(when, failure)
    for lead_s in leads_s:
        if -CLOCKS_APART_S <= lead_s <= earliest_s:
            return Timing.FITS, lead_s
    if not (when.tzinfo and failure.since_1970):
        for steps in sorted(range(-_MOST_ZONE_STEPS, _MOST_ZONE_STEPS + 1), key=abs):
            if abs(steps) > 1 and -CLOCKS_APART_S <= leads_s[0] + steps * _ZONE_STEP_S <= earliest_s:
                return Timing.FITS_IN_ANOTHER_ZONE, leads_s[0]
    return Timing.APART, leads_s[0]


def _leads_s(when: datetime, failure: FailureTime) -> list[int]:
    """One for each way to read the two clocks. A job runs on its node's time or, as in most containers, on UTC."""
    if not failure.since_1970:
        readings = [when, when.astimezone(timezone.utc)] if when.tzinfo else [when]
        return [_around_the_year(failure.end_s - _clock_s(reading)) for reading in readings]
    if when.year != NO_YEAR:
        return [failure.end_s - int(when.replace(tzinfo=when.tzinfo or timezone.utc).timestamp())]
    failed = datetime.fromtimestamp(failure.end_s, timezone.utc)
    return [_around_the_year(_clock_s(failed) - _clock_s(when))]


def _clock_s(when: datetime) -> int:
    return clock_of(when.month, when.day, (when.hour * 60 + when.minute) * 60 + when.second)


def _around_the_year(seconds: int) -> int:
    return (seconds + _YEAR_S // 2) % _YEAR_S - _YEAR_S // 2


def lead_text(lead_s: int) -> str:
    """`10 min before the failure`."""
    size, unit = next(
        each for each in ((DAY_S, "days"), (3600, "h"), (60, "min"), (0, "s")) if abs(lead_s) >= 2 * each[0]
    )
    return f"{round(abs(lead_s) / (size or 1))} {unit} {'before' if lead_s >= 0 else 'after'} the failure"
