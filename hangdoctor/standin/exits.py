"""Lets a process that ends well finish its queued work first, as its peers may still need that."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from typing import Any

from . import patches, streams, transport


class _ScriptExit:
    failed = False


@functools.cache
def install_once() -> None:
    """Call this once the probe has its own hooks in place, so that ours run first and are recorded."""

    @patches.around(sys, "exit")
    def note_failure(original: Any, status: Any = None) -> None:
        _ScriptExit.failed = bool(status)
        original(status)

    @patches.around(os, "_exit")
    def leave(original: Any, status: int) -> None:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if not status and caller.startswith("multiprocessing."):  # its forked children always end this way
            _finish()
        transport.flush()
        original(status)

    atexit.register(_finish)


def _finish() -> None:
    if not _ScriptExit.failed and not hasattr(sys, "last_value"):
        streams.stop_host(streams.end_of_process())
    transport.flush()
