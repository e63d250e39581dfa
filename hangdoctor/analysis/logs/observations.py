"""What a log shows whether or not it names a cause: how the job ended, and how far it had got."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hangdoctor.analysis.knowledge import exceptions
from hangdoctor.analysis.knowledge.exceptions import Origin
from hangdoctor.analysis.logs import own_errors, reasons
from hangdoctor.analysis.logs.context import LogContext, ranks_in
from hangdoctor.analysis.logs.pauses import LastActivity, last_activity
from hangdoctor.analysis.logs.timeline import is_near_the_end, lines_between, shortly_before, went_on
from hangdoctor.model.diagnosis import Finding, Observation
from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.log_events import (
    KnownMessage,
    LogEvent,
    MessageKind,
    PrintedException,
    RasReport,
    StacksDumped,
    TimedOut,
    WorkerEnded,
)
from hangdoctor.model.output_events import CheckpointSaved, Completed, JobOutput, LastOutput, ProgressLogged
from hangdoctor.model.ranks import named

_NEAR_LINES = 300
_CLOSING_LINES = 8
# Of the whole job, and not of one of its stages: `task finished`, but not `loading finished`.
_CLOSING_WORDS = re.compile(
    r"(?i)(?:^\W*|\b(?:all(?: \w+)?|job|task|run|script|workflow|benchmark|experiment)(?: \d+)? (?:is |has )?)"
    r"(?:done|finished|completed?)(?: successfully)?(?:\W*$| (?:at|on)\b)"
)
_WHY_CANCELLED = {
    "TIMELIMIT": "at its time limit",
    "PREEMPTION": "to pre-empt it",
    "NODEFAILURE": "as a node failed",
    "JOBREQUEUE": "to requeue it",
}
_SENDERS = {
    "SIGHUP": "its terminal or ssh session closed",
    "SIGINT": "Ctrl-C",
    "SIGTERM": "`kill`, a scheduler or a container's stop",
}


@dataclass(frozen=True, slots=True)
class LogEnding:
    """The first sign that the job was over. `event` is None where the log just stops."""

    event: LogEvent | None
    sentence: str
    stopped_by: str | None = None  # from outside: a signal, or the scheduler's reason, which may be empty
    activity: LastActivity = LastActivity.UNKNOWN

    @property
    def is_failure(self) -> bool:
        return self.event is not None and self.stopped_by is None and self.activity is not LastActivity.COMPLETED


def ending(context: LogContext) -> LogEnding | None:
    """None where the evidence is of a moment, such as stacks and dumps are, and holds no end."""
    first = _first_sign(context)
    if first is None and any(map(context.events_of, (StacksDumped, RasReport, DumpSummary))):
        return None
    progress = _last(context.events_of(ProgressLogged), first)
    done = _last(context.events_of(Completed), first)
    if done and first is None and _is_last(context, done):
        return LogEnding(done, "the job ran to its end, by its own words", activity=LastActivity.COMPLETED)
    if first is None:
        return _without_a_failure(context, progress)
    if stop := _from_outside(context, first):
        output = _last(context.events_of(LastOutput), first)
        activity, since = last_activity(progress, output, _signalled_s(context, first))
        return LogEnding(first, stop[1] + since, stop[0], activity)
    return LogEnding(first, _from_inside(context, first))


def _without_a_failure(context: LogContext, progress: JobOutput | None) -> LogEnding:
    calm = "the log shows no timeout and no crash"
    output = _last(context.events_of(LastOutput), None)
    if output and _CLOSING_WORDS.search(output.text) and is_near_the_end(context, output, _CLOSING_LINES):
        return LogEnding(output, f"{calm}, and its last output says that it is done", activity=LastActivity.COMPLETED)
    exits = context.messages(MessageKind.EXITING)
    exited = ranks_in(exits)
    if len(exited) >= max(context.size or 0, len(context.prefixed_ranks), 2):
        return LogEnding(exits[-1], f"{calm}, and {named(exited)} exit by themselves", activity=LastActivity.COMPLETED)
    is_full = isinstance(progress, ProgressLogged) and progress.full
    rest = "and its last progress bar is full" if is_full else "but no word of the job's end either"
    return LogEnding(None, f"{calm}, {rest}")


def _is_last(context: LogContext, done: JobOutput) -> bool:
    return not any(lines_between(done, each) and each.advances for each in context.events_of(ProgressLogged))


def of_ending(context: LogContext, end: LogEnding) -> list[Observation]:
    """The ending leads, and the job's last output follows."""
    return [Observation(end.sentence, end.event.citation if end.event else None), *_last_output(context, end.event)]


