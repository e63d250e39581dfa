"""Lets a rank with no supervisor on its node answer requests for stacks, which come through a file in the run folder.

Only a rank that has stopped communicating polls that file, so a job that runs well puts no load on the file system.
"""

from __future__ import annotations

import os
import time
from typing import Any, Callable, Dict, List, Optional

from . import spool
from .copier import Copier
from .spool import Spool

QUIET_S = 1.0
SLOWEST_POLL_S = 3.0
FAST_POLL_FOR_S = 5.0


class RequestFile:
    def __init__(self, run: str, target: Spool, answer: Callable[[], None]) -> None:
        self.path, self.spool, self.answer = os.path.join(run, spool.REQUEST), target, answer
        self.done = ""
        self.quiet_at, self.quiet_since, self.poll_at, self.fast_poll_until = 0, 0.0, 0.0, 0.0

    def serve(self, copier: Copier) -> None:
        now = time.monotonic()
        if self.spool.last != self.quiet_at:
            self.quiet_at, self.quiet_since = self.spool.last, now
        if now > self.fast_poll_until and (now - self.quiet_since < QUIET_S or now < self.poll_at):
            return
        self.poll_at = now + min((now - self.quiet_since) / 10, SLOWEST_POLL_S)
        request = _text(self.path) or self.done
        if request == self.done:
            return
        self.done, self.fast_poll_until = request, now + FAST_POLL_FOR_S
        if request == spool.STOP:
            copier.copy()
            copier.note({"type": "stopped"}, permanent=True)
        elif request.isdigit():
            copier.ring.ask(int(request) % (2 * spool.WITH_DUMPS))
            self.answer()
            copier.copy()
            copier.note({"type": "vitals", "round": int(request) % spool.WITH_DUMPS, **_vitals()})
        self.quiet_at = self.spool.last


def _text(path: str) -> Optional[str]:
    try:
        with open(path, encoding="ascii", errors="ignore") as file:
            return file.read(4096)
    except OSError:
        return None


def _vitals() -> Dict[str, Any]:
    threads: List[List[Any]] = []
    for name in os.listdir("/proc/self/task") if os.path.isdir("/proc/self/task") else ():
        fields = (_text("/proc/self/task/%s/stat" % name) or "").rpartition(")")[2].split()
        if len(fields) > 12:
            cpu_s = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            wait = (_text("/proc/self/task/%s/wchan" % name) or "").strip().lstrip("0")
            threads.append([int(name), fields[0], cpu_s, wait])
    return {"threads": threads, "terminal": os.isatty(0)}
