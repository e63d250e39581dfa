"""What the caller of a watched job gets: messages while it runs, and an outcome. This imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from hangdoctor.model.diagnosis import Diagnosis, Gap, Job, Verdict


class Listener(Protocol):
    def say(self, line: str) -> None:
        """One line for the user."""

    def report(self, diagnosis: Diagnosis, *, stall: bool) -> None:
        """A report on a job that is left running: it has stalled, or computes wrong results."""


@runtime_checkable
class StatusListener(Listener, Protocol):
    def status(self, line: str | None) -> None:
        """How far a rehearsal has come, in place of the line before. None says that it is over."""


@runtime_checkable
class ResumeListener(Listener, Protocol):
    def resumed(self, diagnosis: Diagnosis) -> None:
        """A stall that was reported is over. The diagnosis has its time, and no finding."""


def show_status(listener: Listener, line: str | None) -> None:
    if isinstance(listener, StatusListener):
        listener.status(line)


@dataclass(frozen=True, slots=True)
class Outcome:
    diagnosis: Diagnosis
    folder: Path | None  # of the recording
    interrupted: bool = False  # by Ctrl-C
    told: bool = False  # the listener has already had a report with each of the findings
    reporter: str | None = None  # the other host that has printed this report, for the whole job


def inconclusive(job: Job, gap: Gap) -> Diagnosis:
    return Diagnosis(verdict=Verdict.INCONCLUSIVE, job=job, gaps=(gap,))
