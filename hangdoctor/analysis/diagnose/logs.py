"""Diagnoses each job and attempt that consoles, NCCL's logs, RAS answers and stack dumps tell of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hangdoctor.analysis.diagnose import order
from hangdoctor.analysis.logs import later_runs, next_steps, observations, stall_time
from hangdoctor.analysis.logs.attempts import Attempt, attempts, tells_of_a_fault
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.analysis.logs.identity import identified
from hangdoctor.analysis.logs.later_runs import FailedRun
from hangdoctor.analysis.logs.observations import LogEnding
from hangdoctor.analysis.logs.rank_state import thread_stacks
from hangdoctor.model.diagnosis import Finding, Gap, Note, Observation, StallTime, ThreadStack, WorldId
from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.log_events import LogEvent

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
    worlds: dict[str, WorldId] = field(default_factory=dict)  # by `Dumped.job`
    contexts: dict[WorldId, LogContext] = field(default_factory=dict)
    endings: dict[WorldId, LogEnding | None] = field(default_factory=dict)
    names: dict[WorldId, str] = field(default_factory=dict)  # where there are several
    unexplained: list[WorldId] = field(default_factory=list)
    unfolded: list[Finding] = field(default_factory=list)  # also of the runs that only repeat an earlier one


def analyze_logs(events: Sequence[LogEvent], expect_ranks: int | None = None) -> LogFindings:
    from_logs = LogFindings()
    from_logs.notes += stall_time.when_sampled(events)
    found = attempts(events)
    if len(found) > _MOST_JUDGED:
        from_logs.notes.append(Note(f"only the last {_MOST_JUDGED} of {len(found)} jobs or attempts were judged"))
        del found[:-_MOST_JUDGED]
    failed = [run for attempt in found if (run := _judge(attempt, _name(attempt, found), expect_ranks, from_logs))]
    from_logs.unfolded = [finding for run in failed for finding in run.findings]
    for run in later_runs.folded(failed):
        (from_logs.stated if run.is_stated else from_logs.inferred).extend(run.findings)
    return from_logs


def _judge(attempt: Attempt, name: str | None, expect_ranks: int | None, from_logs: LogFindings) -> FailedRun | None:
    context, world = LogContext(identified(attempt.events), expect_ranks), WorldId(attempt.attempt, attempt.job)
    from_logs.contexts[world], from_logs.endings[world] = context, observations.ending(context)
    from_logs.worlds |= {dump.job: world for dump in context.events_of(DumpSummary)}
    stated = order.first_findings(order.STATED, context)
    findings = stated or order.first_findings(order.INFERRED, context)
    from_logs.stacks = thread_stacks(context) or from_logs.stacks
    named = {rank for finding in findings for rank in (*finding.culprits, *finding.waiting)}
    from_logs.ranks_seen = max(from_logs.ranks_seen, len(context.ranks | named | context.prefixed_ranks))
    from_logs.ranks_expected = max(from_logs.ranks_expected or 0, context.size or 0) or None
    if name:
        from_logs.names[world] = name
    if not findings:
        lead = f"{name}: " if name else ""
        gaps = next_steps.gaps(context, from_logs.endings[world])
        from_logs.gaps += [replace(gap, message=lead + gap.message) for gap in gaps]
        from_logs.unexplained.append(world)
        return None
    own = (f"this is {name}",) if name else ()
    placed = [replace(finding, world=world, details=(*finding.details, *own)) for finding in findings]
    return FailedRun(attempt, placed, is_stated=bool(stated))


def observed(from_logs: LogFindings, findings: Sequence[Finding]) -> tuple[list[Observation], Gap]:
    """What the logs show beside the findings or in their place, and what to do if there are none."""
    known = []
    if findings and (context := from_logs.contexts.get(findings[0].world)):
        known += observations.of_finding(context, findings[0])
    ends = _unexplained_ends(from_logs, findings)
    if not ends:
        return known, next_steps.last_step(LogContext(()), None)
    (leading, leading_end), latest = ends[0], next(reversed(from_logs.contexts))
    for world, end in ends[:_MOST_NAMED]:
        if end:
            first, *last_output = observations.of_ending(from_logs.contexts[world], end)
            name = from_logs.names.get(world)
            known += [replace(first, message=f"{name}: {first.message}") if name else first]
            if world == leading and not findings:
                known += last_output
            elif world == leading == latest:  # the run that the user most likely asks about
                known += [replace(each, message=f"{name}: {each.message}") for each in last_output[:1]]
    return known, next_steps.last_step(from_logs.contexts[leading], leading_end)


def stall(from_logs: LogFindings, findings: Sequence[Finding]) -> StallTime | None:
    """Of the job or attempt with which the report begins."""
    worlds = [finding.world for finding in findings] or [world for world, _ in _unexplained_ends(from_logs, ())]
    if not worlds or worlds[0] not in from_logs.contexts:
        return None
    ranks_wait = any(finding.waiting for finding in findings if finding.world == worlds[0])
    return stall_time.began(from_logs.contexts[worlds[0]], ranks_wait=ranks_wait)


def _unexplained_ends(from_logs: LogFindings, findings: Sequence[Finding]) -> list[tuple[WorldId, LogEnding | None]]:
    """Failures first, and of those the latest."""
    explained = {finding.world for finding in findings}
    ends = [(world, from_logs.endings[world]) for world in reversed(from_logs.unexplained) if world not in explained]
    return sorted(ends, key=lambda pair: not (pair[1] and pair[1].is_failure))


def _name(attempt: Attempt, found: Sequence[Attempt]) -> str | None:
    """As in `run 2 of 3 (job.log from line 80)`. None for the only one."""
    if len(found) < 2:
        return None
    runs = [each for each in found if each.job == attempt.job]
    telling = [event for event in attempt.events if tells_of_a_fault(event)] or attempt.events
    files = list(dict.fromkeys(event.file for event in telling))
    where = files[0] + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    if len(runs) == 1:
        return f"the job in {where}"
    line = min((event.line for event in attempt.events if event.file == files[0] and event.line), default=None)
    return f"run {attempt.attempt + 1} of {runs[-1].attempt + 1} ({where}{f' from line {line}' if line else ''})"
