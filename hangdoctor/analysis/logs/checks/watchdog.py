"""Ranks time out at the same position of one group in different calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.logs.context import LogContext, TimedOutCall
from hangdoctor.analysis.logs.mismatch import disagreement
from hangdoctor.analysis.logs.positions import positions
from hangdoctor.model.diagnosis import Finding


def find(context: LogContext) -> Iterator[Finding]:
    for position in positions(context):
        sides = {signature(wait): wait for wait in position.waits}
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


def signature(wait: TimedOutCall) -> tuple[str | None, int | None]:
    """What must agree. NCCL runs a barrier as an all-reduce, so the name in the line counts, not the stack's."""
    return wait.event.op, wait.event.numel_in if _is_sized(wait.event.op) else None


def _is_sized(op: str | None) -> bool:
    return agreement.needs_equal_inputs(op, may_be_uneven=False)
