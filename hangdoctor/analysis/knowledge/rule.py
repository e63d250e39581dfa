"""The reasons for which one call waits for another. Each edge of the wait graph carries one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum


class BlockingCondition(IntEnum):
    """When a wait that a rule demands really takes place."""

    ALWAYS = 0
    UNBUFFERED = 1  # once a message outgrows the buffers
    CHANCE = 2


@dataclass(frozen=True, slots=True)
class WaitRule:
    text: str
    condition: BlockingCondition = BlockingCondition.ALWAYS
    inferred: bool = False  # not read in source or documented, so no job is ever stopped because of it

    def is_a(self, other: WaitRule) -> bool:
        """Whether it is that rule, inferred or not."""
        return replace(self, inferred=other.inferred) == other


PROGRAM = WaitRule("a thread makes its calls one after another")
COLLECTIVE = WaitRule("a collective needs every member of its group")
ROOT = WaitRule("a collective with a root needs the ranks that its data passes through")
BUFFERED_COLLECTIVE = WaitRule(
    "a collective that only sends waits once the buffers are full", BlockingCondition.UNBUFFERED
)
ANY_MEMBER = WaitRule("a collective may be held up by any member", BlockingCondition.UNBUFFERED, inferred=True)
RECEIVE = WaitRule("a receive needs its send")
SEND = WaitRule("a send needs its receive")
BUFFERED_SEND = WaitRule("a send waits for its receive once the buffers are full", BlockingCondition.UNBUFFERED)
MISMATCH = WaitRule("different calls at one position never complete")
UNDEFINED = WaitRule("calls that disagree may never complete", inferred=True)
UNCONFIRMED = WaitRule("a call that cannot have completed is still pending", inferred=True)
CREATION = WaitRule("making a group waits for all of its members")
COMMUNICATOR = WaitRule("the first use of a communicator blocks the host until all its ranks use it")
CONNECTION = WaitRule("the first message in a direction blocks the host until the peer posts its side")
SPLIT = WaitRule("splits of the world's communicator need every rank and pair by count alone")
QUEUE = WaitRule("calls on one communicator run in the order of issue")
STREAM = WaitRule("a synchronous call holds back the later calls on its stream")
# Inferred, since which stream waits is not recorded.
WAITED_STREAM = WaitRule("a wait holds back the later calls on its stream", inferred=True)
STREAM_WAIT = WaitRule("a stream that waits for a call, an event or another stream holds back its later calls")
HOST_WAIT = WaitRule("the host waits for this call")
GPU_WAIT = WaitRule("a host that synchronises or reads a tensor waits for the calls before it")
ONE_KERNEL = WaitRule(
    "collectives of two communicators need not overlap on one GPU", BlockingCondition.CHANCE, inferred=True
)
