"""Plays a whole recording forward for a prediction, a window of each process's calls at a time.

A step that can be taken is taken and forgotten, so time is linear in the calls and few steps exist at once. Windows are
counted in calls, so nothing depends on how the evidence was cut into batches.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from hangdoctor.analysis.knowledge.rule import BlockingCondition
from hangdoctor.analysis.matching import thread_waits
from hangdoctor.analysis.matching.history import History
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.analysis.waits.lowering import Lowered, ProcessLowering
from hangdoctor.analysis.waits.solver import Absent, WaitStep, unfinished
from hangdoctor.analysis.waits.sync_points import SyncPoints
from hangdoctor.analysis.waits.wait_graph import WaitGraph
from hangdoctor.model.evidence import CallFlag, Table

FEWEST_CALLS, MOST_CALLS = 32, 256  # in a process's window
CALLS_OF_ALL = 8192
NO_END = np.iinfo("i8").max


class Playback:
    def __init__(self, replay: Replay, processes: Sequence[Process]) -> None:
        self.replay, self.processes = replay, processes
        self._host_waits = {process: thread_waits.host_waits(process) for process in processes}
        self._rewind()

    def _rewind(self) -> None:
        self._condition = max(BlockingCondition)
        self._size = max(FEWEST_CALLS, min(MOST_CALLS, CALLS_OF_ALL // max(len(self.processes), 1)))
        self._sync_points = SyncPoints(self.replay)
        self._sync_points.unread.update(self.processes)
        self._windows = [CallWindow(process, self._sync_points) for process in self.processes]

    def stalls(self, condition: BlockingCondition) -> Iterator[WaitGraph]:
        """The graph wherever steps are stuck whatever the later calls are, and then at the end.

        Each is valid until the next is asked for. Under a weaker condition than the last, it goes on where that ended.
        """
        if condition > self._condition:
            self._rewind()
        self._condition = condition
        while True:
            graph = self._play(condition)
            if not self._sync_points.unread:
                yield graph
                return
            if graph.stuck:
                yield graph
            self._size *= 2  # the call that frees them may lie beyond any window

    def _play(self, condition: BlockingCondition) -> WaitGraph:
        """Goes on until each process has been read to its end, or has a window's worth of steps that are held up."""
        while True:
            graph = self._take_steps(condition)
            unread = self._sync_points.unread
            free = [window for window in self._windows if window.process in unread and len(window.steps) < self._size]
            if not free:
                return graph
            for window in free:
                window.read(self._size)

    def _take_steps(self, condition: BlockingCondition) -> WaitGraph:
        steps = [*(step for window in self._windows for step in window.steps), *self._sync_points.close()]
        graph = WaitGraph(Lowered(self._sync_points, self._host_waits, steps), condition)

        def may_come(absent: Absent) -> bool:
            return not absent.unread and graph.may_come(absent)

        held_up = unfinished(steps, may_come, condition)
        for step in steps:
            if step not in held_up:
                step.taken, step.needs, step.sync_point = True, [], None
        steps[:] = [step for step in steps if not step.taken]
        self._sync_points.forget_taken()
        for window in self._windows:
            window.lowering.forget_taken()
        return graph


class CallWindow:
    """How far one process has been lowered."""

    def __init__(self, process: Process, sync_points: SyncPoints) -> None:
        self.process, self.lowering = process, ProcessLowering(process, sync_points)
        self._sync_points = sync_points
        self._row = self._id = 0
        wait_ids = process.history["wait_id"]
        waited = np.flatnonzero(wait_ids)
        self._waited = waited[np.argsort(wait_ids[waited], kind="stable")]
        self._wait_ids = wait_ids[self._waited]
        self._splits_a_batch = _inside_batches(process.history)

    @property
    def steps(self) -> list[WaitStep]:
        return self.lowering.steps.made

    def read(self, count: int) -> None:
        process, history = self.process, self.process.history
        end = min(self._row + count, history.size)
        while self._splits_a_batch[end]:
            end += 1
        low, high = self._id, int(history["id"][end]) if end < history.size else NO_END
        calls = process.calls(range(self._row, end))
        rows = self._waited[self._wait_ids.searchsorted(low) : self._wait_ids.searchsorted(high)]
        waited = [*process.calls(rows[rows < self._row]), *(call for call in calls if 0 < call.wait_id < high)]
        creations = [each for each in process.memberships.values() if low <= each.opening.at < high]
        self.lowering.take(creations, calls, waited, process.streams.stops_between(low, high))
        self._row, self._id = end, high
        self._sync_points.read_up_to[process] = high
        if end == history.size:
            self._sync_points.unread.discard(process)


def _inside_batches(history: History) -> Table:
    """For each row and for the end: whether some thread's batch has calls both before it and from it on."""
    carries_on = history["flags"] & (CallFlag.BATCHED | CallFlag.OPENS_BATCH).value == CallFlag.BATCHED.value
    changes = np.zeros(history.size + 1, np.int32)
    for thread in np.unique(history["thread"][carries_on]).tolist():
        rows = np.flatnonzero(history["thread"] == thread)
        joined = carries_on[rows[1:]]
        changes[rows[:-1][joined] + 1] += 1
        changes[rows[1:][joined] + 1] -= 1
    return np.asarray(changes.cumsum() > 0)
