"""Time stamps as seconds since the start of a year. torch's name no year, so no year is read from any."""

from __future__ import annotations

import re

from hangdoctor.model.log_events import clock_of

_DATE = (
    r"[IWEF](?:20\d\d(?=\d{4}))?(?P<glog_month>\d{1,2})(?P<glog_day>\d\d) "
    r"|(?:20\d\d[-/])?(?P<month>\d\d)[-/](?P<day>\d\d)(?:/20\d\d|/\d\d)?[ T_]"
)
# In a progress bar, `[01:02:03<` and `<01:02:03,` are lengths of time.
_STAMP = re.compile(rf"(?<![\w:<])(?:{_DATE})?(?P<hour>[01]\d|2[0-3]):(?P<minute>[0-5]\d):(?P<second>[0-5]\d)(?![\d<])")
_LENGTH_OF_TIME = re.compile(r"(?i)(?:eta|elapsed|remaining|time|took)\W{0,3}$")
_HEAD_CHARS = 100


def stamp(text: str) -> tuple[int | None, int | None]:
    """The clock and the time of day near the start of a line. A time without a date gives no clock."""
    found = _STAMP.search(text, 0, _HEAD_CHARS)
    if not found:
        return None, None
    time_of_day_s = (int(found["hour"]) * 60 + int(found["minute"])) * 60 + int(found["second"])
    month, day = found["month"] or found["glog_month"], found["day"] or found["glog_day"]
    if month is None:
        leads = found.start() < 30 and not _LENGTH_OF_TIME.search(text, 0, found.start())
        return None, time_of_day_s if leads else None
    dated = 1 <= int(month) <= 12
    return clock_of(int(month), int(day), time_of_day_s) if dated else None, time_of_day_s
