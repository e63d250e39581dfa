"""What the backends' timeouts show when the ranks' lines are compared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.knowledge.advice import FIND_LINE, NETWORK, TAKE_TURNS
from hangdoctor.analysis.logs.context import LogContext, TimedOutCall, ranks_in
from hangdoctor.analysis.logs.mismatch import disagreement
from hangdoctor.analysis.logs.positions import positions
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import CLOCKS_APART_S, MessageKind
from hangdoctor.model.ops import COLLECTIVES, RECV, SEND
from hangdoctor.model.ranks import doing

_OUT_OF_STEP = (
    "a barrier or a scalar has met another call, so the ranks are at different lines: look for a branch that only some "
    f"take, or for unequal numbers of batches; {FIND_LINE}"
)
_HOUR_S = 3600


def find_mismatch(context: LogContext) -> Iterator[Finding]:
    """Ranks time out at the same position of one group in different calls."""
    for position in positions(context):
        sides = {_signature(wait): wait for wait in position.waits}
        if len(sides) < 2:
            continue
        labels = context.wait_labels(position.waits)
        ops = {label.op for label in labels}
        scalar = any(wait.op == "all_reduce" and wait.event.numel_in == 1 for wait in position.waits)
        finding = disagreement(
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
        out_of_step = scalar and finding.kind is Kind.ARGUMENT_MISMATCH
        yield replace(finding, help=_OUT_OF_STEP) if out_of_step else finding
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
    if not found or len({wait.event.group for wait in waits} - {None}) > 1 or late_ranks(context):
        return
    if any(wait.op not in COLLECTIVES for wait in waits):
        return
    first, placed = found[0], [wait for position in found for wait in position.waits]
    size = len({wait.event.group_rank for wait in placed})
    in_subgroup = size < (context.size or max(context.ranks, default=0) + 1)
    if size != first.size or size < 2 or in_subgroup or min(wait.event.seq or 0 for wait in waits) < first.seq:
        return  # members of a subgroup may all be held up by a call on another
    call = f"`{first.waits[0].op}` {first.where}"
    if len(first.waits) == size:
        message, shown, why = f"all {size} ranks enqueued the same {call}, and none finished it", first.waits, ""
    elif first.waits[0].op in agreement.ROOTED and len(set(map(_signature, placed))) == 1:
        # In any other call, or before a different one, the ranks that are ahead may have made a call of their own.
        behind = doing(ranks_in(wait.event for wait in first.waits), "never finishes")
        message, shown = f"all {size} ranks enqueued the {call}, but {behind} it", placed
        why = "the others time out in later calls of the same kind and size, as a rank that only sends can run ahead"
    else:
        return
    yield context.finding(
        Kind.TRANSPORT,
        message,
        NETWORK,
        on=[wait.event for wait in shown[:2]],
        calls=context.wait_labels(shown if len(first.waits) == size else None),
        details=[
            why,
            "the log shows no dtype or root, so a mismatch in those is not ruled out",
            first.caveat,
            context.messages(MessageKind.DDP_COUNT) and "DDP's `inconsistent 0 params` only follows from the timeout",
        ],
    )


def late_ranks(context: LogContext) -> dict[int, int]:
    """Ranks that made a call only after another had timed out in it, with the seconds between their timeouts."""
    late = {}
    for position in positions(context):
        dated = [wait.event for wait in position.waits if wait.event.clock_s is not None and not wait.event.echo]
        first_s = min((event.clock_s or 0 for event in dated), default=0)
        for event in dated:
            after_s = (event.clock_s or 0) - first_s
            other_time_zone = abs((after_s + _HOUR_S / 2) % _HOUR_S - _HOUR_S / 2) < CLOCKS_APART_S
            if event.rank is not None and event.ran_ms and after_s * 1000 >= event.ran_ms and not other_time_zone:
                late[event.rank] = after_s
    return late


def find_late(context: LogContext) -> Iterator[Finding]:
    late = late_ranks(context)
    waits = [wait for wait in context.timed_out_calls if wait.event.rank in late]
    if not waits or 2 * len(late) > len(context.victims) or len(positions(context)) > 1:
        return
    first = positions(context)[0]
    yield context.finding(
        Kind.RANK_STUCK,
        f"{doing(late, 'reaches')} the `{waits[0].op}` {first.where} only after the others have timed out in it",
        "find what keeps it so long, such as loading or saving on one rank; if it must, raise the group's `timeout`",
        on=[waits[0].event, next(wait.event for wait in first.waits if wait.event.rank not in late)],
        culprits=late,
        calls=context.wait_labels(),
        details=[f"its own timeout comes {min(late.values())} s after the first, if the hosts' clocks agree"],
    )
