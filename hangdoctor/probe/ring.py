"""The reading end of a spool. It hands over finished slots in order, and says when some were lost."""

from __future__ import annotations

import mmap
import os
import time
from array import array
from typing import Optional, Tuple

from . import spool, wire

BLOCK_SLOTS = 2 * spool.MOST_BLOB_SLOTS
HOLE_PATIENCE_S = 30.0  # for an unfinished record: on overloaded cores its thread may not run for a long time


class Ring:
    def __init__(self, mapping: mmap.mmap) -> None:
        self.map = mapping
        magic, self.pid, self.slots = spool.IDENTITY.unpack_from(mapping, 0)
        if magic != spool.MAGIC or len(mapping) != spool.HEADER_BYTES + self.slots * spool.SLOT_BYTES:
            raise ValueError("not a spool of this release")
        self.log = os.fsdecode(mapping[spool.PATH_AT : spool.HEADER_BYTES].rstrip(b"\0"))
        self.cursor = int(spool.WORD.unpack_from(mapping, spool.CURSOR_AT)[0])
        self._idle_since = time.monotonic()
        self._hole: Optional[int] = None

    def finished(self, start: int) -> bytes:
        """The unbroken run of finished slots from `start`, up to one block."""
        wanted = 64
        while True:
            data = self._copy(start, wanted)
            good = _good_slots(data, start)
            if good < wanted or wanted >= min(BLOCK_SLOTS, self.slots):
                return data[: good * spool.SLOT_BYTES]
            wanted = min(wanted * 8, BLOCK_SLOTS, self.slots)

    def advance(self, slots: int) -> None:
        self.cursor += slots
        self._idle_since = time.monotonic()
        spool.WORD.pack_into(self.map, spool.CURSOR_AT, self.cursor)

    def skip(self, writer_gone: bool) -> Tuple[bool, bool]:
        """Skip slots that were overwritten or never finished. Returns whether it moved, and whether that is a loss."""
        number = array("I", self._copy(self.cursor, 1))[0]
        ahead = (number - self.cursor) & wire.LOW_BITS
        if number and 0 < ahead < 1 << 31 and ahead % self.slots == 0:
            newest = self.cursor + ahead
            for _ in range(self.slots // BLOCK_SLOTS + 1):
                newest += len(self.finished(newest)) // spool.SLOT_BYTES
            margin = 0 if writer_gone else self.slots // 8
            self.advance(max(1, newest - self.slots + margin - self.cursor))
            self._count_loss()
            return True, True
        if not writer_gone and time.monotonic() - self._idle_since < HOLE_PATIENCE_S / 2:
            return False, False
        self._idle_since = time.monotonic()
        words = array("I", self._copy(self.cursor, min(spool.MOST_BLOB_SLOTS + 2, self.slots)))
        later = [n for n, word in enumerate(words[7::8]) if n and word == (self.cursor + n) & wire.LOW_BITS]
        if not later or not (writer_gone or self._hole == self.cursor):
            self._hole = self.cursor if later else None
            return False, False
        self.advance(later[0])
        if not writer_gone:  # a dead writer's unfinished record stands for something that never began
            self._count_loss()
        return True, not writer_gone

    def ask(self, round: int) -> None:
        spool.WORD.pack_into(self.map, spool.ASKED_AT, round)

    @property
    def answering(self) -> bool:
        """Whether the process is still working on the last request. It records its stacks first, and dumps last."""
        asked, finished = (spool.WORD.unpack_from(self.map, at)[0] for at in (spool.ASKED_AT, spool.FINISHED_AT))
        return bool(asked != finished)

    def release_exit(self) -> None:
        spool.WORD.pack_into(self.map, spool.RELEASED_AT, 1)

    def _count_loss(self) -> None:
        losses = spool.WORD.unpack_from(self.map, spool.OVERRUNS_AT)[0]
        spool.WORD.pack_into(self.map, spool.OVERRUNS_AT, losses + 1)

    def _copy(self, start: int, count: int) -> bytes:
        first = start % self.slots
        straight = min(count, self.slots - first)
        offset = spool.HEADER_BYTES + first * spool.SLOT_BYTES
        data = self.map[offset : offset + straight * spool.SLOT_BYTES]
        return data + self.map[spool.HEADER_BYTES : spool.HEADER_BYTES + (count - straight) * spool.SLOT_BYTES]


def _good_slots(data: bytes, start: int) -> int:
    """How many leading slots hold their expected number at both ends. It tries all of them first, then bisects."""
    words = array("I", data)
    opening, closing = words[0::8], words[7::8]
    low, count = start & wire.LOW_BITS, len(opening)
    if not count or closing[0] != low:
        return 0
    straight = min(count, wire.LOW_BITS + 1 - low)
    expected = array("I", range(low, low + straight)) + array("I", range(count - straight))
    good, bad = 0, count + 1
    while bad - good > 1:
        middle = count if bad > count else (good + bad) // 2
        if opening[:middle] == expected[:middle] == closing[:middle]:
            good = middle
        else:
            bad = middle
    return good