def of_finding(context: LogContext, finding: Finding) -> list[Observation]:
    """The job's last output before the fault showed."""
    cited = {(citation.file, citation.line) for citation in finding.citations}
    signs = [event for event in context.events if (event.file, event.line) in cited and event.line]
    first = _first_sign(context)
    earliest = _earliest([*signs, *([first] if first else [])])
    has_line = any(label.stack and label.op is None for label in finding.calls[:1])  # which says more than any output
    known = _last_output(context, earliest, progress_only=has_line) if earliest else ()
    return [each for each in known if each.citation not in finding.citations]


def _first_sign(context: LogContext) -> LogEvent | None:
    kinds = MessageKind.CANCELLED, MessageKind.INTERRUPTED, MessageKind.SHELL_SAW_SIGNAL, MessageKind.HEARTBEAT_LOST
    errors = [error for error in context.events_of(PrintedException) if _may_have_ended(error)]
    if context.timed_out_calls:  # the job went on from these, or they would have been a finding
        errors = [error for error in errors if _signal_in(error)]
    doubtful = [*context.messages(MessageKind.SHELL_SAW_SIGNAL), *errors[:256]]
    signs = [*context.events_of(TimedOut), *context.events_of(WorkerEnded), *context.messages(*kinds), *errors[:256]]
    passed = {id(event) for event in doubtful if went_on(context, event)}
    return _earliest([event for event in signs if id(event) not in passed])


def _may_have_ended(error: PrintedException) -> bool:
    is_uncaught = error.outermost or _signal_in(error) or (error.rank is not None and error.known)
    return bool(is_uncaught) and not (exceptions.is_passed_on(error.type) or error.ignored or error.thread_name)


def _signal_in(error: PrintedException) -> str | None:
    """A terminal's signals also reach the DataLoader's workers, whose death then raises in their rank."""
    if error.type == "KeyboardInterrupt":
        return "SIGINT"
    return "SIGHUP" if "killed by signal: Hangup" in error.message else None


def _earliest(events: Sequence[LogEvent]) -> LogEvent | None:
    """Lines order the events of one file. Of different files, the first of each is compared by its clock."""
    firsts = {event.file: event for event in sorted(events, key=lambda event: -(event.line or 0))}
    return min(firsts.values(), key=lambda event: (event.clock_s is None, event.clock_s, event.file), default=None)


def _from_outside(context: LogContext, first: LogEvent) -> tuple[str, str] | None:
    """What stopped the job, and a sentence for that."""
    signal = _signal_in(first) if isinstance(first, PrintedException) else None
    if isinstance(first, WorkerEnded) and first.signal in _SENDERS:
        signal = first.signal
    elif isinstance(first, KnownMessage) and first.values[:1] and first.values[0] in _SENDERS:
        signal = first.values[0]
    elif first in context.messages(MessageKind.INTERRUPTED):
        signal = first.values[0] if isinstance(first, KnownMessage) else None
    cancelled = context.messages(MessageKind.CANCELLED)
    if first in cancelled or (cancelled and signal == "SIGTERM"):
        scheduler, reason, _ = max(each.values for each in cancelled)
        ids = sorted({each.values[2] for each in cancelled} - {""})
        job = f"each of the jobs that write to this log ({', '.join(ids[:4])})" if ids[1:] else "the job"
        if key := next(filter(reason.startswith, _WHY_CANCELLED), None):
            return key, f"{scheduler} ended {job} {_WHY_CANCELLED[key]}"
        return "", f"{job} was cancelled through {scheduler}"
    sender = f" ({_SENDERS[signal]})" if signal in _SENDERS else ""
    return (signal, f"{signal} from outside{sender} ended the job") if signal else None


