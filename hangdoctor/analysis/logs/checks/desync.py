"""A desync report shows that every rank started the same position: in different calls, or in one that never ends."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import NETWORK
from hangdoctor.analysis.logs.context import LogContext, numbers
from hangdoctor.analysis.logs.mismatch import disagreement
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import MessageKind
from hangdoctor.model.ops import COLLECTIVES


def find(context: LogContext) -> Iterator[Finding]:
    reports = context.messages(MessageKind.DESYNC_JOINED)
    sides = dict.fromkeys(
        (numbers(event.values[0]), event.values[1]) for event in context.messages(MessageKind.DESYNC_STARTED)
    )
    if not reports or not sides or not all(op in COLLECTIVES for _, op in sides):
        return
    joined = sorted(numbers(reports[0].values[0]))
    whole = joined == list(range(context.size or len(joined))) == sorted(rank for ranks, _ in sides for rank in ranks)
    if not whole or any(wait.event.rank not in (None, wait.event.group_rank) for wait in context.timed_out_calls):
        return
    labels = [Label(ranks, op, op) for ranks, op in sides]
    where = f"at collective {reports[0].values[1]} of the desync report"
    if len(labels) > 1:
        yield disagreement(context, labels, where, size=len(joined), on=reports[:1], proven=False)
    else:
        message = f"all {len(joined)} ranks started the same `{labels[0].op}` {where}, and none finished it"
        yield context.finding(Kind.TRANSPORT, message, NETWORK, on=reports[:1], waiting=joined, calls=labels)
