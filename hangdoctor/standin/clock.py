"""Clocks that can jump ahead for the job's code and its frameworks. Python, torch and the probe keep the true time.

They are put in place before the script starts, which may take `time` from its module before it imports torch.
"""

from __future__ import annotations

import ctypes
import datetime
import functools
import gc
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

JUMP_S = 7 * 24 * 3600  # longer than any period of checkpoints, and than most jobs' time limits
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/")

on_read: Callable[[str, int], bool] | None = None  # gets the line that reads a clock, and says whether it is ahead
has_jumped = False


def install() -> None:
    for name in ("time", "monotonic", "perf_counter"):
        setattr(time, name, _JumpingClock(getattr(time, name), JUMP_S))
        setattr(time, f"{name}_ns", _JumpingClock(getattr(time, f"{name}_ns"), JUMP_S * 10**9))
    # A subclass in the place of `datetime` would break `type(x) is datetime` and pickles, so the class is changed.
    members = gc.get_referents(vars(datetime.datetime))[0]
    for name in ("now", "utcnow"):
        members[name] = classmethod(_jumping_method(members[name]))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


class _JumpingClock:
    """No function, which would become a method where a class keeps it."""

    def __init__(self, true: Callable[[], float], jump: int) -> None:
        self._true, self._jump = true, jump
        functools.update_wrapper(self, true)

    def __call__(self) -> float:
        return self._true() + self._jump if _is_ahead() else self._true()

    def __reduce__(self) -> str:
        return self._true.__name__


def _jumping_method(true: Any) -> Any:
    def now(cls: Any, *args: Any, **kwargs: Any) -> Any:
        moment = true(cls, *args, **kwargs)
        return moment + datetime.timedelta(seconds=JUMP_S) if _is_ahead() else moment

    return now


def _is_ahead() -> bool:
    reader = sys._getframe(1).f_back
    if on_read is None or reader is None or not _is_the_jobs(reader.f_code.co_filename):
        return False
    return on_read(reader.f_code.co_filename, reader.f_lineno)


@functools.cache
def _is_the_jobs(file: str) -> bool:
    torchs = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    is_standard = file.startswith(_STANDARD) and not _INSTALLED.search(file)
    return not is_standard and not file.startswith((_OURS, torchs, "<frozen "))
