"""The mapped ring into which a process records. Writing takes no lock and makes no system call.

Slots are reserved by one atomic step of a counter, so threads, signal handlers and finalisers may write in the middle
of each other. A slot holds its number at both ends, which shows a torn or overwritten one. The layout is private:
both ends of a spool are always the same release.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import struct
import tempfile
import time
import zlib
from typing import Iterator, List

from . import wire

SLOTS = 1 << 17
SLOT_BYTES = wire.EVENT.size
HEADER_BYTES = 8192
SUFFIX = ".spool"
SUPERVISOR_LOCK = "supervisor.lock"
REQUEST, STOP = "request", "stop"  # a file in the run folder, which holds a sampling round's number or STOP
MAGIC = b"hdspool1"

# The header. The writer sets IDENTITY and the log's path once; the copier sets most of the rest.
IDENTITY = struct.Struct("<8sQQ")  # magic, pid, slots
WORD = struct.Struct("<Q")
CURSOR_AT, ASKED_AT, OVERRUNS_AT, PATH_AT = 24, 32, 40, 64
RELEASED_AT = 48  # set once the process need not wait for its supervisor before it exits
FINISHED_AT = 56  # the writer sets it to what was asked, once it has done all of that
WITH_DUMPS = 1 << 32  # added to the round that is asked for
WRITER_BYTE, COPIER_BYTE = 0, 1  # bytes of the file that the writer and the copier lock for as long as they live

# A record of any length: a BLOB slot (flags: its use; a: bytes; b: slots that follow; c: compressed), then MORE slots.
BLOB, MORE = 254, 255
DEFINITION, FACT, PERMANENT_FACT = 0, 1, 2
CHUNK = struct.Struct("<IB23sI")
CHUNK_BYTES = 23
MOST_BLOB_SLOTS = 8192
COMPRESS_FROM_BYTES = 2048

# Containers often have a /dev/shm of 64 MB, all of which their DataLoaders need.
LEAST_FREE_SHM_BYTES = 1 << 30


def root() -> str:
    """This user's folder for spools, on the node's own storage."""
    places = [tempfile.gettempdir()]
    with contextlib.suppress(OSError):
        shm = os.statvfs("/dev/shm")
        if shm.f_bavail * shm.f_frsize >= LEAST_FREE_SHM_BYTES and os.access("/dev/shm", os.W_OK):
            places.insert(0, "/dev/shm")
    for place in places:
        path = os.path.join(place, "hangdoctor-spool-%d" % os.getuid())
        try:
            os.makedirs(path, 0o700, exist_ok=True)
        except OSError:
            continue
        if os.lstat(path).st_uid == os.getuid() and not os.path.islink(path):
            return path
    raise OSError("no folder for spools can be made in %s" % " or ".join(places))


def try_lock(fd: int, byte: int) -> bool:
    """Lock one byte for this process. A fork does not inherit the lock, and death releases it."""
    import fcntl

    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextlib.contextmanager
def standard_descriptors_taken() -> Iterator[None]:
    """Hold any of descriptors 0 to 2 that is closed. Otherwise our next file would get it, and the job's output."""
    held = [os.open(os.devnull, os.O_RDONLY)]
    try:
        while held[-1] < 2:
            held.append(os.open(os.devnull, os.O_RDONLY))
        yield
    finally:
        for fd in held:
            os.close(fd)


