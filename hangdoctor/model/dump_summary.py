"""What a Flight Recorder dump says, apart from the collectives that go to the matcher."""

from __future__ import annotations

from dataclasses import dataclass

from hangdoctor.model.log_events import LogEvent
from hangdoctor.model.ops import Shape
from hangdoctor.model.stacks import Stack


@dataclass(frozen=True, slots=True)
class DumpedCall:
    group: str
    op: str
    seq: int | None  # a collective's position in its group
    peer: int | None  # a group rank
    inputs: tuple[Shape, ...] | None
    outputs: tuple[Shape, ...] | None
    dtype: str | None
    stack: Stack | None
    finished: bool | None  # None where the dump cannot say; Gloo calls a failed one finished, too
    created_ns: int | None = None  # when the host enqueued it, since 1970


@dataclass(frozen=True, slots=True)
class DumpedGroup:
    name: str
    role: str | None
    ranks: tuple[int, ...]
    reached: int | None  # the sequence number of its newest collective
    finished: int | None  # all collectives up to this number have finished
    counted: int | None  # the backend's own count of its collectives; None where sends and receives count too


@dataclass(frozen=True, slots=True, kw_only=True)
class DumpSummary(LogEvent):
    """One rank's Flight Recorder dump: its oldest unfinished calls and its last ones, oldest first."""

    job: str
    backend: str | None
    size: int
    groups: tuple[DumpedGroup, ...]
    calls: tuple[DumpedCall, ...]
    hides_messages: bool = False  # it made sends or receives that its backend does not record, or not to their end