def _from_inside(context: LogContext, first: LogEvent) -> str:
    unknown = "; the log does not show why"
    if isinstance(first, TimedOut):
        ranks = ranks_in(wait.event for wait in context.timed_out_calls)
        calls = " or ".join(dict.fromkeys(f"`{wait.op}`" for wait in context.timed_out_calls[:64] if wait.op))
        return f"the job hung until {named(ranks) if ranks else 'a rank'} timed out{calls and f' in {calls}'}{unknown}"
    if isinstance(first, PrintedException):
        who = "a process" if first.rank is None else f"rank {first.rank}"
        doubt = "" if own_errors.origin(first) is Origin.OWN else ", which may follow from another's fault"
        return f"{who} ended with {reasons.with_reason(context, first)}{doubt}"
    if isinstance(first, WorkerEnded):
        same = [each for each in context.events_of(WorkerEnded) if each.rank is not None and each.first]
        who = named([same[0].rank or 0]) if same else "a worker"
        errors = shortly_before(context.events_of(PrintedException), first, _NEAR_LINES)
        last = next((error for error in reversed(errors) if not error.ignored and not went_on(context, error)), None)
        why = f", soon after {reasons.headline(last)} was printed" if last and last.line != first.line else unknown
        return f"{who} {f'died of {first.signal}' if first.signal else f'exited with code {first.code}'}{why}"
    if isinstance(first, KnownMessage) and first.values:
        return f"a process of the job died of {first.values[0]}{unknown}"
    return f"torch ended the job, as its NCCL watchdog had got stuck{unknown}"


def _signalled_s(context: LogContext, first: LogEvent) -> int | None:
    """The launcher shares the job's time zone, which the scheduler may not."""
    signs = [*context.messages(MessageKind.INTERRUPTED), first, *context.messages(MessageKind.CANCELLED)]
    return next((event.clock_s for event in signs if event.clock_s is not None), None)


def _last(events: Sequence[JobOutput], before: LogEvent | None) -> JobOutput | None:
    """The last of each file, where in the file of `before` only earlier ones count; and of those the latest."""
    earlier = [
        each for each in events if before is None or each.file != before.file or lines_between(each, before) is not None
    ]
    lasts = {event.file: event for event in earlier}.values()
    return max(lasts, key=lambda event: (event.clock_s or 0, getattr(event, "advances", False)), default=None)


def _last_output(context: LogContext, before: LogEvent | None, *, progress_only: bool = False) -> Iterator[Observation]:
    progress = _last(context.events_of(ProgressLogged), before)
    if progress:
        yield Observation("its last progress", progress.citation)
    done = _last(context.events_of(Completed), before)
    if done and done is not before and not (progress and progress.file == done.file and lines_between(done, progress)):
        yield Observation("it had said that it was done", done.citation)
    lines = [] if progress_only else context.events_of(LastOutput)
    near = [
        each
        for each in lines
        if before is None or each.file != before.file or shortly_before([each], before, _NEAR_LINES)
    ]
    last = _last([each for each in near if progress is None or each.file == progress.file], before)
    if last and not isinstance(before, JobOutput) and not (progress and lines_between(last, progress)):
        yield Observation("its last output", last.citation)
    saved = None if progress_only else _last(context.events_of(CheckpointSaved), before)
    if saved and not any(saved.text in each.text for each in (last, progress) if each):
        yield Observation("its last word of saving a checkpoint", saved.citation)
