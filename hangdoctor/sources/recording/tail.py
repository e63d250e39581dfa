"""The heads and the newest events of some logs. At most two segments of each are opened."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from hangdoctor.model.evidence import Evidence
from hangdoctor.probe import wire
from hangdoctor.rundir import Run
from hangdoctor.sources.recording.frames import NewerFormat
from hangdoctor.sources.recording.log import LogReader
from hangdoctor.sources.recording.reader import RunReader


class TailReader(RunReader):
    def __init__(self, run: Run, logs: Sequence[Path], events: int) -> None:
        super().__init__(run)
        self._wanted_bytes = events * wire.EVENT.size
        self._logs = [LogReader(log, run.sources, self._wanted_bytes) for log in logs]

    def read(self) -> Iterator[Evidence]:
        yield self._heads()
        for log in self._logs:
            log.skip_to(self._first_segment(log.folder))
            try:
                frames = self._without_old_events([frame for piece in iter(log.frames, None) for frame in piece])
                head = [] if log.closed else log.head()
            except NewerFormat:
                continue
            facts, tracks = log.decode(frames)
            yield Evidence(facts=(*head, *facts), tracks=tuple(tracks))

    def _first_segment(self, log: Path) -> int:
        with suppress(OSError, ValueError):
            newest = max(name for name in os.listdir(log) if name.endswith(wire.SEGMENT_SUFFIX))
            number = int(newest.removesuffix(wire.SEGMENT_SUFFIX))
            return number if os.path.getsize(log / newest) >= self._wanted_bytes else number - 1
        return 1

    def _without_old_events(self, frames: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
        """Definitions and facts stay, since a segment states each only once."""
        size = 0
        for start in reversed(range(len(frames))):
            size += len(frames[start][1]) if frames[start][0] == wire.EVENTS else 0
            if size >= self._wanted_bytes:
                break
        else:
            return frames
        older = [frame for frame in frames[:start] if frame[0] not in (wire.EVENTS, wire.LOSS)]
        first, excess = frames[start][1], (size - self._wanted_bytes) // wire.EVENT.size * wire.EVENT.size
        shortened = first[: wire.ID.size] + first[wire.ID.size + max(excess - wire.EVENT.size, 0) :]
        return [*older, (wire.LOSS, b""), (wire.EVENTS, shortened), *frames[start + 1 :]]
