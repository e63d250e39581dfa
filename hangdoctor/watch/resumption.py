"""A stall that has been reported, until the job moves again. Ranks that die or give up waiting have not moved."""

from __future__ import annotations

import time
from dataclasses import replace

from hangdoctor.analysis.summary.nodes import has_failed
from hangdoctor.model.diagnosis import Diagnosis, Job, Note, StallTime, Verdict
from hangdoctor.model.ranks import named
from hangdoctor.model.times import clock_text, length_text, time_of_day
from hangdoctor.watch.watcher import Watcher


class ReportedStall:
    def __init__(self, watcher: Watcher, report: Diagnosis) -> None:
        self.watcher, self.report = watcher, report
        self._stalled_s, self._no_progress_s = watcher.stalled_s, watcher.no_progress_s
        own_guess = time_of_day(time.time_ns() - int(self._no_progress_s * 1e9), time.localtime().tm_gmtoff)
        self.time = report.stall or StallTime(own_guess, self._no_progress_s)
        self._reported_s = time.monotonic()
        self._progress, self._completions = self._counters(), watcher.replay.completions
        self._failures = self._failed_waits()

    @property
    def is_over(self) -> bool:
        watcher = self.watcher
        if self._counters() == self._progress or any(map(has_failed, watcher.replay.processes.values())):
            return False
        completed = watcher.replay.completions != self._completions
        if watcher.stalled_s < self._stalled_s:
            return completed or self._failed_waits() == self._failures
        # One thread still waits, as a listener does for days, but the rest of the job moves.
        is_deadlocked = watcher.role.stall_state()[1]
        return completed and watcher.no_progress_s < self._no_progress_s and not is_deadlocked

    def all_clear(self) -> tuple[str, Diagnosis]:
        """A line for the user, and a report with no finding."""
        lasted_s = (self.time.lasted_s or 0) + time.monotonic() - self._reported_s
        awaited = self.report.findings[0].culprits if self.report.findings else ()
        stood = f"stood for {length_text(lasted_s)} from {clock_text(self.time.began)}"
        stood += f", waiting for {named(awaited)}" if awaited else ""
        report = Diagnosis(
            verdict=Verdict.INCONCLUSIVE,
            ranks_seen=self.report.ranks_seen,
            ranks_expected=self.report.ranks_expected,
            job=Job(),
            notes=(Note(f"the job {stood}, and then went on"),),
            stall=replace(self.time, lasted_s=lasted_s, resumed=True),
        )
        return f"the job is moving again; it {stood}", report

    def _counters(self) -> list[int]:
        return [self.watcher.replay.progress, sum(node.progress for node in self.watcher.role.other_nodes())]

    def _failed_waits(self) -> int:
        return sum(len(process.failed_waits) for process in self.watcher.replay.processes.values())
