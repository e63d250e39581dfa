"""Every rank times out, and either their calls fit together, or all of them send or all of them receive."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import NETWORK, TAKE_TURNS
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.analysis.logs.positions import positions
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import MessageKind
from hangdoctor.model.ops import RECV, SEND


def find(context: LogContext) -> Iterator[Finding]:
    waits = context.waits
    everyone = context.size is not None and len({wait.event.rank for wait in waits} - {None}) == context.size > 1
    if everyone and {wait.op for wait in waits} in ({SEND}, {RECV}):
        message = f"all {context.size} ranks wait in `{waits[0].op}`, so nobody makes the matching call"
        on = [wait.event for wait in waits]
        yield context.finding(Kind.WAIT_CYCLE, message, TAKE_TURNS, on=on, calls=context.wait_labels())
        return
    found = positions(context)
    # A rank that also timed out elsewhere may have had this call queued behind that one.
    if not found or len({(wait.event.group or found[0].waits[0].event.group) for wait in waits}) > 1:
        return
    first = found[0]
    if len(first.waits) != first.size or first.size < 2 or min(wait.event.seq or 0 for wait in waits) < first.seq:
        return
    in_subgroup = first.size < (context.size or max(context.ranks, default=0) + 1)
    if in_subgroup or any(wait.op in (SEND, RECV, "coalesced") for wait in waits):
        return  # members of a subgroup may all be held up by a call on another
    yield context.finding(
        Kind.TRANSPORT,
        f"all {first.size} ranks enqueued the same `{first.waits[0].op}` {first.where}, and none finished it",
        NETWORK,
        on=[wait.event for wait in first.waits[:2]],
        calls=context.wait_labels(first.waits),
        details=[
            "the log shows no dtype or root, so a mismatch in those is not ruled out",
            context.known(MessageKind.DDP_COUNT) and "DDP's `inconsistent 0 params` only follows from the timeout",
        ],
    )
