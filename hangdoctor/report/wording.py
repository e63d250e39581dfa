"""The phrases that all reports share, so that they name one thing in one way."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from hangdoctor.model.diagnosis import Diagnosis, Ending, Finding, GroupRef, Place, Verdict
from hangdoctor.model.ranks import named
from hangdoctor.model.stacks import PYTHON, TORCH, Frame, Stack

_LIBRARY_FOLDER = re.compile(r".*[/\\](?:(?:site|dist)-packages|lib(?:64)?[/\\]python\d\.\d+t?)[/\\]")
_DECORATOR = re.compile(r"wrap|decorat|^inner$|^<")


def relative(file: str, root: str | None) -> str:
    """The path below `root` if the file lies there, else as it was recorded."""
    prefix = (root or "").rstrip("/") + "/"
    return file[len(prefix) :] if root and prefix != "/" and file.startswith(prefix) else file


def located(frame: Frame, root: str | None) -> str:
    """`train.py:15 in log`. A library's file starts at its package."""
    file = relative(frame.file, root) if frame.package is None else _LIBRARY_FOLDER.sub("", frame.file, count=1)
    line = "" if frame.line is None else f":{frame.line}"
    return file + line + ("" if frame.function in (None, "<module>") else f" in {frame.function}")


def own_frames(stack: Stack | None) -> tuple[Frame, ...]:
    """The user's frames, innermost first, or the nearest thing to them."""
    return () if stack is None else stack.user or stack.outside_torch


@dataclass(frozen=True, slots=True)
class Detour:
    """The way from the user's line through a framework to the call."""

    entry: Frame  # the framework's function that the user called
    innermost: Frame  # the last frame outside torch


def detour(stack: Stack | None) -> Detour | None:
    """None where the user's code called torch itself, or is not on the stack."""
    if stack is None or not stack.user:
        return None
    inside = stack.frames[: stack.frames.index(stack.user[0])]
    frames = [frame for frame in inside if frame.package not in (TORCH, PYTHON)]
    if not frames:
        return None
    telling = [frame for frame in frames if frame.function and not _DECORATOR.search(frame.function)]
    return Detour(entry=(telling or frames)[-1], innermost=frames[0])


def fault_line(finding: Finding) -> tuple[str, int | None] | None:
    """The file and line to look at first."""
    if finding.excerpts:
        return finding.excerpts[0].file, finding.excerpts[0].line
    frames = [frame for label in finding.calls if label.stack for frame in label.stack.user]
    return (frames[0].file, frames[0].line) if frames else None


def group_name(group: GroupRef) -> str:
    if group.name == "0":
        return "the default group"
    name = f"group {(group.role or group.name or '')[:24]}".rstrip()
    return name if group.ranks is None else f"{name} ({named(group.ranks)})"


def whereabouts(place: Place) -> str:
    """`rank 3 (node-a, pid 4211, GPU 3)`."""
    facts = [place.host, place.pid and f"pid {place.pid}", place.gpu and f"GPU {place.gpu}"]
    known = ", ".join(str(fact) for fact in facts if fact)
    return f"rank {place.rank} ({known})" if known else f"rank {place.rank}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def distinct(texts: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(text for text in texts if text))


def title(diagnosis: Diagnosis, finding: Finding) -> str:
    """`deadlock (proven)` for the finding that stopped the job, else its kind and certainty."""
    stopped = diagnosis.job is not None and diagnosis.job.ended is Ending.DEADLOCK and finding is diagnosis.findings[0]
    return f"{'deadlock' if stopped else finding.kind.value} ({finding.certainty.value})"


def headline(diagnosis: Diagnosis) -> tuple[str, str]:
    """The first words of a report, and the rest of its first sentence."""
    if diagnosis.findings:
        return title(diagnosis, diagnosis.findings[0]), diagnosis.findings[0].message
    if diagnosis.verdict is Verdict.CLEAN:
        return "clean", f"no fault in {coverage(diagnosis)}"
    if not diagnosis.ranks_seen:
        return "inconclusive", "there is no evidence of any rank"
    return "inconclusive", f"{_ending(diagnosis)}no cause was found in {coverage(diagnosis)}"


def coverage(diagnosis: Diagnosis) -> str:
    """`78 calls of 3 ranks`."""
    seen, expected = diagnosis.ranks_seen, diagnosis.ranks_expected
    ranks = counted(seen, "rank") if expected is None or expected <= seen else f"{seen:,} out of {expected:,} ranks"
    return f"{counted(diagnosis.calls_seen, 'call')} of {ranks}" if diagnosis.calls_seen else f"the evidence of {ranks}"


def _ending(diagnosis: Diagnosis) -> str:
    job = diagnosis.job
    if job is None:
        return ""
    if job.ended is Ending.TIMEOUT:
        return "the job was stopped at the timeout, but "
    if job.ended is Ending.SIGNAL:
        return "a signal ended the job, and "
    return f"the job failed with exit code {job.exit_code}, but " if job.exit_code else ""
