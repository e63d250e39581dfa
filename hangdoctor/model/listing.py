"""One recorded call, as `hangdoctor log` shows it."""

from __future__ import annotations

from dataclasses import dataclass

from hangdoctor.model.diagnosis import GroupRef, WorldId
from hangdoctor.model.ops import Signature
from hangdoctor.model.stacks import Stack


@dataclass(frozen=True, slots=True, kw_only=True)
class ListedCall:
    world: WorldId
    rank: int
    group: GroupRef
    index: int
    text: str
    signature: Signature
    peer: int | None  # global ranks, unlike those of the signature
    root: int | None
    thread: str | None
    entered_ns: int
    utc_offset_s: int | None  # of its host's time zone
    wait_s: float | None  # for how long the rank waited for it: its GPU, where calls are queued
    state: str  # entered, returned, waiting, waited, wait_failed, dropped or rejected
    stack: Stack | None
