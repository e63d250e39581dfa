"""Tells jobs and attempts apart, within a file and across files.

A file is cut where a launcher reports its workers' end, or starts anew after steps were logged. The pieces then join
the earliest job that they do not contradict: one rank cannot fail first in two ways, and one node cannot have two
launchers.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.grouping import group_by
from hangdoctor.model.log_events import (
    CLOCKS_APART_S,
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
from hangdoctor.model.output_events import (
    CheckpointSaved,
    Completed,
    ErrorLogged,
    JobOutput,
    LastOutput,
    ProgressLogged,
    RunAnnounced,
)

FAR_APART_S = 6 * 3600
_ENDS = MessageKind.CANCELLED, MessageKind.INTERRUPTED, MessageKind.SHELL_SAW_SIGNAL
_OF_THE_FILE = {"job", "attempt"}  # claims that its name makes
_MOST_TRIED = 64  # jobs that a piece is compared with


@dataclass
class Attempt:
    events: list[LogEvent] = field(default_factory=list)
    claims: dict[Hashable, Hashable] = field(default_factory=dict)
    clock_s: int | None = None
    launched: LogEvent | None = None  # the first words of its launcher
    has_trained: bool = False
    trained_s: int | None = None  # when it logged its last step
    restarts: bool = False  # its launcher starts the workers again
    job: int = 0
    attempt: int = 0

    def agrees(self, other: Attempt) -> bool:
        if self.clock_s is not None and other.clock_s is not None and abs(self.clock_s - other.clock_s) > FAR_APART_S:
            return False
        return all(self.claims.get(key, value) == value for key, value in other.claims.items())

    def is_over_before(self, other: Attempt) -> bool:
        """Whether `other` starts or trains after this one's end. The logs of its nodes may also follow each other."""
        ended_s = self.trained_s if self.clock_s is None else self.clock_s
        if other.launched is None and other.has_trained and other.trained_s is None:
            return self.clock_s is not None and other.clock_s is None and not other.claims.keys() - _OF_THE_FILE
        if other.launched is None:
            return ended_s is not None and other.trained_s is not None and other.trained_s > ended_s + CLOCKS_APART_S
        started_s = other.launched.clock_s
        if ended_s is None and self.launched and self.launched.clock_s is not None:
            ended_s = self.launched.clock_s + CLOCKS_APART_S
        return started_s is None or ended_s is None or started_s >= ended_s

    def absorb(self, other: Attempt) -> None:
        self.trained_s = other.trained_s or self.trained_s
        self.restarts |= other.restarts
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
        previous, pieces = None, list(_pieces(events))
        for piece in pieces:
            _claim(piece, read[0] if read else None)
        if not any(piece.claims or piece.clock_s is not None or (piece.launched and pieces[1:]) for piece in pieces):
            unclaimed += pieces
            continue
        for piece in pieces:
            lowest = 0 if previous is None else previous + found[previous].is_over_before(piece)
            candidates = range(max(lowest, len(found) - _MOST_TRIED), len(found))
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
    elif any(map(tells_of_a_fault, rest.events)) or (rest.events and not found):
        found.append(rest)
    return found


def _is_launch(event: LogEvent) -> bool:
    return _is_message(event, MessageKind.LAUNCHED)


def tells_of_a_fault(event: LogEvent) -> bool:
    """Whether it may. Every log has ordinary lines."""
    return not (_is_launch(event) or isinstance(event, TextRead | JobOutput | ErrorLogged | RunAnnounced))


def _pieces(events: list[LogEvent]) -> Iterator[Attempt]:
    piece, ended, trained = Attempt(), False, False
    for event in events:
        if (ended and _begins_anew(event)) or (trained and _is_launch(event)):
            yield piece
            piece, ended, trained = Attempt(), False, False
        trained |= isinstance(event, Completed) or (isinstance(event, ProgressLogged) and event.advances)
        piece.events.append(event)
        ended |= isinstance(event, WorkerEnded) or _is_message(event, *_ENDS)
    yield piece


def _begins_anew(event: LogEvent) -> bool:
    """Whether it belongs to a new attempt, and not to the launcher's summary of the last."""
    if isinstance(event, WorkerEnded):
        return event.agent is not None
    if isinstance(event, PrintedException):
        return not event.quoted and not event.type.endswith(("ChildFailedError", "CalledProcessError"))
    if _is_message(event, *_ENDS, MessageKind.RESTARTING, MessageKind.HOST_OUT_OF_MEMORY):
        return False
    return not isinstance(event, TextRead | LastOutput | CheckpointSaved | WorkerSignalled)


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
        if piece.launched is None and _is_launch(event):
            piece.launched = event
        if isinstance(event, ProgressLogged) and (event.advances or event.clock_s is not None):
            piece.has_trained, piece.trained_s = True, event.clock_s
        piece.restarts |= _is_message(event, MessageKind.RESTARTING)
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
