"""torch itself says which ranks did not join: a monitored barrier, a desync report, or a rank's own counters."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import WHERE_IT_IS
from hangdoctor.analysis.logs.context import DEFAULT_GROUP, GROUP_RANKS, Hearing, numbers
from hangdoctor.analysis.logs.positions import positions
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import GroupProgress, Remark, Topic
from hangdoctor.model.ranks import doing, spans


def find(hearing: Hearing) -> Iterator[Finding]:
    if missed := hearing.remarks(Topic.BARRIER_MISSED):
        waiting = {0, *(int(remark.values[0]) for remark in hearing.remarks(Topic.BARRIER_REACHED))}
        in_world = missed[0].rank in (None, 0) and len({remark.values for remark in missed}) == 1
        stack = next((remark.stack for remark in missed if remark.stack), None)
        label = Label(tuple(sorted(waiting)) if in_world else (), "monitored_barrier", "monitored_barrier", stack=stack)
        yield _named(hearing, missed, in_world, "the monitored barrier", [label], waiting)
    elif lagging := hearing.remarks(Topic.DESYNC_ABSENT):
        in_world = all(wait.said.rank in (None, wait.said.group_rank) for wait in hearing.waits)
        in_world &= {wait.said.group for wait in hearing.waits} <= {None, DEFAULT_GROUP}
        what = f"collective {lagging[0].values[1]} of the desync report" if lagging[0].values[1] else "any collective"
        yield _named(hearing, lagging, in_world, what, hearing.wait_labels(), set())
    else:
        yield from _idle(hearing)


def _named(
    hearing: Hearing, remarks: list[Remark], in_world: bool, what: str, labels: list[Label], waiting: set[int]
) -> Finding:
    absent = set(numbers(remarks[0].values[0]))
    elsewhere = absent & {wait.said.rank for wait in hearing.waits}
    who = (
        doing(absent, "never joins", "never join")
        if in_world
        else f"group rank {spans(absent)} of a subgroup never joins"
    )
    return hearing.finding(
        Kind.MISSING_CALL,
        f"{who} {what}",
        WHERE_IT_IS,
        on=remarks,
        culprits=absent - elsewhere - waiting if in_world else (),
        waiting=hearing.victims | (waiting if in_world else set()),
        calls=labels,
        details=[
            GROUP_RANKS if remarks[0].rank is None else "",
            f"{doing(elsewhere, 'waits')} in another call" if elsewhere and in_world else "",
        ],
    )


def _idle(hearing: Hearing) -> Iterator[Finding]:
    """On the signal to dump, every rank prints the default group's counters, also one that is in no call."""
    found = positions(hearing)
    if not found or {wait.said.group for wait in hearing.waits} - {None} != {DEFAULT_GROUP}:
        return
    first = found[0]
    idle = [
        said
        for said in hearing.of(GroupProgress)
        if said.seq is None
        and said.group == DEFAULT_GROUP
        and said.rank is not None
        and said.rank not in hearing.victims
        if said.enqueued is not None and said.enqueued == said.completed and said.enqueued < first.seq
    ]
    if idle:
        ranks = {said.rank for said in idle if said.rank is not None}
        yield hearing.finding(
            Kind.MISSING_CALL,
            f"{doing(ranks, 'never enqueues', 'never enqueue')} the `{first.waits[0].op}` {first.where}",
            WHERE_IT_IS,
            on=[*idle[:2], first.waits[0].said],
            culprits=ranks,
            calls=[
                Label(tuple(sorted(ranks)), f"no call after {max(idle[0].enqueued or 0, 0)}"),
                *hearing.wait_labels(),
            ],
        )
