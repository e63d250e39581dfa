"""The transport received more bytes than the call's buffer holds."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import FIND_LINE, SAME_SIZES
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import MessageKind


def find(context: LogContext) -> Iterator[Finding]:
    if messages := context.known(MessageKind.SIZE_MISMATCH):
        came, expected = messages[0].values
        yield context.finding(
            Kind.ARGUMENT_MISMATCH,
            f"the two sides of a call disagree on its size: {came} bytes against {expected}",
            f"{SAME_SIZES}; {FIND_LINE}",
            on=messages,
            details=[
                "the ranks pass different sizes, or are at different calls; the message does not say who is wrong"
            ],
        )
