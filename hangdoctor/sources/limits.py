"""The most that is read of untrusted evidence. Each limit lies far above what real jobs produce."""

from __future__ import annotations

MIB = 1 << 20

LINE_BYTES = 64 * 1024  # a longer line is read in pieces
NESTING = 4  # archives and compression inside each other
MEMBERS = 200_000  # of the archives in one file
UNPACKED_BYTES = 64 * 1024 * MIB  # from one file
UNPACKED_RATIO = 500  # applies only above UNPACKED_FREELY_BYTES
UNPACKED_FREELY_BYTES = 1024 * MIB
DUMP_BYTES = 256 * MIB  # one Flight Recorder dump
DOCUMENT_BYTES = 32 * MIB  # any other JSON document
RANKS = 1 << 20
FRAMES = 200  # of one stack
LOG_EVENTS = 200_000  # of all text together


class Refused(Exception):
    """A file is past a limit, or is not what it claims to be. It becomes a gap."""

    def __init__(self, reason: str, help: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.help = help
