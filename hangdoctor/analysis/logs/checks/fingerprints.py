"""`TORCH_DISTRIBUTED_DEBUG=DETAIL` compared the ranks' calls and found a difference."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import SAME_CALLS
from hangdoctor.analysis.logs.context import GROUP_RANKS, LogContext
from hangdoctor.analysis.logs.mismatch import disagreement
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import Fingerprint


def find(context: LogContext) -> Iterator[Finding]:
    prints = context.events_of(Fingerprint)
    if not prints:
        return
    is_world = all(event.rank in (None, event.group_rank) for event in prints if event.own)
    calls: dict[int, Fingerprint] = {}
    for event in sorted(prints, key=lambda event: not event.own):
        calls.setdefault(event.group_rank, event)
    one_op = len({event.op for event in calls.values()}) == 1
    one_position = len({event.seq for event in calls.values()} - {None}) <= 1
    sides: dict[str, list[Fingerprint]] = {}
    for event in calls.values():
        text = f"{event.op} {event.dtypes or ''}{event.shapes}" if one_op and event.shapes else event.op
        sides.setdefault(text if one_position else f"{text} as call {event.seq}", []).append(event)
    labels = [
        Label(
            tuple(sorted(_global(same, is_world))),
            text,
            same[0].op,
            index=same[0].seq,
            stack=same[0].stack if same[0].own else None,
        )
        for text, same in sides.items()
    ]
    own = [event for event in prints if event.own] or prints
    if len(labels) < 2 or (one_op and not one_position):
        kind = Kind.OP_MISMATCH if one_position else Kind.MISSING_CALL
        differ = f"the ranks' calls differ at `{own[0].op}`"
        message = differ if one_position else "ranks have made different numbers of calls"
        yield context.finding(kind, message, SAME_CALLS, on=own, proven=True, calls=labels)
        return
    yield disagreement(
        context,
        labels,
        "at one position" if own[0].seq is None else f"at call {own[0].seq}",
        size=context.size,
        on=own,
        proven=True,
        details=[GROUP_RANKS if own[0].rank is None else ""],
    )


def _global(prints: list[Fingerprint], is_world: bool) -> set[int]:
    if is_world:
        return {event.group_rank for event in prints}
    return {event.rank for event in prints if event.own and event.rank is not None}
