"""A finding for ranks that make different calls at one position."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hangdoctor.analysis.knowledge import agreement, stack_patterns
from hangdoctor.analysis.knowledge.advice import EVEN_BATCHES, FIND_LINE, SAME_CALLS, SAME_SIZES
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.model.diagnosis import Citation, Finding, Kind, Label
from hangdoctor.model.log_events import LogEvent
from hangdoctor.model.ranks import doing


def disagreement(
    context: LogContext,
    labels: Sequence[Label],
    where: str,
    *,
    size: int | None,
    on: Iterable[LogEvent | Citation],
    proven: bool,
    details: Sequence[str] = (),
) -> Finding:
    """Labels with equal text are one side. The minority is at fault only where the logs show a majority of `size`."""
    sides: dict[str, set[int]] = {}
    for label in labels:
        sides.setdefault(label.text, set()).update(label.ranks)
    ordered = sorted(labels, key=lambda label: len(sides[label.text]))
    odd = ordered[0]
    usual = next((label for label in reversed(ordered) if label.op != odd.op), ordered[-1])
    if odd.op == usual.op:
        kind, help = Kind.ARGUMENT_MISMATCH, SAME_SIZES
        message = f"ranks pass different arguments to `{odd.op}` {where}"
    else:
        kind, help = Kind.OP_MISMATCH, SAME_CALLS
        calls = [f"{doing(sides[side.text], 'calls')} `{side.op}`" for side in (odd, usual)]
        message = f"{' and '.join(calls)} {where}"
    if odd.op == "barrier" and stack_patterns.in_backward(usual.stack):
        kind, help = Kind.UNEVEN_INPUTS, EVEN_BATCHES
        message = f"{doing(sides[odd.text], 'is')} in a `barrier` while the others reduce gradients {where}"
    return context.finding(
        kind,
        message,
        help if any(label.stack for label in labels) else f"{help}; {FIND_LINE}",
        on=on,
        proven=proven and kind is not Kind.UNEVEN_INPUTS,
        culprits=agreement.minority(sides.values(), size),
        waiting=set().union(*sides.values()),
        calls=ordered,
        details=details,
    )
