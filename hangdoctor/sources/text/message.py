"""One message with the lines that continue it, and the patterns that `c10d`, `watchdog` and `launchers` find in it.

It is searched with all white space removed. So a pattern matches however the message was wrapped, padded or spaced,
and also where torch leaves a space out, as in `21OpType` or `480vs 511`.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

from hangdoctor.model.log_events import LogEvent, LoggedWait
from hangdoctor.model.stacks import Stack
from hangdoctor.sources.text import clocks, wait_times
from hangdoctor.sources.text.events import EventCollector, quoted
from hangdoctor.sources.text.lines import Line

_STAMPED = re.compile(r"\[?[IWEF]\d{3,4} |\[\d{4}-")
_HEADER = re.compile(r"\s*(?:\[[IWEF][^\]]{0,100}\]|[IWEF]\d{4} [^\]]{0,160}\])?\s*")
_NCCLS_HOST = re.compile(r"(?:^| )([\w.-]{1,100}):\d{1,9}:\d{1,9} \[-?\d{1,3}\] ")
_MOST_MATCHES = 64


class LogMessage:
    def __init__(self, lines: list[Line], events: EventCollector, raw: str, stack: Stack | None) -> None:
        self.lines = lines
        self._raw = raw  # the first line, with its prefixes
        self.events = events
        self.stack = stack  # of the traceback that it ends
        self._pieces = ["".join(line.body.split()) for line in lines]
        self.squeezed = "".join(self._pieces)

    def index_at(self, offset: int) -> int:
        """Which of the lines holds that offset of `squeezed`."""
        return min(bisect_right(list(accumulate(map(len, self._pieces))), offset), len(self.lines) - 1)

    def add(self, kind: type[LogEvent], match: re.Match[str], /, **fields: Any) -> None:
        line = self.lines[self.index_at(match.start())]
        header = _HEADER.match(line.body)
        quote = quoted(line.body[header.end() if header else 0 :])
        common = {"stack": self.stack, "clock_s": self._clock_s(), "text": quote}
        if by_nccl := _NCCLS_HOST.search(line.body, 0, 300):
            common["host"] = by_nccl[1]
        self.events.add(kind, line._replace(prefix=self.lines[0].prefix), **common | fields)

    def wait(self, match: re.Match[str], ran_ms: int | None) -> LoggedWait | None:
        """Only the line with the match counts: an unstamped one may follow a stamp by hours."""
        if ran_ms is None or self.index_at(match.start()) > 0:
            return None
        return wait_times.logged_wait(self.lines[0].body, self._raw, ran_ms)

    def _clock_s(self) -> int | None:
        head = self.lines[0].body
        return clocks.stamp(head)[0] if _STAMPED.match(head) else None


OnMatch = Callable[[LogMessage, re.Match[str]], None]


@dataclass(frozen=True)
class Pattern:
    cue: str  # a phrase of at least 11 bytes that the message always holds, as it is printed
    squeezed_cue: str
    regex: re.Pattern[str]
    read: OnMatch

    def matches(self, message: LogMessage) -> Iterator[re.Match[str]]:
        return islice(self.regex.finditer(message.squeezed), _MOST_MATCHES)


def pattern(cue: str, regex: str | None, read: OnMatch) -> Pattern:
    """In `regex`, spaces are ignored and `#` stands for a number. By default it is the cue itself."""
    squeezed_cue = cue.replace(" ", "")
    source = regex.replace(" ", "").replace("#", r"\d{1,19}") if regex else re.escape(squeezed_cue)
    return Pattern(cue, squeezed_cue, re.compile(source), read)


def number(text: str | None) -> int | None:
    return None if text is None else int(text)
