"""Writes one process's log: a permanent head, and a bounded run of segments that each decode alone."""

from __future__ import annotations

import contextlib
import hashlib
import os
from typing import Set

from . import spool, wire

SEGMENT_BYTES = 4 << 20
SEGMENTS_KEPT = 13  # with the head and what one write can add to a segment, under 64 MB
HEAD_BYTES = 6 << 20
SPARE_BYTES = 256 << 20
MOST_SOURCE_BYTES = 1 << 20
SOURCES = "sources"


class LogWriter:
    """Raises OSError when the disk refuses, or is about to be full."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.run = os.path.dirname(os.path.dirname(folder))
        self.defined: Set[int] = set()  # in the open segment
        self._kept_sources: Set[str] = set()
        self._segment = -1
        self._segment_bytes = 0
        self._allowed_bytes = 0  # that may be written before free space is checked again
        # Not makedirs: a run folder that was deleted stays deleted.
        if not os.path.isdir(folder):
            os.mkdir(folder, 0o700)
        self._head = self._open(wire.HEAD_NAME)
        self._head_bytes = os.fstat(self._head).st_size
        numbers = [int(name[:8]) for name in os.listdir(folder) if name.endswith(wire.SEGMENT_SUFFIX)]
        self._number = max(numbers, default=0)

    def permanent(self, fact: bytes, *, always: bool = False) -> None:
        """Keep a fact in the head. A job that makes groups for ever overflows into the segments."""
        data = wire.frame(wire.FACT, fact)
        if always or self._head_bytes + len(data) <= HEAD_BYTES:
            self._head_bytes += len(data)
            _write(self._head, data)
        else:
            self.add(data)

    def add(self, frames: bytes) -> None:
        """Append frames that need no definitions."""
        self.make_room()
        self.append(frames)

    def make_room(self) -> None:
        """Start the next segment if it is time to. Call it before deciding what a segment still has to define."""
        if self._segment >= 0 and self._segment_bytes < SEGMENT_BYTES:
            return
        if self._segment >= 0:
            os.close(self._segment)
            self._segment = -1
        self._number += 1
        self._segment, self._segment_bytes = self._open(wire.segment_name(self._number)), 0
        self.defined = set()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, wire.segment_name(self._number - SEGMENTS_KEPT)))

    def append(self, frames: bytes) -> None:
        self._segment_bytes += len(frames)
        self._allowed_bytes -= len(frames)
        if self._allowed_bytes < 0:
            self._check_space(len(frames))
        _write(self._segment, frames)

    def keep_source(self, file: str, started_ns: int) -> None:
        """Save a source file once per run, unless it has changed since the process started."""
        if file in self._kept_sources or not os.path.isabs(file):
            return
        self._kept_sources.add(file)
        try:
            status = os.stat(file)
            if not os.path.isfile(file) or status.st_size > MOST_SOURCE_BYTES or status.st_mtime_ns > started_ns:
                return
            with open(file, "rb") as source:
                text = source.read()
        except OSError:
            return
        digest = hashlib.sha256(text).hexdigest()[:32]
        target = os.path.join(self.run, SOURCES, digest)
        if not os.path.exists(target):
            draft = os.path.join(self.folder, "source.new")
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as copy:
                copy.write(text)
            os.rename(draft, target)
        self.permanent(wire.encode({"type": "source", "file": file, "digest": digest}))

    def close(self) -> None:
        for fd in (self._head, self._segment):
            if fd >= 0:
                os.close(fd)
        self._head = self._segment = -1

    def _open(self, name: str) -> int:
        with spool.standard_descriptors_taken():
            fd = os.open(os.path.join(self.folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            if not os.fstat(fd).st_size:
                _write(fd, wire.file_header())
        except OSError:
            os.close(fd)
            raise
        return fd

    def _check_space(self, wanted_bytes: int) -> None:
        disk = os.statvfs(self.folder)
        spare = min(SPARE_BYTES, disk.f_blocks * disk.f_frsize // 4)
        margin = disk.f_bavail * disk.f_frsize - wanted_bytes - spare if disk.f_blocks else SPARE_BYTES
        if margin < 0:
            raise OSError("the disk of %s is nearly full" % self.run)
        self._allowed_bytes = min(SEGMENT_BYTES // 8, margin // 16)  # other ranks write here too


def _write(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]
