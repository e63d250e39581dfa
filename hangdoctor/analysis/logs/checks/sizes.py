"""The transport received more bytes than the call's buffer holds."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import FIND_LINE, SAME_SIZES
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import Topic


def find(hearing: Hearing) -> Iterator[Finding]:
    if remarks := hearing.remarks(Topic.SIZE_MISMATCH):
        came, expected = remarks[0].values
        yield hearing.finding(
            Kind.ARGUMENT_MISMATCH,
            f"the two sides of a call disagree on its size: {came} bytes against {expected}",
            f"{SAME_SIZES}; {FIND_LINE}",
            on=remarks,
            details=[
                "the ranks pass different sizes, or are at different calls; the message does not say who is wrong"
            ],
        )
