"""Writes into the probe's log what only the stand-in knows."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import patches

PROBE = "_hangdoctor_probe"
QUIET_S = 0.5
# The probe's background thread wakes less often in a large job, whose ranks all share this machine.
TICK_PER_RANK_S, LONGEST_TICK_S = 0.005, 1.0


def _module(name: str) -> Any:
    return sys.modules.get(f"{PROBE}.{name}")


def recorder() -> Any:
    """The probe's, or None where it did not load."""
    return getattr(_module("boot"), "_recorder", None)


def install() -> None:
    if recorder() is None:
        return
    recorder().observes += ["stand-in", "streams"]
    if (size := os.environ.get("WORLD_SIZE", "")).isdecimal():
        background = _module("background")
        background.TICK_S = min(max(background.TICK_S, int(size) * TICK_PER_RANK_S), LONGEST_TICK_S)

    @patches.around(_module("dispatcher"), "_bucket")
    def past_our_frames(original: Any, state: Any, caller: FrameType | None) -> Any:
        """The probe knows DDP's buckets by the frame that makes the call, and our dispatch mode lies in between."""
        while caller is not None and _module("frames").is_ours(caller):
            caller = caller.f_back
        return original(state, caller)


def watch_start() -> None:
    """The probe records an exception before the first group only in the process that imported torch, not in a fork."""
    if recorder() is not None:
        _module("exits").watch_start(recorder())


def fact(kind: str, **fields: Any) -> None:
    """Write a permanent fact, and open the log if no group has yet."""
    own = recorder()
    if own is not None and own.open():
        own.attempt(own.state)
        own.attempt(lambda: own.fact(kind, True, **fields))


def here() -> list[list[Any]]:
    """The caller's stack, as facts hold one."""
    return _module("frames").here() if recorder() else []


def raised_at(error: BaseException) -> list[list[Any]]:
    return _module("frames").raised_at(error.__traceback__) if recorder() else []


def is_users(file: str) -> bool:
    return bool(_module("frames").is_users(file))


def newest_call() -> int:
    """The id of this thread's newest call, or 0."""
    own = recorder()
    return int(own.state().call) if own is not None and own.spool is not None else 0


def stack_id() -> int:
    """The caller's stack, as events name one."""
    own = recorder()
    return int(own.attempt(own.stack, own.spool, sys._getframe(1)) or 0) if own is not None else 0


def starts_after(call: int, earlier: int, stack: int) -> None:
    if 0 < earlier < call:
        _event("AFTER", call, stack, call - earlier)


def host_stops(call: int, stack: int, *, for_room: bool) -> None:
    if call:
        _event("HOST_STOP", call, stack, int(for_room))


def _event(kind: str, call: int, stack: int, value: int) -> None:
    own, wire = recorder(), _module("wire")
    if own is not None and (spool := own.spool) is not None:
        spool.event(getattr(wire, kind), 0, own.state().number, call & wire.LOW_BITS, stack, value & wire.LOW_BITS)


def report_pending(pending_of: Callable[[Any], list[tuple[int, int]] | None]) -> None:
    """Take the place of NCCL's Flight Recorder.

    `pending_of` gives, for a group, the times of the first and the last call of each run of unfinished ones.
    """

    class StandInReporter:
        def __init__(self, recorder: Any, spool: Any) -> None:
            self.recorder, self.spool = recorder, spool
            self.seen: object = None
            self.changed_s = 0.0
            self.written: object = None

        def tick(self) -> None:
            issued = self.recorder.issued()
            if issued != self.seen:
                self.seen, self.changed_s = issued, time.monotonic()
            elif time.monotonic() - self.changed_s >= QUIET_S:
                self.report()

        def report(self) -> None:
            at, issued = self.spool.last, self.recorder.issued()
            groups = [group for group in list(_module("groups").live.values()) if group.queued_calls()]
            found = [(group.number, pending_of(group.reference())) for group in groups]
            runs = [(number, [("pending", *run) for run in each]) for number, each in found if each is not None]
            calls = sum(group.queued_calls() for group in groups)
            if runs and (calls, issued, runs) != self.written:
                self.written = calls, issued, runs
                self.recorder.fact("queues", False, at=at, issued=issued, groups=runs)

        def save_dumps(self, folder: str, rank: int) -> None:
            """There are none."""

    if recorder() is not None:
        _module("progress").PendingCallsReporter = StandInReporter