class Spool:
    """The writing end."""

    def __init__(self, folder: str, log: str, slots: int = SLOTS) -> None:
        self.log_name = os.path.basename(log)
        self.path = os.path.join(folder, self.log_name + SUFFIX)
        self.slots = slots
        self.last = 0  # the newest slot; with several threads it may lag a little
        self.counter = itertools.count(1)
        size = HEADER_BYTES + slots * SLOT_BYTES
        with standard_descriptors_taken():
            self.fd = os.open(self.path + ".new", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            _allocate(self.fd, size)
            with standard_descriptors_taken():
                self.map = mmap.mmap(self.fd, size)
            try_lock(self.fd, WRITER_BYTE)
            IDENTITY.pack_into(self.map, 0, MAGIC, os.getpid(), slots)
            WORD.pack_into(self.map, CURSOR_AT, 1)
            path = os.fsencode(log)
            self.map[PATH_AT : PATH_AT + len(path)] = path
            os.rename(self.path + ".new", self.path)
        except BaseException:
            os.close(self.fd)
            os.unlink(self.path + ".new")
            raise

    def event(self, kind: int, flags: int, thread: int, a: int, b: int = 0, c: int = 0) -> int:
        """Write one slot and return its number. `a`, `b` and `c` must fit in 32 bits."""
        now = _now()
        for slot in self.counter:  # after a call of `next`, Python may switch threads and leave the slot unwritten
            self.last, low = slot, slot & 0xFFFFFFFF
            _pack(self.map, HEADER_BYTES + slot % self.slots * 32, low, kind, flags, thread, now, a, b, c, low)
            break
        return slot

    def call_with_sizes(self, sizes: List[bytes], flags: int, thread: int, a: int, b: int, c: int) -> int:
        """As `event` for a call, and with an event for each part of its sizes just before it."""
        self.last = slot = next(itertools.islice(self.counter, len(sizes), None))  # all in C, so atomic
        try:
            self._fill_call(slot, sizes, flags, thread, a, b, c)
        except BaseException:  # as in `blob`
            self._fill_call(slot, sizes, flags, thread, a, b, c)
            raise
        return slot

    def _fill_call(self, last: int, sizes: List[bytes], flags: int, thread: int, a: int, b: int, c: int) -> None:
        for slot, part in enumerate(sizes, last - len(sizes)):
            low = slot & wire.LOW_BITS
            _pack_sizes(self.map, HEADER_BYTES + slot % self.slots * SLOT_BYTES, low, wire.SIZES, 0, thread, part, low)
        low, offset = last & wire.LOW_BITS, HEADER_BYTES + last % self.slots * SLOT_BYTES
        _pack(self.map, offset, low, wire.CALL, flags, thread, _now(), a, b, c, low)

    def blob(self, use: int, thread: int, payload: bytes) -> int:
        """Write a record of any length and return the number of its first slot."""
        compressed = len(payload) >= COMPRESS_FROM_BYTES
        if compressed:
            payload = zlib.compress(payload, 1)
        more = -(-len(payload) // CHUNK_BYTES)
        if more > MOST_BLOB_SLOTS:
            raise OverflowError("a record of %d bytes does not fit the spool" % len(payload))
        self.last = last = next(itertools.islice(self.counter, more, None))  # all in C, so atomic
        first = last - more
        try:
            self._fill(first, last, use, thread, payload, compressed)
        except BaseException:  # from a signal handler. The copier would wait long for what is left unwritten
            self._fill(first, last, use, thread, payload, compressed)
            raise
        return first

    def _fill(self, first: int, last: int, use: int, thread: int, payload: bytes, compressed: bool) -> None:
        for number, slot in enumerate(range(first + 1, last + 1)):
            low, piece = slot & wire.LOW_BITS, payload[number * CHUNK_BYTES : (number + 1) * CHUNK_BYTES]
            CHUNK.pack_into(self.map, HEADER_BYTES + slot % self.slots * SLOT_BYTES, low, MORE, piece, low)
        low, offset = first & wire.LOW_BITS, HEADER_BYTES + first % self.slots * SLOT_BYTES
        _pack(self.map, offset, low, BLOB, use, thread, _now(), len(payload), last - first, compressed, low)

    def word(self, offset: int) -> int:
        return int(WORD.unpack_from(self.map, offset)[0])

    def close(self) -> None:
        self.map.close()
        os.close(self.fd)


def _allocate(fd: int, size: int) -> None:
    """Give the file real blocks: touching a hole of a mapping on a full disk is SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size)
    elif os.write(fd, bytes(size)) != size:
        raise OSError("no space for the spool")


_pack, _pack_sizes = wire.EVENT.pack_into, wire.SIZES_EVENT.pack_into
_now = time.time_ns
