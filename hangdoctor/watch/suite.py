"""Watches the ranks that a test runner's tests start, one phase of a test at a time. It never ends the runner.

All tests record into one run folder, because a rank may outlive the test that started it. Whenever no rank is alive,
the logs are cleared and the replay starts afresh. Until then, a finding belongs to the test in which it first shows.
"""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from hangdoctor import rundir
from hangdoctor.analysis.waits.proof import may_be_deadlocked
from hangdoctor.model.diagnosis import Certainty, Diagnosis, Ending, Finding, Job, Kind, Verdict
from hangdoctor.report import FORMATS
from hangdoctor.rundir import Run
from hangdoctor.settings import Settings
from hangdoctor.supervisor import launch
from hangdoctor.supervisor.collector import Collector
from hangdoctor.watch.outcome import Listener
from hangdoctor.watch.watcher import TICK_S, Watcher

LAST_LOOK_S = 5.0  # how long a phase that has ended waits for the proof of a suspected deadlock
_RANK_ENDINGS = (Kind.RANK_CRASHED, Kind.RANK_EXITED)


class Suite:
    def __init__(
        self, run: Run, settings: Settings, collector: Collector, listener: Listener, runner: psutil.Process
    ) -> None:
        self.run, self.settings, self.collector, self.listener, self.runner = run, settings, collector, listener, runner
        self.phase: str | None = None  # setup, call or teardown
        self.exempt = True  # between phases, and in a test that is marked `no_hangdoctor`
        self.stopped: Diagnosis | None = None  # why this phase's ranks were stopped
        self.has_new_trouble = False  # in the phase that has ended, a rank died or was refused a feature
        self.before_stop: Callable[[], None] = lambda: None
        self._judged = (0, 0, 0)  # the state at the end of the previous phase
        self._start_afresh()
        self._progress_before, self._children_before = 0, set(runner.children())

    def begin(self, phase: str, exempt: bool) -> None:
        self.phase, self.exempt, self.stopped, self._debugging = phase, exempt, None, False
        if phase == "setup":
            self._progress_before = self._watcher.replay.progress
            self._children_before = set(self.runner.children())
        self._watcher.timeouts.restart()

    def hold_timeouts(self) -> None:
        """The runner has entered a debugger."""
        self._debugging = True

    def tick(self) -> None:
        if self.exempt or self._frozen:
            self._watcher.poll()
            return
        # Ranks that are kept for later tests idle, rightly, through a test that does not use them.
        timed = self._watcher.replay.progress != self._progress_before and not self._debugging
        self._watch(self.settings if timed else replace(self.settings, timeout_s=None))

    def other_ranks(self) -> list[psutil.Process]:
        """The live ranks but for the runner itself."""
        self.collector.settle()
        return [process for process in self.collector.processes() if process != self.runner]

    def end(self, *, passed: bool) -> Diagnosis | None:
        """What the phase has shown, with only the findings that are new. None if no rank did anything in it."""
        self.collector.settle()
        self._watcher.poll()
        # A test that gave up on its ranks must not leave their deadlock to the next one.
        deadline = time.monotonic() + LAST_LOOK_S
        while not self._frozen and self._moved() and may_be_deadlocked(self._watcher.replay):
            self._watch(replace(self.settings, timeout_s=None))
            time.sleep(TICK_S)
            if time.monotonic() > deadline and self._watcher.confirmation is None:
                break
        diagnosis = self.stopped or (self._judge(passed) if self._moved() and not self._frozen else None)
        self.has_new_trouble = self._state()[1:] != self._judged[1:]
        self._judged, self.phase, self.exempt = self._state(), None, True
        return diagnosis

    def keep(self, diagnosis: Diagnosis) -> Path:
        """Copies the logs into a run folder of their own, with the reports. Raises OSError if it cannot."""
        kept = rundir.create(self.settings.dir)
        with self.collector.ranks():
            shutil.copytree(self.run.logs, kept.logs, dirs_exist_ok=True)
            shutil.copytree(self.run.sources, kept.sources, dirs_exist_ok=True)
        if self.run.rehearsal.exists():
            kept.rehearsal.parent.mkdir()
            shutil.copyfile(self.run.rehearsal, kept.rehearsal)
        job = diagnosis.job or Job()
        kept.save_json(kept.ending.name, {"ended": job.ended, "exit_code": job.exit_code})
        for name, format in (("report.txt", "text"), ("report.json", "json"), ("report.html", "html")):
            kept.save(name, FORMATS[format](diagnosis))
        return kept.path

    def clear_ended_logs(self) -> None:
        with self.collector.ranks() as ranks:
            if ranks or not self._watcher.replay.processes:
                return
            for name in self._watcher.replay.processes:
                shutil.rmtree(self.run.logs / name, ignore_errors=True)
        self._start_afresh()

    def end_ranks(self) -> None:
        """Also the launchers that this test has started: they would wait for the ranks, or start them again."""
        known = set(self.other_ranks())
        for rank in list(known):
            with contextlib.suppress(psutil.Error):
                parents = rank.parents()
                launchers = parents[: parents.index(self.runner)] if self.runner in parents else []
                if launchers and launchers[-1] not in self._children_before:
                    known.update(launchers)
        launch.end(lambda: launch.family(known), self.settings.grace_s)

    def _start_afresh(self) -> None:
        self._watcher = Watcher(self.run, self.settings, self.collector, self.listener)
        self._told: set[object] = set()
        self._frozen = self._debugging = False
        self._progress_before, self._judged = 0, self._state()

    def _state(self) -> tuple[int, int, int]:
        processes = self._watcher.replay.processes.values()
        gone, refusals = sum(each.gone for each in processes), sum(len(each.refusals) for each in processes)
        return self._watcher.replay.progress, gone, refusals

    def _moved(self) -> bool:
        return self._state() != self._judged

    def _watch(self, settings: Settings) -> None:
        self._watcher.settings = settings
        if ended := self._watcher.judge():
            diagnosis = self._watcher.final_diagnosis(ended)
            self.stopped = replace(diagnosis, findings=self._new(diagnosis.findings) or diagnosis.findings)
            self._frozen = True
            self.before_stop()
            self.end_ranks()

    def _judge(self, passed: bool) -> Diagnosis:
        diagnosis = self._watcher.role.diagnose(Job(Ending.EXITED, 0 if passed else 1))
        findings = diagnosis.findings
        if self.other_ranks():  # they may be waiting for the next test, which looks like being stuck
            findings = tuple(finding for finding in findings if finding.certainty != Certainty.LIKELY)
            if diagnosis.ranks_seen == diagnosis.ranks_expected:  # nor is it a gap that their logs have no end
                diagnosis = replace(diagnosis, gaps=diagnosis.limits)
        findings = self._new(findings)
        if self.phase == "teardown":  # where ranks are ended, by whatever means
            findings = tuple(finding for finding in findings if finding.kind not in _RANK_ENDINGS)
        verdict = Verdict.INCONCLUSIVE if diagnosis.findings and not findings else diagnosis.verdict
        return replace(diagnosis, verdict=verdict, findings=findings)

    def _new(self, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        keyed = {(each.kind, each.world, frozenset(label.stack for label in each.calls)): each for each in findings}
        new = tuple(finding for key, finding in keyed.items() if key not in self._told)
        self._told.update(keyed)
        return new
