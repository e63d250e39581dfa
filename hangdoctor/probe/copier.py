"""Copies a spool to its log. The supervisor does this, or else a thread of the probe. Only one does at a time."""

from __future__ import annotations

import contextlib
import glob
import json
import mmap
import os
import time
import zlib
from array import array
from typing import Any, Dict, Iterator, List, Optional, Set, Tuple

from . import non_members, spool, wire
from .ring import Ring
from .writer import LogWriter

SLOT = spool.SLOT_BYTES
# Closing any descriptor of a file drops all of a process's locks on it, so these must not be opened twice.
held: Set[str] = set()


class Copier:
    """Never raises on a disk error: after one, `error` says why and further records are discarded."""

    def __init__(self, path: str, fd: int, mapping: mmap.mmap) -> None:
        self.path, self.fd = path, fd
        self.ring = Ring(mapping)
        self.error: Optional[str] = None
        self.last_event = 0
        self.answered = 0  # the newest round whose stacks were copied
        self._writer: Optional[LogWriter] = None
        self._definitions: Dict[int, bytes] = {}  # by the low bits of their ids, oldest first
        self._started_ns = time.time_ns()
        self._reload_definitions()

    @classmethod
    def take(cls, path: str) -> Optional[Copier]:
        """Become the copier of another process's spool, unless it has one."""
        if path in held:
            return None
        try:
            fd = os.open(path, os.O_RDWR)
        except OSError:
            return None
        with contextlib.suppress(OSError, ValueError):
            if spool.try_lock(fd, spool.COPIER_BYTE) and os.fstat(fd).st_nlink:
                copier = cls(path, fd, mmap.mmap(fd, 0))
                held.add(path)
                return copier
        os.close(fd)
        return None

    def writer_gone(self) -> bool:
        return spool.try_lock(self.fd, spool.WRITER_BYTE)

    def copy(self, writer_gone: bool = False) -> None:
        """Copy the finished records, but at most twice the ring's size, so that a fast writer cannot hold us here."""
        stop = self.ring.cursor + 2 * self.ring.slots
        while writer_gone or self.ring.cursor < stop:
            data = self.ring.finished(self.ring.cursor)
            events, blobs, used = _split(data, self.ring.cursor)
            if used:
                self._guarded(self._store, events, blobs)
                self.ring.advance(used)
                continue
            moved, lost = self.ring.skip(writer_gone)
            if lost:
                self._guarded(LogWriter.add, wire.frame(wire.LOSS, wire.ID.pack(self.ring.cursor)))
            if not moved:
                return

    def note(self, fact: Dict[str, Any], *, permanent: bool = False) -> None:
        """Add what was seen from outside the process, placed after all that has been copied."""
        stamped = {"at": self.ring.cursor, "time_ns": time.time_ns(), "upto": self.last_event, **fact}
        self._guarded(self._fact, stamped, permanent)

    def release(self, *, remove: bool) -> None:
        if remove:
            remove_spool(self.path)
        if self._writer:
            self._writer.close()
        self.ring.map.close()
        os.close(self.fd)
        held.discard(self.path)

    def _guarded(self, action: Any, *args: Any) -> None:
        if self.error:
            return
        try:
            if self._writer is None:
                self._writer = LogWriter(self.ring.log)
            action(self._writer, *args)
        except OSError as error:
            self.error = "the log could not be written: %s" % error
            if self._writer:
                with contextlib.suppress(OSError):
                    fact = {"type": "blind", "reason": self.error, "at": self.ring.cursor}
                    self._writer.permanent(wire.encode(fact), always=True)

    def _store(self, writer: LogWriter, events: bytes, blobs: List[Tuple[int, bytes, bytes]]) -> None:
        permanent: List[Dict[str, Any]] = []
        transient: List[Dict[str, Any]] = []
        for slot, header, payload in blobs:
            _, _, use, thread, time_ns = wire.EVENT.unpack(header)[:5]
            if use == spool.DEFINITION:
                self._define(slot, payload)
                continue
            fact = {"at": slot, "time_ns": time_ns, "thread": thread, **json.loads(payload)}
            (permanent if use == spool.PERMANENT_FACT else transient).append(fact)
        for fact in non_members.folded(permanent):
            self._fact(writer, fact, True)
        if events:
            writer.make_room()
            words = array("I", events)
            needed = (self._definitions.keys() & {*words[4::8], *words[5::8]}) - writer.defined
            writer.defined |= needed
            frames = [self._definitions[low] for low in sorted(needed)]
            frames.append(wire.frame(wire.EVENTS, wire.ID.pack(self.ring.cursor) + events))
            writer.append(b"".join(frames))
            self.last_event = self.ring.cursor + ((words[-1] - self.ring.cursor) & wire.LOW_BITS)
        for fact in transient:
            self._fact(writer, fact, False)
            self.answered = fact.get("round", self.answered)

    def _fact(self, writer: LogWriter, fact: Dict[str, Any], permanent: bool) -> None:
        if fact["type"] == "started":
            self._started_ns = fact.get("started_ns", self._started_ns)
        for file in fact.pop("keep", ()):
            writer.keep_source(file, self._started_ns)
        if permanent:
            writer.permanent(wire.encode(fact), always=fact["type"] in ("exiting", "ended", "stopped"))
        else:
            writer.add(wire.frame(wire.FACT, wire.encode(fact)))

    def _define(self, slot: int, payload: bytes) -> None:
        self._definitions[slot & wire.LOW_BITS] = wire.frame(wire.DEFINITION, wire.ID.pack(slot) + payload)
        # The probe repeats its definitions after each quarter of the ring, so older ones are never used again.
        if len(self._definitions) % 1024 == 0:
            recent = self.ring.slots // 2
            self._definitions = {k: v for k, v in self._definitions.items() if (slot - k) & wire.LOW_BITS < recent}

    def _reload_definitions(self) -> None:
        """When taking over from another copier, read again the definitions that may still be in use."""
        start = max(1, self.ring.cursor - self.ring.slots // 2)
        while start < self.ring.cursor:
            _, blobs, used = _split(self.ring.finished(start), start)
            for slot, header, payload in blobs:
                if header[5] == spool.DEFINITION:
                    self._define(slot, payload)
            start += used or 1


def _split(data: bytes, start: int) -> Tuple[bytes, List[Tuple[int, bytes, bytes]], int]:
    """The events, the whole blobs (slot, first slot's bytes, payload), and how many slots those take."""
    kinds = data[4::SLOT].replace(bytes([spool.MORE]), bytes([spool.BLOB]))
    blobs: List[Tuple[int, bytes, bytes]] = []
    events, position = [], 0
    while True:
        found = kinds.find(spool.BLOB, position)
        events.append(data[position * SLOT : found * SLOT if found >= 0 else None])
        if found < 0:
            return b"".join(events), blobs, len(kinds)
        header = data[found * SLOT : (found + 1) * SLOT]
        position = found + 1
        if header[4] == spool.MORE:  # the rest of a blob whose start was lost
            continue
        size, more, compressed = wire.EVENT.unpack(header)[5:8]
        if position + more > len(kinds):
            return b"".join(events), blobs, found
        payload = b"".join(data[n * SLOT + 5 : (n + 1) * SLOT - 4] for n in range(position, position + more))[:size]
        blobs.append((start + found, header, zlib.decompress(payload) if compressed else payload))
        position += more


def spools_in(folder: str) -> List[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), "*" + spool.SUFFIX)))


def remove_spool(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def is_supervised(folder: str) -> bool:
    import fcntl

    try:
        with open(os.path.join(folder, spool.SUPERVISOR_LOCK), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def salvage(root: str) -> None:
    """Finish the logs of processes that were killed with no copier alive, and remove their spools."""
    for folder in _abandoned(root):
        for path in spools_in(folder):
            copier = Copier.take(path)
            if copier:
                gone = copier.writer_gone()
                if gone:
                    copier.copy(writer_gone=True)
                    copier.note({"type": "ended"}, permanent=True)
                copier.release(remove=gone)
        if folder != root and os.listdir(folder) == [spool.SUPERVISOR_LOCK]:
            remove_spool(os.path.join(folder, spool.SUPERVISOR_LOCK))
            os.rmdir(folder)


def _abandoned(root: str) -> Iterator[str]:
    """The folders whose spools no supervisor copies."""
    yield root
    for folder in [entry.path for entry in os.scandir(root) if entry.is_dir(follow_symlinks=False)]:
        if os.path.exists(os.path.join(folder, spool.SUPERVISOR_LOCK)) and not is_supervised(folder):
            yield folder
