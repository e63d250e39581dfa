"""Reads the frames of one log file, a piece at a time, while it may still be growing."""

from __future__ import annotations

import zlib
from pathlib import Path

from hangdoctor.probe import wire

MOST_FRAME_BYTES = 64 << 20
_LOSS = wire.LOSS, b""


class NewerFormat(Exception):
    def __init__(self, version: int) -> None:
        self.version = version


class FrameFile:
    """With `event_bytes`, a read leaves out all but that much of its newest events, and a loss takes their place."""

    def __init__(self, path: Path | str, event_bytes: int | None = None) -> None:
        self.path, self._event_bytes = path, event_bytes
        self.offset = self.version = 0
        self.unfinished = False  # it ends inside a frame
        self.damaged = False  # nothing more can be read from it

    def read(self) -> list[tuple[int, bytes]]:
        """The whole frames that are new since the last call."""
        if self.damaged:
            return []
        try:
            with open(self.path, "rb", buffering=0) as file:
                self.damaged = file.seek(0, 2) < self.offset
                file.seek(self.offset)
                data = file.readall()
        except OSError:
            self.damaged = True
            return []
        position = self._header(data) if self.offset == 0 else 0
        frames: list[tuple[int, bytes]] = []
        kept_from = self._newest_events(data, position) if position else 0
        unpack, header_bytes, size = wire.FRAME.unpack_from, wire.FRAME.size, len(data)
        while position is not None and (start := position + header_bytes) <= size:
            kind, length, checksum = unpack(data, position)
            end = start + length
            if position < kept_from and kind == wire.EVENTS:
                frames += [] if frames[-1:] == [_LOSS] else [_LOSS]
            elif end <= size and zlib.crc32(payload := data[start:end]) == checksum and kind:
                frames.append((kind, payload))
            else:
                self.damaged = end <= size or length > MOST_FRAME_BYTES
                break
            position = end
        self.unfinished = position != len(data)
        self.offset += position or 0
        return frames

    def _newest_events(self, data: bytes, position: int) -> int:
        """Where the first frame of events that is wanted starts."""
        if (wanted := self._event_bytes) is None:
            return 0
        found: list[tuple[int, int]] = []
        while position + wire.FRAME.size <= len(data):
            kind, length, _ = wire.FRAME.unpack_from(data, position)
            found += [(position, length)] if kind == wire.EVENTS else []
            position += wire.FRAME.size + length
        for start, length in reversed(found[:-1] if position > len(data) else found):
            if (wanted := wanted - length) <= 0:
                return start
        return 0

    def _header(self, data: bytes) -> int | None:
        if len(data) < wire.FILE_HEADER.size:
            return None
        magic, version = wire.FILE_HEADER.unpack_from(data)
        self.version = version
        self.damaged = magic != wire.MAGIC or not 1 <= version <= wire.VERSION
        if magic == wire.MAGIC and version > wire.VERSION:
            raise NewerFormat(version)
        return None if self.damaged else wire.FILE_HEADER.size
