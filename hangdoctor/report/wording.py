"""The phrases that all reports share, so that they name one thing in one way."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile

from hangdoctor.model.diagnosis import (
    Certainty,
    Citation,
    Diagnosis,
    Ending,
    Finding,
    GroupRef,
    Kind,
    Label,
    Place,
    ThreadStack,
    Verdict,
    WorldId,
)
from hangdoctor.model.ranks import named
from hangdoctor.model.stacks import Frame, Stack

_LIBRARY_FOLDER = re.compile(r".*[/\\](?:(?:site|dist)-packages|lib(?:64)?[/\\]python\d\.\d+t?)[/\\]")
_ACCIDENTS = {
    "oom": "runs out of memory",
    "nan": "gets a NaN loss",
    "short-data": "runs out of data",
    "clock": "sees its clock jump ahead",
}


def relative(file: str, root: str | None) -> str:
    """The path below `root` if the file lies there, else as it was recorded."""
    prefix = (root or "").rstrip("/") + "/"
    return file[len(prefix) :] if root and prefix != "/" and file.startswith(prefix) else file


def file_and_line(file: str, line: int | None, root: str | None) -> str:
    return relative(file, root) + ("" if line is None else f":{line}")


def located(frame: Frame, root: str | None, *, with_function: bool = True) -> str:
    """`train.py:15 in log`. A library's file starts at its package."""
    file = relative(frame.file, root) if frame.package is None else _LIBRARY_FOLDER.sub("", frame.file, count=1)
    function = f" in {frame.function}" if with_function and frame.function not in (None, "<module>") else ""
    return file_and_line(file, frame.line, None) + function


def own_frames(stack: Stack | None) -> tuple[Frame, ...]:
    """The user's frames, innermost first. If there are none, the frames outside torch."""
    if stack is None:
        return ()
    in_test = takewhile(lambda frame: frame.package != "_pytest", stack.frames)  # what runs a test is not its code
    return tuple(frame for frame in in_test if frame.package is None) or stack.user or stack.outside_torch


@dataclass(frozen=True, slots=True)
class FrameworkPath:
    """The frames of a framework that lie between the user's line and the call."""

    entry: Frame  # the framework's function that the user called
    innermost: Frame  # the last frame outside torch

    def text(self, root: str | None) -> str:
        package = "" if self.innermost.package == self.entry.package else f" of {self.innermost.package}"
        return f"`{self.entry.function}` of {self.entry.package}, now at {located(self.innermost, root)}{package}"


def framework_path(stack: Stack | None) -> FrameworkPath | None:
    """None where the user's code called torch itself, or is not on the stack."""
    entry = stack.library_entry if stack else None
    return FrameworkPath(entry, innermost=stack.in_library[0]) if stack and entry else None


def fault_line(finding: Finding) -> tuple[str, int | None] | None:
    """The file and line of the call at fault. The first excerpt, if there is one, picks among its frames."""
    frames = [frame for label in finding.calls if label.stack for frame in label.stack.user]
    if finding.excerpts:
        excerpt = finding.excerpts[0]
        shown = [frame.line for frame in frames if frame.file == excerpt.file and frame.line in dict(excerpt.lines)]
        return excerpt.file, shown[0] if shown and excerpt.line not in shown else excerpt.line
    return (frames[0].file, frames[0].line) if frames else None


def group_name(group: GroupRef) -> str:
    if group.name == "0":
        return "the default group"
    name = f"group {(group.role or group.name or '')[:40]}".rstrip()
    return name if group.ranks is None else f"{name} ({named(group.ranks)})"


def rank_with_place(place: Place) -> str:
    """`rank 3 (node-a, pid 4211, GPU 3)`."""
    facts = [place.host, place.pid and f"pid {place.pid}", place.gpu and f"GPU {place.gpu}"]
    known = ", ".join(str(fact) for fact in facts if fact)
    return f"rank {place.rank} ({known})" if known else f"rank {place.rank}"


def details(finding: Finding) -> list[str]:
    """The finding's details, then the inferred or predicted rules that it rests on and does not yet quote."""
    lines = list(finding.details)
    if finding.excerpts and not finding.excerpts[0].observed:
        lines.insert(0, f"line {finding.excerpts[0].line} is only a candidate: no record shows that it is the cause")
    for edge in finding.edges:
        trusted = edge.inferred or finding.certainty is Certainty.PREDICTED
        if trusted and edge.rule and not any(edge.rule in text for text in (finding.message, *finding.details)):
            lines.append(edge.rule + (" (inferred)" if edge.inferred else ""))
    if finding.world != WorldId() and not finding.citations:  # a finding from logs names its run itself
        lines.append(f"this is world {finding.world.index} of attempt {finding.world.attempt}, counted from 0")
    return distinct(lines)


def culprits(finding: Finding, most: int) -> str:
    places = {place.rank: place for place in finding.places}
    is_placed = any(place.pid or place.gpu for place in finding.places) or len(finding.places) == 1
    if is_placed and len(finding.culprits) <= most and places.keys() >= set(finding.culprits):
        return ", ".join(rank_with_place(places[rank]) for rank in finding.culprits)
    hosts = distinct(place.host for place in finding.places)
    others = f" and {len(hosts) - most} more hosts" if len(hosts) > most else ""
    return named(finding.culprits) + (f" on {', '.join(hosts[:most])}{others}" if hosts else "")


def thread_name(thread: ThreadStack) -> str:
    name = f", thread {thread.thread}" if thread.thread not in (None, "MainThread") else ""
    return named(thread.ranks) + name + (f" ({thread.state})" if thread.state else "")


