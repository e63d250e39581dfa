"""Sees one job to its end. The main thread only waits and forwards signals, so no disk can block it."""

from __future__ import annotations

import signal
import subprocess
import threading
import time
from dataclasses import replace

import psutil

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.model.diagnosis import Diagnosis, Ending, Gap, Job, Note
from hangdoctor.rundir import Run
from hangdoctor.settings import Settings
from hangdoctor.supervisor import launch
from hangdoctor.supervisor.collector import Collector
from hangdoctor.supervisor.hold import Hold
from hangdoctor.supervisor.signals import ENDING, Forwarder
from hangdoctor.watch.cluster.watcher import RAS_S, VERDICT_S, JobWatcher
from hangdoctor.watch.disk_wait import DiskWait, GaveUp
from hangdoctor.watch.outcome import Listener, Outcome, inconclusive, show_status
from hangdoctor.watch.rehearsal import RehearsalWatcher
from hangdoctor.watch.reports import ReportWriter

PATIENCE_S = 10.0  # for disk work that no longer advances
GATE_PATIENCE_S = 600.0  # a gate is worth nothing without its verdict


class Supervision:
    def __init__(
        self,
        run: Run,
        settings: Settings,
        collector: Collector,
        listener: Listener,
        signals: Forwarder,
        hold: Hold | None = None,
    ) -> None:
        self.run, self.settings, self.collector = run, settings, collector
        self.listener, self.signals = listener, signals
        if settings.rehearsal:
            self.watcher: JobWatcher = RehearsalWatcher(run, settings, collector, self, hold)
        else:
            self.watcher = JobWatcher(run, settings, collector, self)
        self.reports = ReportWriter(run, settings, listener)
        self.restarted: list[Diagnosis] = []  # of the attempts that we ended for the launcher to restart
        self.done = threading.Event()
        self.stopped: Diagnosis | None = None
        self.failure: Gap | None = None
        self.signalled: tuple[int, signal.Signals] | None = None
        self.signal_noted = False
        self.unrelated_children: set[psutil.Process] = set()  # our children that are not the job's
        self.seen: set[psutil.Process] = set()

    def watch_to_the_end(self, child: subprocess.Popen[bytes], unrelated_children: set[psutil.Process]) -> Outcome:
        self.unrelated_children = unrelated_children
        self.seen.add(psutil.Process(child.pid))
        watching = threading.Thread(target=self._watch, name="hangdoctor-watcher", daemon=True)
        watching.start()
        self._wait(child)
        self.done.set()
        gave_up = self._disk_wait().join(watching)
        diagnosis = self._after_stop(child, self.stopped) if self.stopped else self._after_exit(child, gave_up)
        interrupted = self.signalled is not None and self.signalled[1] == signal.SIGINT
        told, reporter = self.watcher.has_reported(diagnosis), self.watcher.node.reporter
        return Outcome(diagnosis, self.run.path, interrupted, told, reporter.host if reporter else None)

    def say(self, line: str) -> None:
        self.listener.say(line)

    def status(self, line: str | None) -> None:
        show_status(self.listener, line)

    def report(self, diagnosis: Diagnosis, *, stall: bool) -> None:
        self.listener.report(diagnosis, stall=stall)
        if stall:
            self.reports.save(diagnosis)
            self.reports.call_hook(self.watcher.stalls)

    def resumed(self, diagnosis: Diagnosis) -> None:
        self.reports.resumed(diagnosis)

    def _report_stop(self, diagnosis: Diagnosis) -> None:
        if not (self.watcher.confirmation and self.watcher.has_reported(diagnosis)):
            self.listener.report(diagnosis, stall=True)

    def _wait(self, child: subprocess.Popen[bytes]) -> None:
        # `check` also waits for ranks that a successful launcher left in the background.
        while self.stopped is None and (child.poll() is None or self._has_ranks_left(child)):
            woken = self.signals.wakes_on_child_exit and child.returncode is None
            if received := self.signals.receive(0.4 if woken else 0.05):
                if received.name in ENDING:
                    self._take_signal(time.time_ns(), received)
                self.signals.forward(received, child)
            if self.signals.own_process:
                hooks = (hook.pid for hook in self.reports.hooks)
                launch.reap_orphans([child.pid, self.signals.witness_pid or 0, *hooks])
        if (received := self.signals.receive(0)) and received.name in ENDING:
            self._take_signal(time.time_ns() - int(1e9), received)

    def _has_ranks_left(self, child: subprocess.Popen[bytes]) -> bool:
        healthy = child.returncode == 0 and not self.signalled and not self.failure
        return self.settings.gate and healthy and bool(self.collector.processes())

    def _take_signal(self, time_ns: int, received: signal.Signals) -> None:
        self.signalled = time_ns, received
        self.watcher.checkpoint.take_signal(time_ns)

    def _watch(self) -> None:
        try:
            while not self.done.wait(self.watcher.pause_s):
                self._note_signal()
                if ended := self.watcher.tick():
                    if self.done.is_set():
                        return
                    diagnosis = self.watcher.final_diagnosis(ended)
                    if not self.watcher.restarts:
                        self.stopped = diagnosis
                        return
                    self._restart(diagnosis)
        except Exception as error:  # our failure is never the job's
            self.failure = Gap(f"hangdoctor failed and stopped watching: {error!r}", "please report this")
            self.listener.say(self.failure.message)
            self.watcher.give_up()
            if self.settings.gate:  # a gate must still end
                self.stopped = inconclusive(Job(Ending.TIMEOUT), self.failure)
        finally:
            self.signals.wake()

    def _note_signal(self) -> None:
        """SIGKILL may follow at any moment, so all that is known is saved now."""
        if self.signalled and not self.signal_noted:
            self.signal_noted, job = True, Job(Ending.SIGNAL, None, self.signalled[0])
            self.watcher.signalled(job)
            self.reports.save(recordings.diagnose(self.watcher.replay, job, interim=True))

    def _restart(self, diagnosis: Diagnosis) -> None:
        stem = f"report-attempt-{len(self.restarted)}"
        self.restarted.append(diagnosis)
        self.reports.save_as(stem, diagnosis)
        if self.watcher.node.reporter is None:
            self._report_stop(diagnosis)
            self.reports.call_hook(self.watcher.stalls, stem)
        self.say(f"ending the ranks for the launcher to restart them; the report is in {self.run.path / stem}.txt")
        self.watcher.prepare_to_signal()
        ranks = self.collector.processes()
        launch.end(lambda: launch.family(ranks), self.settings.grace_s)
        self.watcher.begin_attempt()

    def _after_stop(self, child: subprocess.Popen[bytes], diagnosis: Diagnosis) -> Diagnosis:
        if diagnosis.job and diagnosis.job.ended is Ending.EXITED:
            return self._after_last_step(child, diagnosis)
        if not self.settings.gate and self.watcher.node.reporter is None:
            self._report_stop(diagnosis)
        self._disk_wait().call(lambda: self._save_last(diagnosis))
        if self.watcher.node.reporter is None:
            self.reports.call_hook(self.watcher.stalls)
        if not self.failure:
            self._disk_wait(RAS_S + PATIENCE_S).call(self.watcher.prepare_to_signal)
        launch.end(self._processes, self.settings.grace_s)
        child.poll()
        self._disk_wait().call(self.collector.settle)
        self.reports.await_hooks(max(self.settings.grace_s, PATIENCE_S))
        return diagnosis

    def _after_last_step(self, child: subprocess.Popen[bytes], diagnosis: Diagnosis) -> Diagnosis:
        launch.kill(self._processes)
        child.poll()
        self._disk_wait().call(lambda: self._save_last(diagnosis))
        self._disk_wait().call(self.collector.settle)
        return diagnosis

    def _after_exit(self, child: subprocess.Popen[bytes], gave_up: GaveUp | None) -> Diagnosis:
        code = launch.shell_code(child.returncode)
        by_signal = self.signalled is not None and (code != 0 or time.time_ns() - self.signalled[0] < 60e9)
        job = Job(Ending.SIGNAL if by_signal else Ending.EXITED, code, self.signalled[0] if self.signalled else None)
        outcome: Diagnosis | GaveUp | None = inconclusive(job, self.failure) if self.failure else gave_up
        if outcome is None:
            limit_s = GATE_PATIENCE_S if self.settings.gate else PATIENCE_S
            limit_s += 2 * VERDICT_S if self.watcher.node.peers else 0
            outcome = self._disk_wait(limit_s).call(lambda: self._conclude(job))
        if self.settings.gate:
            launch.end(self._processes, self.settings.grace_s)
            self._disk_wait().call(self.collector.settle)
        self.reports.await_all_clear(PATIENCE_S)
        if isinstance(outcome, Diagnosis):
            return outcome
        advice = f"run `hangdoctor analyze {self.run.path}`"
        return inconclusive(job, Gap(f"the recording could not be judged: {outcome.reason}", advice))

    def _disk_wait(self, limit_s: float = PATIENCE_S) -> DiskWait:
        return DiskWait(limit_s, lambda: self.collector.copied, self._is_told_to_end)

    def _is_told_to_end(self) -> bool:
        received = self.signals.receive(0)
        return received is not None and received.name in ENDING

    def _conclude(self, job: Job) -> Diagnosis:
        self._note_signal()
        diagnosis = self.watcher.conclude(job)
        if self.restarted and not self.watcher.replay.processes:  # the launcher did not start them again
            diagnosis = self.restarted[-1]
        elif self.restarted:
            note = Note(f"{len(self.restarted)} earlier attempts ended in a deadlock: see report-attempt-*.txt")
            diagnosis = replace(diagnosis, notes=(*diagnosis.notes, note))
        self._save_last(diagnosis)
        return diagnosis

    def _save_last(self, diagnosis: Diagnosis) -> None:
        self.reports.save(diagnosis)
        if not self.failure:
            self.watcher.save_last_status()

    def _processes(self) -> list[psutil.Process]:
        self.seen.update(self.collector.processes())
        if self.signals.own_process:
            ours = {self.signals.witness_pid, self.collector.health.pid, *(hook.pid for hook in self.reports.hooks)}
            self.seen.update(child for child in psutil.Process().children() if child.pid not in ours)
        return launch.family(self.seen - self.unrelated_children)
