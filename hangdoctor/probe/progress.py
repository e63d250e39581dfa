"""Learns from the Flight Recorder's entries which NCCL calls are still pending.

Reading entries holds the GIL and queries the CUDA events of unfinished work. So they are read only once the job has
made no NCCL call for a while, or when its stacks are asked for, and never where that could do harm.
"""

from __future__ import annotations

import os
import time
from typing import Any, Dict, List, Optional

from . import flight, groups, torch_compat
from .cuda import captures
from .recorder import Recorder
from .spool import Spool

QUIET_S = 2.0
BETWEEN_READS_S = 1.0
MOST_TIME_SHARE = 0.005  # of the time, for reads that nobody asked for


class PendingCallsReporter:
    def __init__(self, recorder: Recorder, spool: Spool) -> None:
        self.recorder, self.spool = recorder, spool
        self.calls = 0  # on backends that queue
        self.due_s: Optional[float] = None  # None while all of them are known to have completed
        self.not_before_s = 0.0
        self.written: Any = None

    def tick(self) -> None:
        calls, now_s = sum(group.queued_calls() for group in _queuing()), time.monotonic()
        if calls != self.calls:
            self.calls, self.due_s = calls, now_s + QUIET_S
        elif self.due_s is not None and now_s >= max(self.due_s, self.not_before_s):
            began_s = time.thread_time()
            self.report()
            self.not_before_s = now_s + (time.thread_time() - began_s) / MOST_TIME_SHARE

    def report(self) -> None:
        """Write what is pending, if that has changed."""
        watched = [group for group in _queuing() if group.queued_calls()]
        if not watched and self.written is None:
            return
        self.calls = sum(group.queued_calls() for group in watched)
        with captures.lock:
            at, issued, obstacle = self.spool.last, self.recorder.issued(), self._reason_not_to_read(watched)
            runs = {} if obstacle else _unfinished(watched)
        in_call = any(state.busy for state in list(self.recorder.threads.values()))
        pending = any(run[0] == flight.PENDING for each in runs.values() for run in each)
        self.due_s = time.monotonic() + BETWEEN_READS_S if obstacle or pending or in_call else None
        if len(runs) < len(watched):
            obstacle = obstacle or "the Flight Recorder is off or does not cover the backend"
        if (self.calls, issued, runs, obstacle) != self.written:
            self.written = self.calls, issued, runs, obstacle
            self.recorder.fact("queues", False, at=at, issued=issued, groups=sorted(runs.items()), reason=obstacle)

    def save_dumps(self, folder: str, rank: Any) -> None:
        watched = _queuing()
        with captures.lock:
            recorders = [] if self._reason_not_to_read(watched) else _recorders(watched)
            dumps = [torch_compat.flight_recorder_dump(name) for name in recorders]
        for number, dump in enumerate(filter(None, dumps)):
            os.makedirs(folder, 0o700, exist_ok=True)
            path = os.path.join(folder, "%d-%d_rank_%s" % (os.getpid(), number, rank))
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(dump)

    def _reason_not_to_read(self, watched: List[groups.RecordedGroup]) -> Optional[str]:
        """Why the recorder must not be read now."""
        if captures.running or captures.has_calls:
            return "the job captures CUDA graphs"
        # A dump walks, with no lock, tables into which torch inserts at these moments.
        if any(state.creating is not None or state.inside == 1 for state in list(self.recorder.threads.values())):
            return "a group or a communicator is being made"
        if any(group.flight_recorder == torch_compat.LEGACY for group in watched):
            # An entry that was never retired points to the events of a Work that may have been freed.
            if torch_compat.waits_block():
                return "`TORCH_NCCL_BLOCKING_WAIT` is set"
            if groups.any_ended[0] and not torch_compat.keeps_events():
                return "a group was destroyed with `TORCH_NCCL_CUDA_EVENT_CACHE` off"
        return None


def _queuing() -> List[groups.RecordedGroup]:
    return [group for group in list(groups.live.values()) if group.queuing]


def _recorders(watched: List[groups.RecordedGroup]) -> List[str]:
    return sorted({group.flight_recorder for group in watched if group.flight_recorder})


def _unfinished(watched: List[groups.RecordedGroup]) -> Dict[int, List[flight.Run]]:
    """By group number. A group of which the recorder says nothing is left out."""
    found = {}
    names = [group.name for group in watched]
    for recorder in _recorders(watched):
        own = [group for group in watched if group.flight_recorder == recorder and names.count(group.name) == 1]
        runs = flight.unfinished(recorder, {group.name: group.opened_ns for group in own})
        found.update({group.number: runs[group.name] for group in own if group.name in runs})
    return found