def who(label: Label) -> str:
    return named(label.ranks) + (f", thread {label.thread}" if label.thread else "")


def position(label: Label, *, index: bool = True, group: bool = True) -> str:
    """`call 26 of the default group`, or the part of it that was asked for."""
    noun = "message" if (label.op or "").removeprefix("i").startswith(("send", "recv")) else "call"
    call = f"{noun} {label.index}" if index and label.index is not None else ""
    if group and label.group is not None:
        return f"{call} of {group_name(label.group)}" if call else f"on {group_name(label.group)}"
    return call


def may_be_slow(finding: Finding) -> bool:
    """Whether its culprits may have done nothing wrong but take long."""
    return finding.kind is Kind.RANK_STUCK and finding.certainty is not Certainty.PROVEN


def role_of_culprits(finding: Finding) -> str:
    return "waited for" if may_be_slow(finding) else "at fault"


def guilty(finding: Finding, ranks: Collection[int]) -> bool:
    return bool(ranks) and set(finding.culprits).issuperset(ranks)


def cited(citation: Citation, root: str | None) -> str:
    place = file_and_line(citation.file, citation.line, root)
    return f"{place}: {citation.text}" if citation.text else place


def observations(diagnosis: Diagnosis) -> list[str]:
    """With their lines of the log. Of the one that the headline holds, only the line is left."""
    texts = []
    for position, each in enumerate(diagnosis.observations):
        place = each.citation and cited(each.citation, diagnosis.root)
        if position or diagnosis.findings:
            texts.append(f"{each.message}, at {place}" if place else each.message)
        elif place:
            texts.append(f"see {place}")
    return texts


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def distinct(texts: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(text for text in texts if text))


def title(diagnosis: Diagnosis, finding: Finding) -> str:
    """`deadlock (proven)` for the finding that stops the job, else its kind and certainty."""
    stopped = diagnosis.job is not None and diagnosis.job.ended is Ending.DEADLOCK
    deadlock = (stopped or diagnosis.deadlocked) and finding is diagnosis.findings[0]
    return f"{'deadlock' if deadlock else finding.kind.value} ({finding.certainty.value})"


def statement(finding: Finding) -> str:
    """Its message, after its premise if it has one: `if rank 1 runs out of memory in step 2, then ...`."""
    premise = finding.premise
    if premise is None:
        return finding.message
    accident = _ACCIDENTS.get(premise.accident, f"has the accident `{premise.accident}`")
    when = "" if premise.step is None else f" in step {premise.step}"
    return f"if rank {premise.rank} {accident}{when}, then {finding.message}"


def headline(diagnosis: Diagnosis) -> tuple[str, str]:
    """The first words of a report, and the rest of its first sentence."""
    if diagnosis.findings:
        return title(diagnosis, diagnosis.findings[0]), statement(diagnosis.findings[0])
    if diagnosis.verdict is Verdict.CLEAN:
        return "clean", f"no fault in {coverage(diagnosis)}"
    if diagnosis.limits:
        return "inconclusive", "the rehearsal met a limit of its own, which says nothing against the job"
    if diagnosis.observations:
        return "inconclusive", diagnosis.observations[0].message
    if not diagnosis.ranks_seen and diagnosis.job and diagnosis.job.ended is Ending.EXITED and diagnosis.job.exit_code:
        return "inconclusive", f"the job failed with exit code {diagnosis.job.exit_code}, and no group was recorded"
    if not diagnosis.ranks_seen:
        return "inconclusive", "there is no evidence of any rank"
    return "inconclusive", f"{_ending(diagnosis)}no cause was found in {coverage(diagnosis)}"


def coverage(diagnosis: Diagnosis) -> str:
    """`78 calls of 3 ranks`, and for a clean rehearsal ` on stand-in GPUs, over 20 optimizer steps`."""
    seen, expected = diagnosis.ranks_seen, diagnosis.ranks_expected
    ranks = counted(seen, "rank") if expected is None or expected <= seen else f"{seen:,} out of {expected:,} ranks"
    calls = (
        f"{counted(diagnosis.calls_seen, 'call')} of {ranks}" if diagnosis.calls_seen else f"the evidence of {ranks}"
    )
    if diagnosis.coverage is None or diagnosis.verdict is not Verdict.CLEAN:
        return calls
    steps = diagnosis.coverage.steps
    taken = (
        "" if steps is None else f", over {counted(steps, 'optimizer step')}" if steps else ", with no optimizer step"
    )
    return f"{calls} on stand-in GPUs{taken}"


def covered_lines(diagnosis: Diagnosis) -> tuple[str, str, list[str]] | None:
    """For a clean rehearsal: a lead, a sentence on the user's communicating lines, and those that never ran."""
    covered = diagnosis.coverage
    if covered is None or not covered.lines or diagnosis.verdict is not Verdict.CLEAN:
        return None
    total = counted(covered.lines, "communicating line")
    if not covered.never_ran:
        return "covered", f"{'the' if covered.lines == 1 else 'all'} {total} found in your files ran", []
    lines = [f"{file_and_line(each.file, each.line, diagnosis.root)}: {each.text}" for each in covered.never_ran]
    some = "" if covered.lines == 1 else f"{len(lines):,} of "
    return "not covered", f"{some}the {total} found in your files never ran on any rank", lines


def _ending(diagnosis: Diagnosis) -> str:
    job = diagnosis.job
    if job is None:
        return ""
    if job.ended is Ending.TIMEOUT:
        return "the job was stopped at the timeout, but "
    if job.ended is Ending.SIGNAL:
        return "a signal ended the job, and "
    return f"the job failed with exit code {job.exit_code}, but " if job.exit_code else ""
