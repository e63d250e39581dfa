"""How times of day and lengths of time are written."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone

from hangdoctor.model.log_events import UNKNOWN_YEAR


def time_of_day(time_ns: int, utc_offset_s: int | None) -> datetime:
    """In a host's zone, or in UTC where that is not known."""
    try:
        return datetime.fromtimestamp(time_ns / 1e9, timezone(timedelta(minutes=(utc_offset_s or 0) // 60)))
    except (ValueError, OverflowError, OSError):  # from a damaged log
        return datetime.fromtimestamp(0, timezone.utc)


def clock_text(moment: datetime, *, date: bool = True) -> str:
    """`2027-01-31 03:12:45 UTC+01:00`. A log's time may lack the year and the zone."""
    day = f"{moment:%m-%d} " if moment.year == UNKNOWN_YEAR else f"{moment:%Y-%m-%d} "
    zone = moment.tzname() or "by the log's clock"
    return f"{day if date else ''}{moment:%H:%M:%S} {zone}"


def iso_text(moment: datetime) -> str:
    """With no year it is `--01-31T03:12:45`."""
    text = moment.isoformat(timespec="seconds")
    return f"-{text[4:]}" if moment.year == UNKNOWN_YEAR else text


def length_text(seconds: float) -> str:
    """`35 ms`, `4.2 s`, `75 s`, `12 min 5 s` or `3 h 20 min`."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.{int(seconds < 0.00995)}f} ms"
    if seconds < 119.5:
        return f"{seconds:.{int(seconds < 9.95)}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
