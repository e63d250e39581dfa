"""Learns what a backend that returns early has completed, from counters that it keeps anyway.

Nothing here queries a CUDA event or holds a Work, and all of it pauses while a CUDA graph is being captured.
"""

from __future__ import annotations

import os
from typing import Any, Callable, Dict, Optional, Set, Tuple

from . import groups, torch_compat, wire
from .recorder import Recorder
from .spool import Spool

Counts = Dict[Tuple[str, str], Tuple[int, int]]
_capturing: Set[int] = set()
_ever_captured = [False]


def watch_captures() -> None:
    graph = getattr(getattr(torch_compat.torch(), "cuda", None), "CUDAGraph", None)

    def beginning(original: Any) -> Callable[..., Any]:
        def begin(self: Any, *args: Any, **kwargs: Any) -> Any:
            _capturing.add(id(self))
            _ever_captured[0] = True
            return original(self, *args, **kwargs)

        return begin

    def ending(original: Any) -> Callable[..., Any]:
        def end(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(self, *args, **kwargs)
            finally:
                _capturing.discard(id(self))

        return end

    torch_compat.replace(graph, "capture_begin", beginning)
    torch_compat.replace(graph, "capture_end", ending)


def before(group: groups.Group, flags: int) -> Optional[Counts]:
    """The counters name no group, so a group's are those that appear with its first plain call."""
    if _capturing or flags & (wire.CAPTURED | wire.BATCHED):
        return None
    return _read()


def after(group: groups.Group, earlier: Counts) -> None:
    moved = [key for key, counts in _read().items() if counts[0] != earlier.get(key, (None,))[0]]
    taken = {other.counter_key for other in list(groups.live.values())}
    moved = [key for key in moved if key not in taken]
    group.counter_tries += 1
    if moved and len({key[1] for key in moved}) == 1:  # two names may lead to one recorder
        group.counter_key = moved[0]
    elif group.counter_tries >= 8:
        group.counter_key = False


class Reporter:
    """Writes a group's counters when they have changed, and all of them when asked."""

    def __init__(self, recorder: Recorder, spool: Spool) -> None:
        self.recorder, self.spool = recorder, spool
        self.written: Dict[int, Tuple[int, int]] = {}

    def report(self, everything: bool = False) -> None:
        watched = [group for group in list(groups.live.values()) if group.counter_key]
        if _capturing or not watched:
            return
        # The counters cover the calls that had returned before they were read, and no call is known to follow them.
        covers = self.spool.last
        counts = _read()
        exact = covers == self.spool.last
        for group in watched:
            now = counts.get(group.counter_key)
            if now is not None and (everything or self.written.get(group.number) != now):
                self.written[group.number] = now
                fields = {"group": group.number, "enqueued": now[0], "completed": now[1]}
                self.recorder.fact("counters", False, at=covers, exact=exact, **fields)

    def save_dumps(self, folder: str, rank: Any) -> None:
        """Only for a job that has never captured a graph: a capture could begin while the dump queries events."""
        if _ever_captured[0] or not any(group.returns_early for group in list(groups.live.values())):
            return
        os.makedirs(folder, 0o700, exist_ok=True)
        for number, dump in enumerate(torch_compat.flight_recorder_dumps()):
            path = os.path.join(folder, "%d-%d_rank_%s" % (os.getpid(), number, rank))
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(dump)


def _read() -> Counts:
    try:
        return torch_compat.counters()
    except (TypeError, RuntimeError, KeyError):  # a release whose dump takes other arguments
        return {}
