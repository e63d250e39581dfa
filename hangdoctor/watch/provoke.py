"""`--provoke`: rehearses a job, and if that is clean, repeats it once for each accident."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.provoked import plans, trials
from hangdoctor.analysis.provoked.trials import Trial
from hangdoctor.model.diagnosis import Diagnosis, Ending, Note, Verdict
from hangdoctor.rundir import Run
from hangdoctor.settings import Settings
from hangdoctor.sources.recording import reader
from hangdoctor.watch.outcome import Listener, Outcome, show_status
from hangdoctor.watch.reports import ReportWriter
from hangdoctor.watch.start import OUTPUT_NAME, supervise

NOT_TRIED = Note("no accident was provoked, since `--provoke` needs a run that is clean without any")


def rehearse(command: Sequence[str], settings: Settings, listener: Listener, *, own_process: bool) -> Outcome:
    """The repeats are recorded inside the first run's folder, whose report is on all of them."""
    first = supervise(command, settings, listener, own_process=own_process)
    assert first.folder is not None and settings.rehearsal is not None
    if first.diagnosis.verdict is Verdict.CLEAN:
        repeats = Repeats(command, settings, listener, first.folder, own_process)
        listener.say("the job is clean without an accident, and is now repeated with each")
        tried = []
        for trial in repeats.of(settings.rehearsal.provoke):
            listener.say(trial.summary)
            tried.append(trial)
        diagnosis = trials.combined(first.diagnosis, tried)
        if repeats.signalled:
            diagnosis = replace(diagnosis, job=repeats.signalled.diagnosis.job)
        outcome = Outcome(diagnosis, first.folder, bool(repeats.signalled and repeats.signalled.interrupted))
    else:
        outcome = replace(first, diagnosis=replace(first.diagnosis, notes=(*first.diagnosis.notes, NOT_TRIED)))
    ReportWriter(Run(first.folder), replace(settings, on_hang=None), listener).save_as("report", outcome.diagnosis)
    return outcome


class Repeats:
    def __init__(
        self, command: Sequence[str], settings: Settings, listener: Listener, folder: Path, own_process: bool
    ) -> None:
        self.command, self.settings, self.listener = command, settings, listener
        self.folder, self.own_process = folder, own_process
        self.first = _replay(folder)
        self.signalled: Outcome | None = None  # the repeat that a signal from outside ended, and with it the rest

    def of(self, accidents: Sequence[str]) -> Iterator[Trial]:
        for number, accident in enumerate(accidents, 1):
            chosen = plans.choose(self.first, accident)
            if not chosen:
                yield trials.impossible(accident, plans.why_none(self.first, accident))
            for plan in chosen:
                trial = self._repeat(plan, f"{accident} ({number} of {len(accidents)})")
                yield trial
                if self.signalled:
                    return
                if not trial.is_harmless:
                    break

    def _repeat(self, plan: plans.AccidentPlan, title: str) -> Trial:
        settings = replace(self.settings, dir=self.folder / f"provoked-{plan.accident}", on_hang=None)
        listener = _RepeatListener(self.listener, title)
        outcome = supervise(self.command, settings, listener, own_process=self.own_process, accident=asdict(plan))
        assert outcome.folder is not None
        diagnosis = outcome.diagnosis
        if outcome.interrupted or (diagnosis.job and diagnosis.job.ended is Ending.SIGNAL):
            self.signalled = outcome
            return trials.interrupted(plan.accident)
        return trials.judge(plan, self.first, _replay(outcome.folder), diagnosis, str(outcome.folder / OUTPUT_NAME))


class _RepeatListener:
    """Passes on only the progress, since there is one report, at the end."""

    def __init__(self, listener: Listener, title: str) -> None:
        self.listener, self.title = listener, title

    def say(self, line: str) -> None:
        pass

    def report(self, diagnosis: Diagnosis, *, stall: bool) -> None:
        pass

    def status(self, line: str | None) -> None:
        show_status(self.listener, line and f"{self.title}: {line}")


def _replay(folder: Path) -> Replay:
    replay = Replay()
    for evidence in reader.read(Run(folder)):
        replay.advance(evidence)
    return replay
