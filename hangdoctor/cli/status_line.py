"""One line of progress at the bottom of a terminal that a job also writes to.

The terminal is told to scroll only the rows above it, so the job's output needs no pipe and is never drawn over.
"""

from __future__ import annotations

import contextlib
import os
import threading
from typing import TextIO

_SAVE, _RESTORE, _ERASE = "\x1b7", "\x1b8", "\x1b[2K"
_MAKE_ROOM = "\x1bD\x1b[A"  # down, which scrolls in the last row, and up again; the column stays


class StatusLine:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._shown: tuple[str, int] | None = None  # the text and its row

    def show(self, line: str | None) -> None:
        """None gives the row back."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            if not self._stream.isatty() or os.environ.get("TERM", "dumb") == "dumb":
                return
            fd = self._stream.fileno()
            columns, rows = os.get_terminal_size(fd)
            wanted = (line[: columns - 1], rows) if line and rows > 2 and _is_in_foreground(fd) else None
            if wanted != self._shown:
                os.write(fd, self._change(wanted).encode())  # one write, which the job's cannot split
                self._shown = wanted

    def _change(self, wanted: tuple[str, int] | None) -> str:
        moves = self._shown is None or wanted is None or self._shown[1] != wanted[1]
        codes = f"{_SAVE}\x1b[r{_RESTORE}\x1b[J" if self._shown and moves else ""
        if wanted is None:
            return codes
        text, row = wanted
        codes += f"{_MAKE_ROOM}{_SAVE}\x1b[1;{row - 1}r{_RESTORE}" if moves else ""
        return f"{codes}{_SAVE}\x1b[{row};1H{_ERASE}\x1b[0;7m{text}{_RESTORE}"


def _is_in_foreground(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # it is not our controlling terminal
        return True
