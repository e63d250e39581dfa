"""Turns the findings that the user has accepted into notes, and points out acceptances that match nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hangdoctor.model.diagnosis import Ending, Finding, Job, Note
from hangdoctor.settings import Acceptance


class AcceptanceFilter:
    """Remembers the findings that it has held back, for the notes."""

    def __init__(self, acceptances: Iterable[Acceptance], job: Job | None) -> None:
        self._notes: dict[Acceptance, list[Note]] = {acceptance: [] for acceptance in acceptances}
        self._job_passed = job is not None and job.ended == Ending.EXITED and not job.exit_code
        self._held = False

    @property
    def explains(self) -> bool:
        """Whether an accepted finding accounts for ranks that ended early in a job that passed."""
        return self._held and self._job_passed

    def sift(self, findings: Iterable[Finding], *, causes: bool = False) -> list[Finding]:
        """The findings that stand. The cause of a job that hung or failed always does."""
        standing = []
        for finding in findings:
            matching = [acceptance for acceptance in self._notes if _covers(acceptance, finding)]
            refused = causes and not self._job_passed
            for acceptance in matching:
                accepted = f"accepted {acceptance} ({acceptance.reason}): {finding.message}"
                refusal = f"{acceptance} is accepted only in a job that ends with code 0"
                self._notes[acceptance].append(Note(refusal) if refused else Note(accepted, accepted=True))
            if matching and not refused:
                self._held = True
            else:
                standing.append(finding)
        return standing

    def notes(self) -> Iterator[Note]:
        for acceptance, notes in self._notes.items():
            yield from notes or [unmatched(acceptance)]


def unmatched(acceptance: Acceptance) -> Note:
    return Note(f"the acceptance of {acceptance} matches no finding; if that is repaired, remove it")


def _covers(acceptance: Acceptance, finding: Finding) -> bool:
    """A place is the end of a file's path, with a line or a function after a colon if it is only part of the file."""
    if finding.kind.value != acceptance.kind:
        return False
    path, _, part = acceptance.place.removeprefix("./").partition(":")
    spots = [(f.file, f.line, f.function) for label in finding.calls if label.stack for f in label.stack.frames]
    spots += [(excerpt.file, excerpt.line, None) for excerpt in finding.excerpts]
    return any(
        (file == path or file.endswith(f"/{path}")) and part in ("", str(line), function)
        for file, line, function in spots
    )
