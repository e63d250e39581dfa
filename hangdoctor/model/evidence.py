"""What sources hand to the analysis: all of a post-mortem, or the next piece of a live job."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hangdoctor.model.diagnosis import Gap, Job, Note
from hangdoctor.model.facts import Fact
from hangdoctor.model.log_events import LogEvent
from hangdoctor.model.ops import Signature, SizeLayout
from hangdoctor.model.stacks import Stack

Table = NDArray[Any]

# `id` rises through a process's calls and marks. `index` counts from 1: a collective's position in its group
# (per backend object), or a message's position among those of that group, peer and direction.
CALL = np.dtype(
    [("id", "i8"), ("site", "i4"), ("index", "i8"), ("thread", "u2"), ("flags", "u1"), ("entered_ns", "i8")], align=True
)
# `stack` is -1 where the mark has none.
MARK = np.dtype(
    [("id", "i8"), ("kind", "u1"), ("call", "i8"), ("thread", "u2"), ("stack", "i4"), ("value", "i8")], align=True
)
SIZE = np.dtype("<u4")
# `trace` is a `Trace`, or None where its definition was lost. It ends at the next call.
TRACE = np.dtype([("id", "i8"), ("trace", "O")])
# A wait that the probe has timed. On a GPU, `began_us` holds the low 32 bits of that GPU's clock.
TIMED_WAIT = np.dtype(
    [("call", "i8"), ("began_us", "i8"), ("took_us", "i8"), ("on_gpu", "?"), ("after_pause", "?"), ("host_ahead", "?")]
)


class CallFlag(IntFlag):
    BATCHED = 1
    OPENS_BATCH = 2
    CAPTURED = 4  # into a CUDA graph: it does not run now
    INTERNAL = 8  # made by torch's C++, which keeps the handle


class Mark(IntEnum):
    """What became of a call. Entered, returned and completed are separate facts."""

    RETURNED = 2
    REJECTED = 3  # it raised before it reached the backend's queue
    WAITING = 4  # `value`: the wait's own timeout in ms, or 0
    WAITED = 5  # `value`: for a receive from any source, the sender's group rank plus 1
    WAIT_FAILED = 6
    POLLED = 7  # `value`: 1 if the handle said that it had completed
    FUTURE_TAKEN = 8
    DROPPED = 9  # its handle was freed without a wait
    COMPLETED = 10  # the backend reports it
    SYNCHRONIZED = 11  # the host has waited for all calls up to this one on the GPU whose index is `value`
    ENDING_BATCH = 12  # the batch that ends with this call is being handed to the backend, which can block
    ENDED_BATCH = 13
    AFTER = 15  # its stream makes it wait for the call whose id is `value` lower; `stack` is the line that asked
    HOST_STOP = 16  # the thread now waits for it to complete; `value`: 1 if only because the launch queue is full


@dataclass(frozen=True)
class Site:
    """A call's arguments and stack, which its repeats share. With a layout, each call has sizes of its own."""

    signature: Signature
    stack: Stack | None = None
    layout: SizeLayout | None = None

    @cached_property
    def _hash(self) -> int:
        return hash((self.signature, self.stack))

    def __hash__(self) -> int:
        return self._hash

    def sized(self, sizes: bytes | None) -> Site:
        """That of one call, whose entry in `Track.sizes` is given."""
        if self.layout is None or sizes is None:
            return self
        return Site(self.layout.filled(self.signature, np.frombuffer(sizes, SIZE).tolist()), self.stack)

    def with_columns(self, sizes: Table) -> Signature:
        """Its signature for many calls at once: each size in it is a column with a row for each call."""
        assert self.layout is not None
        columns = np.frombuffer(b"".join(sizes), SIZE).reshape(len(sizes), -1).T.astype(np.int64, order="C")
        return self.layout.filled(self.signature, columns, (np.ones(len(sizes), np.int64),))


@dataclass(frozen=True, slots=True, eq=False)
class Track:
    """Successive calls of one process and the marks of what became of them, with nothing missing in between."""

    process: str
    sites: tuple[Site, ...]
    calls: Table  # of CALL
    marks: Table = field(default_factory=lambda: np.zeros(0, MARK))
    stacks: tuple[Stack, ...] = ()  # of the marks
    after_loss: bool = False  # something before it is missing
    traces: Table = field(default_factory=lambda: np.zeros(0, TRACE))
    marked_ns: Table | None = None  # the time of each mark
    timed_waits: Table | None = None  # of TIMED_WAIT
    sizes: Table | None = None  # for each call whose site has a layout, the bytes of its numbers, of SIZE


@dataclass(frozen=True, slots=True, eq=False)
class Evidence:
    """Facts come before the tracks that need them, in the order of their times."""

    facts: tuple[Fact, ...] = ()
    tracks: tuple[Track, ...] = ()
    gaps: tuple[Gap, ...] = ()
    job: Job | None = None
    unreadable: bool = False  # one of the gaps stands for a whole log
    log_events: tuple[LogEvent, ...] = ()  # what consoles, dumps and other files state, as opposed to our recordings
    notes: tuple[Note, ...] = ()
