"""Judges what text states: consoles, NCCL's logs, RAS answers and stack dumps. Pure, like all analysis."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from hangdoctor.analysis.logs import next_steps
from hangdoctor.analysis.logs.attempts import Attempt, attempts
from hangdoctor.analysis.logs.checks import INFERRED, STATED, Check
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.analysis.logs.identity import identified
from hangdoctor.analysis.logs.rank_state import thread_stacks
from hangdoctor.model.diagnosis import Finding, Gap, Note, ThreadStack, WorldId
from hangdoctor.model.dumped import Dumped
from hangdoctor.model.facts import Fact
from hangdoctor.model.log_events import Said, Skipped, TextRead

_MOST_NAMED = 4
_MOST_JUDGED = 64


@dataclass
class Testimony:
    stated: list[Finding] = field(default_factory=list)  # a message names the fault
    inferred: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)  # of the attempts that nothing explains
    notes: list[Note] = field(default_factory=list)
    stacks: list[ThreadStack] = field(default_factory=list)
    ranks_seen: int = 0
    ranks_expected: int | None = None
    attempts: int = 0
    worlds: dict[str, WorldId] = field(default_factory=dict)  # by `Dumped.job`


def hear(facts: Iterable[Fact], expect_ranks: int | None = None) -> Testimony:
    facts = list(facts)
    testimony = Testimony()
    found = attempts(fact for fact in facts if isinstance(fact, Said))
    if len(found) > _MOST_JUDGED:
        testimony.notes.append(Note(f"only the last {_MOST_JUDGED} of {len(found)} jobs or attempts were judged"))
        del found[:-_MOST_JUDGED]
    for attempt in found:
        _judge(Hearing(identified(attempt.facts), expect_ranks), attempt, len(found) > 1, testimony)
    testimony.attempts = len(found)
    if len(found) > 1:
        told = "; ".join(f"{_name(attempt)} is in {_files(attempt)}" for attempt in found[:_MOST_NAMED])
        testimony.notes.append(Note(f"the evidence covers {len(found)} jobs or attempts, each judged alone: {told}"))
    for skipped in (fact for fact in facts if isinstance(fact, Skipped)):
        files = "1 file that holds" if skipped.count == 1 else f"{skipped.count} files that hold"
        testimony.notes.append(Note(f"skipped {files} no evidence, such as {', '.join(skipped.examples)}"))
    return testimony


def _judge(hearing: Hearing, attempt: Attempt, one_of_several: bool, testimony: Testimony) -> None:
    stated = _first(STATED, hearing)
    world = WorldId(attempt.attempt, attempt.job)
    testimony.worlds |= {dump.job: world for dump in hearing.of(Dumped)}
    findings = stated or _first(INFERRED, hearing)
    for finding in findings:
        details = (*finding.details, f"this is {_name(attempt)}") if one_of_several else finding.details
        placed = replace(finding, world=world, details=details)
        (testimony.stated if stated else testimony.inferred).append(placed)
    if not findings:
        lead = f"{_name(attempt)}: " if one_of_several else ""
        testimony.gaps += [replace(gap, message=lead + gap.message) for gap in next_steps.gaps(hearing)]
    testimony.stacks = thread_stacks(hearing) or testimony.stacks
    named = {rank for finding in findings for rank in (*finding.culprits, *finding.waiting)}
    testimony.ranks_seen = max(testimony.ranks_seen, len(hearing.ranks | named))
    testimony.ranks_expected = max(testimony.ranks_expected or 0, hearing.size or 0) or None


def _first(checks: list[Check], hearing: Hearing) -> list[Finding]:
    return next((findings for check in checks if (findings := list(check(hearing)))), [])


def _name(attempt: Attempt) -> str:
    return f"attempt {attempt.attempt} of job {attempt.claims.get('job', attempt.job)}"


def _files(attempt: Attempt) -> str:
    files = list(dict.fromkeys(said.file for said in attempt.facts if not isinstance(said, TextRead))) or [
        attempt.facts[0].file
    ]
    return files[0] + (f" and {len(files) - 1} more" if len(files) > 1 else "")
