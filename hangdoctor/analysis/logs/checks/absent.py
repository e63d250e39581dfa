"""torch itself says which ranks did not join: a monitored barrier, a desync report, or a rank's own counters."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import WHERE_IT_IS
from hangdoctor.analysis.logs.context import DEFAULT_GROUP, GROUP_RANKS, LogContext, numbers, ranks_in
from hangdoctor.analysis.logs.positions import positions
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import GroupProgress, KnownMessage, MessageKind
from hangdoctor.model.ranks import doing, spans


def find(context: LogContext) -> Iterator[Finding]:
    if missed := context.messages(MessageKind.BARRIER_MISSED):
        waiting = {0, *(int(each.values[0]) for each in context.messages(MessageKind.BARRIER_REACHED))}
        in_world = missed[0].rank in (None, 0) and len({each.values for each in missed}) == 1
        stack = next((each.stack for each in missed if each.stack), None)
        label = Label(tuple(sorted(waiting)) if in_world else (), "monitored_barrier", "monitored_barrier", stack=stack)
        yield _named(context, missed, in_world, "the monitored barrier", [label], waiting)
    elif lagging := context.messages(MessageKind.DESYNC_ABSENT):
        in_world = all(wait.event.rank in (None, wait.event.group_rank) for wait in context.timed_out_calls)
        in_world &= {wait.event.group for wait in context.timed_out_calls} <= {None, DEFAULT_GROUP}
        what = f"collective {lagging[0].values[1]} of the desync report" if lagging[0].values[1] else "any collective"
        yield _named(context, lagging, in_world, what, context.wait_labels(), set())
    else:
        yield from _idle(context)


def _named(
    context: LogContext, messages: list[KnownMessage], in_world: bool, what: str, labels: list[Label], waiting: set[int]
) -> Finding:
    absent = set(numbers(messages[0].values[0]))
    elsewhere = absent & {wait.event.rank for wait in context.timed_out_calls}
    in_subgroup = f"group rank {spans(absent)} of a subgroup never joins"
    who = doing(absent, "never joins") if in_world else in_subgroup
    return context.finding(
        Kind.MISSING_CALL,
        f"{who} {what}",
        WHERE_IT_IS,
        on=messages,
        culprits=absent - elsewhere - waiting if in_world else (),
        waiting=context.victims | (waiting if in_world else set()),
        calls=labels,
        details=[
            GROUP_RANKS if messages[0].rank is None else "",
            f"{doing(elsewhere, 'waits')} in another call" if elsewhere and in_world else "",
        ],
    )


def _idle(context: LogContext) -> Iterator[Finding]:
    """On the signal to dump, every rank prints the default group's counters, also one that is in no call."""
    found = positions(context)
    if not found or {wait.event.group for wait in context.timed_out_calls} - {None} != {DEFAULT_GROUP}:
        return
    first = found[0]
    on_signal = (
        event for event in context.events_of(GroupProgress) if event.seq is None and event.group == DEFAULT_GROUP
    )
    not_waiting = (event for event in on_signal if event.rank is not None and event.rank not in context.victims)
    idle = [each for each in not_waiting if each.enqueued is not None and each.completed == each.enqueued < first.seq]
    if idle:
        ranks = set(ranks_in(idle))
        yield context.finding(
            Kind.MISSING_CALL,
            f"{doing(ranks, 'never enqueues')} the `{first.waits[0].op}` {first.where}",
            WHERE_IT_IS,
            on=[*idle[:2], first.waits[0].event],
            culprits=ranks,
            calls=[
                Label(tuple(sorted(ranks)), f"no call after {max(idle[0].enqueued or 0, 0)}"),
                *context.wait_labels(),
            ],
        )
