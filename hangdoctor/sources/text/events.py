"""Collects one file's statements in bounded memory: of what a speaker repeats, the first and the last are kept."""

from __future__ import annotations

from collections import deque
from typing import Any, TypeVar

from hangdoctor.model.log_events import LogEvent
from hangdoctor.model.stacks import TORCH, Frame, package_of
from hangdoctor.sources.text.lines import Line

QUOTED_CHARS = 180
_FIRST, _LAST = 16, 48
_S = TypeVar("_S", bound=LogEvent)


class Record:
    def __init__(self, file: str, room: int) -> None:
        self.file = file
        self.full = False
        self._room = room
        self._count = 0
        self._kept: list[LogEvent] = []
        self._seen: dict[object, int] = {}
        self._recent: dict[object, deque[LogEvent]] = {}

    def tick(self) -> int:
        """The next place in the order of this file's statements."""
        self._count += 1
        return self._count

    def state(self, kind: type[_S], source: Line, /, **fields: Any) -> _S:
        """Keeps a statement. What `fields` leaves out comes from the line and its speaker."""
        prefix = source.prefix
        spoken: dict[str, Any] = {
            "process": prefix.label,
            "at": self.tick(),
            "file": self.file,
            "line": source.number,
            "text": quoted(source.body),
            "rank": prefix.rank,
            "task": prefix.task,
            "local_rank": prefix.local_rank,
            "host": prefix.host,
        }
        said = kind(**spoken | fields)
        self._keep((kind, prefix, said.rank, said.pid, *map(fields.get, ("message_kind", "group_rank", "type"))), said)
        return said

    def _keep(self, key: object, said: LogEvent) -> None:
        seen = self._seen.get(key, 0)
        if seen < _FIRST + _LAST:
            if self._room <= 0:
                self.full = True
                return
            self._room -= 1
            self._seen[key] = seen + 1
        if seen < _FIRST:
            self._kept.append(said)
        else:
            self._recent.setdefault(key, deque(maxlen=_LAST)).append(said)

    def statements(self) -> list[LogEvent]:
        recent = [said for some in self._recent.values() for said in some]
        return sorted(self._kept + recent, key=lambda said: (said.line or 0, said.at))


def quoted(text: str) -> str:
    text = text.strip()
    return text if len(text) <= QUOTED_CHARS else f"{text[:QUOTED_CHARS].rsplit(' ', 1)[0]} ..."


def frame(file: str, line: str | int | None, function: str | None) -> Frame:
    """py-spy cuts paths down to the module's, so there torch shows only by its first folder."""
    file = file[-500:]
    package = package_of(file) or (TORCH if file.startswith("torch/") else None)
    return Frame(file, int(line) if line else None, function and function[:200], package)
