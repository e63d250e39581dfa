"""Waits for work that touches the disk: for as long as it advances, however slowly, and no longer."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import psutil

from hangdoctor.supervisor import procfs

T = TypeVar("T")
STEP_S = 0.25


@dataclass(frozen=True, slots=True)
class GaveUp:
    reason: str


class DiskWait:
    """Gives up after `limit_s` in which the thread has used no CPU and the counter `progress_count` has not changed."""

    def __init__(self, limit_s: float, progress_count: Callable[[], int], interrupted: Callable[[], bool]) -> None:
        self.limit_s, self.progress_count, self.interrupted = limit_s, progress_count, interrupted

    def call(self, action: Callable[[], T]) -> T | GaveUp:
        results: list[T | GaveUp] = []

        def attempt() -> None:
            try:
                results.append(action())
            except Exception as error:
                results.append(GaveUp(repr(error)))

        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        return self.join(thread) or results[0]

    def join(self, thread: threading.Thread) -> GaveUp | None:
        """Time is counted in steps, so that none passes while this process is itself kept from running."""
        seen, waited_s, still_s = None, 0.0, 0.0
        while thread.is_alive():
            thread.join(STEP_S)
            earlier, seen = seen, (_cpu_used(thread), self.progress_count())
            waited_s += STEP_S
            still_s = still_s + STEP_S if seen == earlier and _state(thread) != "R" else 0
            if thread.is_alive() and still_s >= self.limit_s:
                return GaveUp(self._why_still(thread))
            if thread.is_alive() and waited_s >= self.limit_s and self.interrupted():
                return GaveUp("hangdoctor was told to end while it was still reading")
        return None

    def _why_still(self, thread: threading.Thread) -> str:
        if any(_state(each) == "D" for each in threading.enumerate()):
            return f"the disk has not answered for {self.limit_s:g} s"
        top = sys._current_frames().get(thread.ident or 0)
        where = f" at {os.path.basename(top.f_code.co_filename)}:{top.f_lineno}" if top else ""
        return f"hangdoctor stood still for {self.limit_s:g} s{where}"


def _cpu_used(thread: threading.Thread) -> object:
    """The scheduler counts nanoseconds, where psutil has only hundredths of a second."""
    counted = procfs.read("self", f"task/{thread.native_id}/schedstat")
    return counted or [each for each in psutil.Process().threads() if each.id == thread.native_id]


def _state(thread: threading.Thread) -> str | None:
    return procfs.thread_state("self", thread.native_id)[0]
