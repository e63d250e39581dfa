"""What the backends' timeouts show when the ranks' lines are compared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.knowledge.advice import NETWORK, TAKE_TURNS
from hangdoctor.analysis.logs.context import LogContext, TimedOutCall
from hangdoctor.analysis.logs.mismatch import disagreement
from hangdoctor.analysis.logs.positions import positions
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import MessageKind
from hangdoctor.model.ops import RECV, SEND


def find_mismatch(context: LogContext) -> Iterator[Finding]:
    """Ranks time out at the same position of one group in different calls."""
    for position in positions(context):
        sides = {_signature(wait): wait for wait in position.waits}
        if len(sides) < 2:
            continue
        labels = context.wait_labels(position.waits)
        ops = {label.op for label in labels}
        scalar = any(wait.op == "all_reduce" and wait.event.numel_in == 1 for wait in position.waits)
        yield disagreement(
            context,
            [
                replace(label, text=label.op or "") if len(ops) > 1 and not _is_sized(label.op) else label
                for label in labels
            ],
            position.where,
            size=position.size,
            on=[wait.event for wait in sides.values()],
            proven=all(wait.event.group for wait in position.waits),
            details=[position.caveat, "NCCL prints a `barrier` as an `all_reduce` of 1 element" if scalar else ""],
        )
        return


def _signature(wait: TimedOutCall) -> tuple[str | None, int | None]:
    """What must agree. NCCL runs a barrier as an all-reduce, so the name in the line counts, not the stack's."""
    return wait.event.op, wait.event.numel_in if _is_sized(wait.event.op) else None


def _is_sized(op: str | None) -> bool:
    return agreement.needs_equal_inputs(op, may_be_uneven=False)


def find_all_timed_out(context: LogContext) -> Iterator[Finding]:
    """Every rank times out, and either their calls fit together, or all of them send or all of them receive."""
    waits = context.timed_out_calls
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
            context.messages(MessageKind.DDP_COUNT) and "DDP's `inconsistent 0 params` only follows from the timeout",
        ],
    )
