"""Diagnoses each job and attempt that consoles, NCCL's logs, RAS answers and stack dumps tell of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hangdoctor.analysis.diagnose import order
from hangdoctor.analysis.logs import next_steps
from hangdoctor.analysis.logs.attempts import Attempt, attempts
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.analysis.logs.identity import identified
from hangdoctor.analysis.logs.rank_state import thread_stacks
from hangdoctor.model.diagnosis import Finding, Gap, Note, ThreadStack, WorldId
from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.log_events import LogEvent, TextRead

_MOST_NAMED = 4
_MOST_JUDGED = 64


@dataclass
class LogFindings:
    stated: list[Finding] = field(default_factory=list)  # a message names the fault
    inferred: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)  # of the attempts that nothing explains
    notes: list[Note] = field(default_factory=list)
    stacks: list[ThreadStack] = field(default_factory=list)
    ranks_seen: int = 0
    ranks_expected: int | None = None
    attempts: int = 0
    worlds: dict[str, WorldId] = field(default_factory=dict)  # by `Dumped.job`


def analyze_logs(events: Sequence[LogEvent], expect_ranks: int | None = None) -> LogFindings:
    from_logs = LogFindings()
    found = attempts(events)
    if len(found) > _MOST_JUDGED:
        from_logs.notes.append(Note(f"only the last {_MOST_JUDGED} of {len(found)} jobs or attempts were judged"))
        del found[:-_MOST_JUDGED]
    for attempt in found:
        _judge(LogContext(identified(attempt.events), expect_ranks), attempt, len(found) > 1, from_logs)
    from_logs.attempts = len(found)
    if len(found) > 1:
        told = "; ".join(f"{_name(attempt)} is in {_files(attempt)}" for attempt in found[:_MOST_NAMED])
        from_logs.notes.append(Note(f"the evidence covers {len(found)} jobs or attempts, each judged alone: {told}"))
    return from_logs


def _judge(context: LogContext, attempt: Attempt, one_of_several: bool, from_logs: LogFindings) -> None:
    stated = order.first_findings(order.STATED, context)
    world = WorldId(attempt.attempt, attempt.job)
    from_logs.worlds |= {dump.job: world for dump in context.events_of(DumpSummary)}
    findings = stated or order.first_findings(order.INFERRED, context)
    for finding in findings:
        details = (*finding.details, f"this is {_name(attempt)}") if one_of_several else finding.details
        placed = replace(finding, world=world, details=details)
        (from_logs.stated if stated else from_logs.inferred).append(placed)
    if not findings:
        lead = f"{_name(attempt)}: " if one_of_several else ""
        from_logs.gaps += [replace(gap, message=lead + gap.message) for gap in next_steps.gaps(context)]
    from_logs.stacks = thread_stacks(context) or from_logs.stacks
    named = {rank for finding in findings for rank in (*finding.culprits, *finding.waiting)}
    from_logs.ranks_seen = max(from_logs.ranks_seen, len(context.ranks | named))
    from_logs.ranks_expected = max(from_logs.ranks_expected or 0, context.size or 0) or None


def _name(attempt: Attempt) -> str:
    return f"attempt {attempt.attempt} of job {attempt.claims.get('job', attempt.job)}"


def _files(attempt: Attempt) -> str:
    telling = [event for event in attempt.events if not isinstance(event, TextRead)] or attempt.events[:1]
    files = list(dict.fromkeys(event.file for event in telling))
    return files[0] + (f" and {len(files) - 1} more" if len(files) > 1 else "")
