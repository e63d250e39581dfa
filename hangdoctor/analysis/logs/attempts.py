"""Tells jobs and attempts apart, within a file and across files.

A file is cut where a launcher reports its workers' end. The pieces then join the earliest job that they do not
contradict: one rank cannot fail first in two ways, and one node cannot have two launchers.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.grouping import group_by
from hangdoctor.model.log_events import (
    KnownMessage,
    LogEvent,
    MessageKind,
    PrintedException,
    StacksDumped,
    TextRead,
    TimedOut,
    WorkerEnded,
    WorkerSignalled,
)

FAR_APART_S = 6 * 3600
_MOST_TRIED = 64  # jobs that a piece is compared with


@dataclass
class Attempt:
    events: list[LogEvent] = field(default_factory=list)
    claims: dict[Hashable, Hashable] = field(default_factory=dict)
    clock_s: int | None = None
    job: int = 0
    attempt: int = 0

    def agrees(self, other: Attempt) -> bool:
        if self.clock_s is not None and other.clock_s is not None and abs(self.clock_s - other.clock_s) > FAR_APART_S:
            return False
        return all(self.claims.get(key, value) == value for key, value in other.claims.items())

    def absorb(self, other: Attempt) -> None:
        self.events += other.events
        self.claims |= other.claims
        self.clock_s = other.clock_s if self.clock_s is None else self.clock_s


def attempts(events: Sequence[LogEvent]) -> list[Attempt]:
    files = group_by((event for event in events if not isinstance(event, DumpSummary)), lambda event: event.file)
    dumps = group_by((event for event in events if isinstance(event, DumpSummary)), lambda dump: dump.job)
    return _with_dumps(_of_text(files), [[*same] for same in dumps.values()])


def _with_dumps(found: list[Attempt], dumps: list[list[LogEvent]]) -> list[Attempt]:
    """Each attempt overwrites the dumps of the one before, so one job's dumps are those of its last."""
    jobs = len({attempt.job for attempt in found})
    if jobs == len(dumps) == 1:
        found[-1].events += dumps[0]
        return found
    return found + [Attempt(events, job=jobs + number) for number, events in enumerate(dumps)]


def _of_text(files: dict[str, list[LogEvent]]) -> list[Attempt]:
    found: list[Attempt] = []
    latest: dict[int, int] = {}  # by job, its last attempt
    unclaimed: list[Attempt] = []
    for events in files.values():
        read = [event for event in events if isinstance(event, TextRead)]
        previous = None
        for piece in _pieces(events):
            _claim(piece, read[0] if read else None)
            if previous is None and not piece.claims and piece.clock_s is None:
                unclaimed.append(piece)
                continue
            candidates = range(max(previous or 0, len(found) - _MOST_TRIED), len(found))
            home = next((index for index in candidates if found[index].agrees(piece)), len(found))
            if home < len(found):
                found[home].absorb(piece)
            else:
                _number(piece, found[previous] if previous is not None else _same_job(piece, found), latest)
                found.append(piece)
            previous = home
    return _with_unclaimed(found, unclaimed)


def _same_job(piece: Attempt, found: list[Attempt]) -> Attempt | None:
    restarted = "attempt" in piece.claims and found and found[-1].claims.get("attempt") != piece.claims["attempt"]
    return found[-1] if restarted and found[-1].claims.get("job") == piece.claims.get("job") else None


def _number(piece: Attempt, earlier: Attempt | None, latest: dict[int, int]) -> None:
    piece.job = earlier.job if earlier else len(latest)
    piece.attempt = latest[piece.job] = latest.get(piece.job, -1) + 1


def _with_unclaimed(found: list[Attempt], unclaimed: list[Attempt]) -> list[Attempt]:
    """A piece that nothing dates, such as a stack dump, belongs to the only job. Among several it stands alone."""
    rest = Attempt([event for piece in unclaimed for event in piece.events], job=len({each.job for each in found}))
    if len(found) == 1:
        found[0].absorb(rest)
    elif any(not isinstance(event, TextRead) for event in rest.events) or (rest.events and not found):
        found.append(rest)
    return found


def _pieces(events: list[LogEvent]) -> Iterator[Attempt]:
    piece, ended, quoting = Attempt(), False, False
    for event in events:
        if ended and _begins_anew(event, quoting):
            yield piece
            piece, ended = Attempt(), False
        piece.events.append(event)
        ended |= isinstance(event, WorkerEnded) or _is_message(event, MessageKind.CANCELLED)
        quoting = isinstance(event, WorkerEnded) and event.rank is not None
    yield piece


def _begins_anew(event: LogEvent, quoting: bool) -> bool:
    """Whether it belongs to a new attempt, and not to the launcher's summary of the last."""
    if isinstance(event, WorkerEnded):
        return event.agent is not None
    if isinstance(event, PrintedException):
        return not quoting and not event.type.endswith(("ChildFailedError", "CalledProcessError"))
    if _is_message(event, MessageKind.CANCELLED, MessageKind.RESTARTING, MessageKind.HOST_OUT_OF_MEMORY):
        return False
    return not isinstance(event, TextRead)


def _is_message(event: LogEvent, *kinds: MessageKind) -> bool:
    return isinstance(event, KnownMessage) and event.message_kind in kinds


def _claim(piece: Attempt, read: TextRead | None) -> None:
    """Notes what can have only one value in an attempt, such as each rank's first timeout."""
    claims = piece.claims
    if read and read.named_job:
        claims["job"] = read.named_job
    if read and read.named_attempt is not None:
        claims["attempt"] = read.named_attempt
    for event in piece.events:
        if isinstance(event, TimedOut | WorkerEnded | WorkerSignalled) and piece.clock_s is None:
            piece.clock_s = event.clock_s
        if isinstance(event, TimedOut) and event.rank is not None and event.clock_s is not None and event.group is None:
            # A repeat of the message names its group, and has a later time.
            claims.setdefault(("timeout", event.rank), (event.seq, event.clock_s))
        elif isinstance(event, WorkerEnded) and event.first and event.launcher == "torchrun":
            if event.agent is not None:
                claims.setdefault(("agent", event.file, event.process, event.agent), event.pid)
            if event.rank is not None and event.local_rank is not None:
                claims.setdefault(("node", event.rank - event.local_rank), (event.rank, event.pid))
        elif isinstance(event, StacksDumped) and event.job:
            claims.setdefault("store", event.job)
