"""Remembers where the logs stood while the job was stalled, and cuts them there if the stall is what ends it.

The cut is written into the logs, so a later `analyze` sees what the final report saw.
"""

from __future__ import annotations

import contextlib
from typing import Any

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.summary import endings
from hangdoctor.analysis.summary.endings import Stall, StallState
from hangdoctor.model.diagnosis import Note
from hangdoctor.rundir import Run
from hangdoctor.sources.recording import reader
from hangdoctor.supervisor.collector import Collector
from hangdoctor.watch.clock import Clock

AFTERMATH_S = 10.0  # a job that still makes progress this long after what looked like its end has recovered
Cuts = list[tuple[str, dict[str, Any]]]  # a log's folder, and the fact that ends the log


class StallCheckpoint:
    def __init__(self, collector: Collector, clock: Clock) -> None:
        self.collector, self.clock = collector, clock
        self.notes: list[Note] = []  # one for each time that logs were cut
        self._signalled_ns: int | None = None
        self._stall: Stall | None = None
        self._cuts: Cuts = []
        self._state = StallState.UNCHANGED
        self._ending_since_s: float | None = None  # when the stall was first seen to be ending
        self._completions = 0
        self._nobody_waited_in: list[int] | None = None  # the rounds in which no rank was found waiting

    @property
    def cuts(self) -> Cuts:
        """Where the logs end, while a stalled job is being ended."""
        return self._cuts if self._state in (StallState.ENDED, StallState.SIGNALLED) else []

    @property
    def is_signalled(self) -> bool:
        """Whether the stalled job is being ended by a signal, so that ranks which move have not recovered."""
        return bool(self.cuts or self.notes) and self._signalled_ns is not None

    @property
    def awaits_watchdog(self) -> bool:
        """Whether ranks that have moved may only have been freed by the abort of their communicator."""
        return self._state is StallState.ENDING and self._stall is not None and self._stall.overdue

    def take_signal(self, time_ns: int) -> None:
        """Any thread may call this. Of the signals that a stalled job gets, the first is the one that counts."""
        if not self.is_signalled:
            self._signalled_ns = time_ns

    def follow(self, replay: Replay, *, stalled: bool) -> None:
        """Call this after each poll. Another node's ranks may be the ones that wait, and may die first."""
        if (stall := self._stall) is None:
            return
        self._state = endings.stall_state(replay, stall, self._signalled_ns)
        if self._state is StallState.UNCHANGED:
            if not stalled and stall.whole:
                self.forget()
        elif self._state is StallState.OVER or self._has_recovered(replay):
            self.forget()
        elif all(replay.processes[name].gone for name in stall.cuts):  # the launcher may be about to start others
            self.cut(replay)

    def remember(self, replay: Replay, cuts: Cuts, stalled_s: float, *, proven: bool, whole: bool) -> None:
        """The job is stalled. `cuts` were taken before the poll that `replay` has just had."""
        if self._state is not StallState.UNCHANGED or not cuts:
            return
        ids = {folder.rpartition("/")[2]: fact["at"] for folder, fact in cuts}
        stall = endings.stall_of(replay, ids, cuts[0][1]["time_ns"], stalled_s, proven=proven, whole=whole)
        if stall is not None and (self._stall or proven or not whole or self._anybody_waits(replay)):
            self._stall, self._cuts = stall, cuts

    def cut(self, replay: Replay) -> None:
        """The ranks, or their launcher, have ended. If that was the stall's doing, the logs now end at the stall."""
        if self._stall is not None and self.cuts:
            how = endings.how_it_ended(replay, self._stall)
            with contextlib.suppress(OSError):
                self.collector.write_cuts(self._cuts)
                self.notes.append(endings.note(how))
        self.forget()

    def forget(self) -> None:
        self._stall, self._cuts, self._state, self._ending_since_s = None, [], StallState.UNCHANGED, None

    def truncated_replay(self, run: Run, replay: Replay) -> Replay:
        """`replay` without what the cuts have taken off its logs."""
        if not self.notes:
            return replay
        again = Replay(replay.judging)
        for evidence in reader.read(run):
            again.advance(evidence)
        # Only `replay` knows of a disagreement that is older than what the logs still hold.
        lossy = any(process.lost_before for process in again.processes.values())
        forgotten = lossy and recordings.mismatches(replay).findings and not recordings.mismatches(again).findings
        return replay if forgotten else again

    def _has_recovered(self, replay: Replay) -> bool:
        self._ending_since_s = self.clock.now_s if self._ending_since_s is None else self._ending_since_s
        moved, self._completions = replay.completions != self._completions, replay.completions
        return self.clock.now_s - self._ending_since_s >= AFTERMATH_S and (moved or not self.cuts)

    def _anybody_waits(self, replay: Replay) -> bool:
        """This is not cheap, so it is asked once for each round of sampling."""
        rounds = [process.vitals[-1].round for process in replay.processes.values() if process.vitals]
        if rounds == self._nobody_waited_in:
            return False
        waits = recordings.anybody_waits(replay)
        self._nobody_waited_in = None if waits else rounds
        return waits
