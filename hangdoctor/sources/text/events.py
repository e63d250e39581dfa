"""Collects one file's log events in bounded memory: of the events that a rank repeats, the first and last are kept."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

from hangdoctor.model.log_events import LogEvent
from hangdoctor.model.stacks import TORCH, Frame, package_of
from hangdoctor.sources.text.lines import Line, LinePrefix

QUOTED_CHARS = 180
MESSAGE_CHARS = 1000  # of an error's message
_FIRST, _LAST = 16, 48
# The arguments of `_event`. Making an event is slow, and most of the repeated ones are dropped.
_Draft = tuple[type[LogEvent], int, int, LinePrefix, str, dict[str, Any]]


class EventCollector:
    def __init__(self, file: str, room: int) -> None:
        self.file = file
        self.full = False
        self._room = room
        self._count = 0
        self._kept: list[LogEvent] = []
        self._seen: dict[object, int] = {}
        self._recent: dict[object, deque[_Draft]] = defaultdict(lambda: deque(maxlen=_LAST))

    def next_at(self) -> int:
        """The next place in the order of this file's events."""
        self._count += 1
        return self._count

    def add(self, kind: type[LogEvent], source: Line, /, **fields: Any) -> None:
        """What `fields` leaves out comes from the line and its prefix."""
        prefix, given = source.prefix, fields.get
        rank = given("rank", prefix.rank)
        key = kind, prefix, rank, given("pid"), given("message_kind"), given("group_rank"), given("type")
        draft = kind, self.next_at(), source.number, prefix, quoted(source.body), fields
        seen = self._seen.get(key, 0)
        if seen < _FIRST + _LAST:
            if self._room <= 0:
                self.full = True
                return
            self._room -= 1
            self._seen[key] = seen + 1
        if seen < _FIRST:
            self._kept.append(self._event(*draft))
        else:
            self._recent[key].append(draft)

    def _event(
        self, kind: type[LogEvent], at: int, number: int, prefix: LinePrefix, text: str, fields: dict[str, Any]
    ) -> LogEvent:
        of_line: dict[str, Any] = {
            "process": prefix.label,
            "at": at,
            "file": self.file,
            "line": number,
            "text": text,
            "rank": prefix.rank,
            "task": prefix.task,
            "local_rank": prefix.local_rank,
            "host": prefix.host,
        }
        return kind(**of_line | fields)

    def in_order(self) -> list[LogEvent]:
        recent = [self._event(*draft) for some in self._recent.values() for draft in some]
        return sorted(self._kept + recent, key=lambda event: (event.line or 0, event.at))


def quoted(text: str) -> str:
    text = text.strip()
    return text if len(text) <= QUOTED_CHARS else f"{text[:QUOTED_CHARS].rsplit(' ', 1)[0]} ..."


def frame(file: str, line: str | int | None, function: str | None) -> Frame:
    """py-spy cuts paths down to the module's, so there torch shows only by its first folder."""
    file = file[-500:]
    package = package_of(file) or (TORCH if file.startswith("torch/") else None)
    return Frame(file, int(line) if line else None, function and function[:200], package)
