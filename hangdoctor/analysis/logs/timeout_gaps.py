"""What timeouts show when they name no cause: who waited in which call, who is behind, and who is not heard from.

Every rank that timed out is in one of a few lines, however many ranks and calls there are.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.logs import counters
from hangdoctor.analysis.logs.context import DEFAULT_GROUP, LogContext, TimedOutCall, cited, group_name, ranks_in
from hangdoctor.analysis.logs.coverage import aborted_unheard, may_be_filtered, present, without_symptoms
from hangdoctor.analysis.logs.positions import positions
from hangdoctor.model.diagnosis import Gap
from hangdoctor.model.grouping import group_by
from hangdoctor.model.log_events import GroupProgress, MessageKind
from hangdoctor.model.ranks import doing, named, spans

_MOST_LINES = 6
_MOST_OPS = 4
# Ever coarser ways to sort timeouts into lines.
_ALIKE: list[Callable[[TimedOutCall], Hashable]] = [
    lambda wait: (wait.text, wait.event.seq, wait.event.group),
    lambda wait: (wait.op, wait.event.seq, _kind_of_group(wait)),
    lambda wait: (wait.op, _kind_of_group(wait)),
    lambda wait: wait.op,
]
_ONLY_WAITS = "a rank that times out only waits for another, so read the last lines of"
_UNFILTERED = "add the missing output; torchrun's `--local-ranks-filter` and `--redirects` hide it from the console"


def gaps(context: LogContext) -> list[Gap]:
    return [
        *_waits(context),
        *_failures(context),
        *_behind(context),
        *_answers(context),
        *_silent(context),
        *_signals(context),
    ]


def _kind_of_group(wait: TimedOutCall) -> Hashable:
    return wait.event.group == DEFAULT_GROUP, wait.role


def _waits(context: LogContext) -> Iterator[Gap]:
    lines: list[list[TimedOutCall]] = []
    for key in _ALIKE:
        lines = sorted(group_by(context.timed_out_calls, key).values(), key=len)
        if len(lines) <= _MOST_LINES:
            break
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [[wait for same in lines[_MOST_LINES - 1 :] for wait in same]]
    for same in lines:
        call = _call(same) + _where(same) + _called_at(same)
        yield Gap(f"{_who(same)} timed out{_after(same)} in {call} {cited(same[0].event)}")
    if caveat := next((wait.caveat for wait in context.timed_out_calls if wait.caveat), ""):
        yield Gap(caveat)


def _who(waits: Sequence[TimedOutCall]) -> str:
    ranks = ranks_in(wait.event for wait in waits)
    unranked = [wait.event.group_rank for wait in waits if wait.event.rank is None]
    group_ranks = {group_rank for group_rank in unranked if group_rank is not None}
    if not group_ranks:
        return named(ranks)
    others = f"group {named(group_ranks)}"
    others = f"{len(unranked)} processes, with {others}," if len(unranked) > len(group_ranks) else others
    return f"{named(ranks)} and {others}" if ranks else others


def _after(waits: Sequence[TimedOutCall]) -> str:
    seconds = [wait.event.ran_ms // 1000 for wait in waits if wait.event.ran_ms]
    if not seconds:
        return ""
    return f" after {min(seconds)} s" if min(seconds) < 120 else f" after {min(seconds) // 60} min"


def _call(waits: Sequence[TimedOutCall]) -> str:
    ops = sorted({wait.op for wait in waits if wait.op})
    if len(ops) == 1 and len({wait.text for wait in waits}) == 1:
        return waits[0].text.replace(ops[0], f"`{ops[0]}`", 1)
    listed = ", ".join(f"`{op}`" for op in ops[:_MOST_OPS]) + " and others" * (len(ops) > _MOST_OPS)
    return listed or "an unnamed call"


def _where(waits: Sequence[TimedOutCall]) -> str:
    seqs = sorted({wait.event.seq for wait in waits if wait.event.seq is not None})
    groups = {wait.event.group: wait for wait in waits if wait.event.group}
    roles = {wait.role for wait in groups.values()}
    group = next(iter(groups.values()), waits[0]).group_text("an unnamed group")
    if len(groups) > 1:
        group = f"{len(groups)} groups" + (f" ({waits[0].role})" if roles == {waits[0].role} != {None} else "")
    if not seqs:
        return f" of {group}" if groups else ""
    return f" at call {seqs[0]} of {group}" if len(seqs) == 1 else f" at calls {seqs[0]} to {seqs[-1]} of {group}"


def _called_at(waits: Sequence[TimedOutCall]) -> str:
    frames = {next(iter(wait.event.stack.outside_torch), None) if wait.event.stack else None for wait in waits}
    frame = frames.pop() if len(frames) == 1 else None
    return f", called at {frame.file}:{frame.line} in {frame.function}" if frame else ""


def _failures(context: LogContext) -> Iterator[Gap]:
    """The watchdog gives its counters after an error too, and they can be all that is left of a timeout."""
    told = {None, *(wait.event.rank for wait in context.timed_out_calls)}
    failures = [each for each in context.events_of(GroupProgress) if each.seq and each.rank not in told]
    if failures:
        groups = {each.group for each in failures}
        group = group_name(failures[0].group or "", failures[0].role) if len(groups - {None}) == 1 else "their groups"
        seqs = spans(each.seq or 0 for each in failures)
        yield Gap(f"the watchdog of {named(ranks_in(failures))} gave up at call {seqs} of {group} {cited(failures[0])}")


def _behind(context: LogContext) -> Iterator[Gap]:
    """Of the first group whose members stand at different positions."""
    by_group = group_by(positions(context), lambda each: max(wait.event.group or "" for wait in each.waits))
    for first, *later in by_group.values():
        behind = set(ranks_in(wait.event for wait in first.waits))
        ahead = set(ranks_in(wait.event for position in later for wait in position.waits)) - behind
        if behind and ahead:
            yield Gap(
                f"{doing(behind, 'is')} furthest behind, in the `{first.waits[0].op}` {first.where}, which "
                f"{doing(ahead, 'has')} passed",
                "a rank that only sends can run ahead, so the data may be stuck on its way, or the roots may differ"
                if first.waits[0].op in agreement.ROOTED
                else "look for a call that only those ahead make, such as a `broadcast`, or for a stalled GPU or link",
            )
            return


def _answers(context: LogContext) -> Iterator[Gap]:
    """The counters of ranks that print no timeout. They say nothing of a call in another group."""
    groups = {wait.event.group for wait in context.timed_out_calls}
    answers = {
        rank: answer
        for rank, answer in counters.answers(context).items()
        if rank not in context.victims and answer.enqueued is not None
    }
    if groups and DEFAULT_GROUP not in groups:
        answers = {rank: answer for rank, answer in answers.items() if counters.is_pending(answer)}
    for pending, ranks in group_by(sorted(answers), lambda rank: counters.is_pending(answers[rank])).items():
        enqueued = spans(max(answers[rank].enqueued or 0, 0) for rank in ranks)
        waits_in = spans(max(answers[rank].completed or 0, 0) + 1 for rank in ranks)
        state = f"had not finished call {waits_in}" if pending else "had finished them all"
        yield Gap(
            f"at the signal to dump, {named(ranks)} had enqueued the default group's calls up to {enqueued}, and "
            f"{state} {cited(answers[ranks[0]])}"
        )


def _silent(context: LogContext) -> Iterator[Gap]:
    if not context.timed_out_calls or not context.victims:
        return
    silent = without_symptoms(context)
    unplaced = any(wait.event.rank is None for wait in context.timed_out_calls)
    unsure = unplaced or bool(context.messages(MessageKind.FOLDED))
    if aborted := silent & aborted_unheard(context):
        yield Gap(f"{named(aborted)} aborted too, as after a timeout, but no line of that is in the log", _UNFILTERED)
    silent_too = silent - aborted
    filtered = may_be_filtered(context, silent_too)
    there = set() if unsure or filtered else silent_too & (present(context) | counters.answers(context).keys())
    if there:
        yield Gap(
            f"{doing(there, 'reports')} no wait, although the log covers {'it' if len(there) == 1 else 'them'}",
            f"{_ONLY_WAITS} {named(there)}; a rank that was ended before its own timeout is silent too",
        )
    if missing := silent_too - there:
        yield Gap(
            f"{doing(missing, 'reports')} no wait: the cause may be there, or only the lines are missing",
            f"{_ONLY_WAITS} {named(missing)}, and pass the whole logs of every node"
            + ", without torchrun's `--local-ranks-filter`" * filtered,
        )
    if not missing and not aborted and context.size is None:
        one_call = len({(wait.text, wait.event.seq, wait.event.group) for wait in context.timed_out_calls}) == 1
        agree = (
            not silent
            and one_call
            and len(context.timed_out_calls) == len(context.victims) > 1
            and bool(positions(context))
        )
        yield Gap(
            "every rank that is heard from waits in that one call, but " * agree
            + f"the log does not say whether the job has more than {named(context.ranks | silent)}",
            "if it has, the cause may be there: pass the logs of every node"
            + f"; if not, pass `--expect-ranks {len(context.ranks)}`" * agree,
        )


def _signals(context: LogContext) -> Iterator[Gap]:
    unexplained = (
        event for event in context.events_of(GroupProgress) if event.signalled_by not in (None, *context.victims)
    )
    if event := next(unexplained, None):
        yield Gap(
            f"rank {event.signalled_by} timed out and had the others dump {cited(event)}, but its lines are missing",
            "add its log, and the dumps (`~/.cache/torch/comm_lib_trace_rank_*` or `/tmp/nccl_trace_rank_*`)",
        )
