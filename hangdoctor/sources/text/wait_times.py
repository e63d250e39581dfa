"""When a call began to wait, from the time stamp of the line that says how long it ran. No year or zone is guessed.

Only a stamp that the process itself printed gives the time. That of a log collector may be from when the log was
copied, so it only lends its year and its zone, and only where both stamps show the same time.
"""

from __future__ import annotations

import re
from datetime import datetime, timedelta

from hangdoctor.model.hardware_events import NO_YEAR
from hangdoctor.model.log_events import CLOCKS_APART_S, DAY_S, UNKNOWN_YEAR, LoggedWait
from hangdoctor.sources.text import kernel_stamps

_TIME = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?"
_GLOG = re.compile(rf"\[?[IWEF](?P<year>20\d\d(?=\d{{4}}))?(?P<month>\d{{1,2}})(?P<day>\d\d) {_TIME}")
_LOGGER = re.compile(rf"\[(?P<year>20\d\d)-(?P<month>\d\d)-(?P<day>\d\d)[T ]{_TIME}")
_LONGEST_WAIT_S = 30 * DAY_S
_LEAD_CHARS = 200
_MARCH = datetime(UNKNOWN_YEAR, 3, 1)


def logged_wait(body: str, raw: str, ran_ms: int) -> LoggedWait | None:
    """`raw` is the whole line, and `body` what follows its prefixes."""
    stamp = _GLOG.match(body) or _LOGGER.match(body)
    printed = stamp and _moment(stamp)
    if not stamp or not printed or ran_ms > 1000 * _LONGEST_WAIT_S:
        return None
    printed = _completed(printed, raw[: max(raw.find(stamp[0]), 0) + stamp.end() + len("+00:00")][:_LEAD_CHARS])
    since = printed - timedelta(milliseconds=ran_ms)
    if printed.year == UNKNOWN_YEAR:
        if since < _MARCH <= printed:  # the day depends on the year
            return None
        since = since.replace(year=UNKNOWN_YEAR)
    return LoggedWait(since, ran_ms / 1000)


def _moment(stamp: re.Match[str]) -> datetime | None:
    month, day, hour, minute, second = (int(stamp[name]) for name in ("month", "day", "hour", "minute", "second"))
    microsecond = int((stamp["fraction"] or "")[:6].ljust(6, "0"))
    try:
        return datetime(int(stamp["year"] or UNKNOWN_YEAR), month, day, hour, minute, second, microsecond)
    except ValueError:
        return None


def _completed(printed: datetime, lead: str) -> datetime:
    """With the year and the zone of a full stamp in `lead`, if that shows the same time."""
    full = kernel_stamps.time_in(lead)
    if full is None or full.year == NO_YEAR:
        return printed
    try:
        completed = printed.replace(year=full.year, tzinfo=full.tzinfo)
    except ValueError:  # 29 February
        return printed
    return completed if abs((completed - full).total_seconds()) <= CLOCKS_APART_S else printed
