"""The reasons for which one call waits for another. Each edge of the wait graph carries one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum


class Strength(IntEnum):
    """When a wait that a rule demands really takes place."""

    ALWAYS = 0
    UNBUFFERED = 1  # once a message outgrows the buffers
    CHANCE = 2


@dataclass(frozen=True, slots=True)
class Rule:
    text: str
    strength: Strength = Strength.ALWAYS
    inferred: bool = False  # not read in source or documented, so no job is ever stopped because of it

    def is_a(self, other: Rule) -> bool:
        """Whether it is that rule, inferred or not."""
        return replace(self, inferred=other.inferred) == other


PROGRAM = Rule("a thread makes its calls one after another")
COLLECTIVE = Rule("a collective needs every member of its group")
ROOT = Rule("a collective with a root needs the ranks that its data passes through")
BUFFERED_COLLECTIVE = Rule("a collective that only sends waits once the buffers are full", Strength.UNBUFFERED)
ANY_MEMBER = Rule("a collective may be held up by any member", Strength.UNBUFFERED, inferred=True)
RECEIVE = Rule("a receive needs its send")
SEND = Rule("a send needs its receive")
BUFFERED_SEND = Rule("a send waits for its receive once the buffers are full", Strength.UNBUFFERED)
MISMATCH = Rule("different calls at one position never complete")
UNDEFINED = Rule("calls that disagree may never complete", inferred=True)
UNCONFIRMED = Rule("a call that cannot have completed is still pending", inferred=True)
CREATION = Rule("making a group waits for all of its members")
COMMUNICATOR = Rule("the first use of a communicator blocks the host until all its ranks use it")
CONNECTION = Rule("the first message in a direction blocks the host until the peer posts its side")
SPLIT = Rule("splits of the world's communicator need every rank and pair by count alone")
QUEUE = Rule("calls on one communicator run in the order of issue")
STREAM = Rule("a synchronous call holds back the later calls on its stream")
WAITED_STREAM = Rule("a wait holds back the later calls on its stream", inferred=True)  # which stream is not recorded
HOST_WAIT = Rule("the host waits for this call")
GPU_WAIT = Rule("a host that synchronises or reads a tensor waits for the calls before it")
ONE_KERNEL = Rule("collectives of two communicators need not overlap on one GPU", Strength.CHANCE, inferred=True)
