"""Reads the frames of one log file, a piece at a time, while it may still be growing."""

from __future__ import annotations

import zlib
from pathlib import Path

from hangdoctor.probe import wire

MOST_FRAME_BYTES = 64 << 20


class NewerFormat(Exception):
    def __init__(self, version: int) -> None:
        self.version = version


class FrameFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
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
        frames = []
        while position is not None and position + wire.FRAME.size <= len(data):
            kind, length, checksum = wire.FRAME.unpack_from(data, position)
            payload = data[position + wire.FRAME.size : position + wire.FRAME.size + length]
            if len(payload) < length <= MOST_FRAME_BYTES:
                break
            if len(payload) < length or zlib.crc32(payload) != checksum or not kind:
                self.damaged = True
                break
            frames.append((kind, payload))
            position += wire.FRAME.size + length
        self.unfinished = position != len(data)
        self.offset += position or 0
        return frames

    def _header(self, data: bytes) -> int | None:
        if len(data) < wire.FILE_HEADER.size:
            return None
        magic, version = wire.FILE_HEADER.unpack_from(data)
        self.damaged = magic != wire.MAGIC or version != wire.VERSION
        if magic == wire.MAGIC and version > wire.VERSION:
            raise NewerFormat(version)
        return None if self.damaged else wire.FILE_HEADER.size
