"""What the analysis concludes. Every text in here may come from the job, so reporters treat it as data."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum

from hangdoctor.model.stacks import Stack

MOST_CALLS = 8


class Kind(str, Enum):
    MISSING_CALL = "missing-call"
    OP_MISMATCH = "op-mismatch"
    ARGUMENT_MISMATCH = "argument-mismatch"
    GROUP_MISMATCH = "group-mismatch"
    GROUP_CREATION_MISMATCH = "group-creation-mismatch"
    UNMATCHED_P2P = "unmatched-p2p"
    TAG_MISMATCH = "tag-mismatch"
    WAIT_CYCLE = "wait-cycle"
    THREAD_UNSAFE = "thread-unsafe"
    UNWAITED_WORK = "unwaited-work"
    UNEVEN_INPUTS = "uneven-inputs"
    DDP_UNUSED_PARAMETERS = "ddp-unused-parameters"
    DDP_MODEL_MISMATCH = "ddp-model-mismatch"
    RANK_CRASHED = "rank-crashed"
    RANK_EXITED = "rank-exited"
    RANK_STUCK = "rank-stuck"
    RENDEZVOUS = "rendezvous"
    DEVICE_CONFLICT = "device-conflict"
    UNSUPPORTED_CALL = "unsupported-call"
    TRANSPORT = "transport"


class Certainty(str, Enum):
    PROVEN = "proven"
    LIKELY = "likely"
    PREDICTED = "predicted"


class Verdict(str, Enum):
    CLEAN = "clean"
    FAULT = "fault"
    INCONCLUSIVE = "inconclusive"


class Ending(str, Enum):
    EXITED = "exited"
    DEADLOCK = "deadlock"
    TIMEOUT = "timeout"
    SIGNAL = "signal"


@dataclass(frozen=True, slots=True)
class Job:
    ended: Ending | None = None  # None while it runs
    exit_code: int | None = None  # None where hangdoctor stopped it
    signalled_ns: int | None = None  # when a signal from outside asked it to end


@dataclass(frozen=True, slots=True)
class Unsupported:
    """What a rehearsal has no stand-in for, and the user's line that needs it."""

    feature: str
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, slots=True)
class Gap:
    """What is missing from the evidence, and how to collect it."""

    message: str
    help: str | None = None
    unsupported: Unsupported | None = None  # where it is a limit of a rehearsal, and so no failure of the job


@dataclass(frozen=True, slots=True)
class Note:
    """A harmless oddity. It never changes the verdict."""

    message: str
    accepted: bool = field(default=False, compare=False, repr=False)  # it stands for a finding that the user accepts


@dataclass(frozen=True, slots=True, order=True)
class WorldId:
    attempt: int = 0
    index: int = 0


@dataclass(frozen=True, slots=True)
class Place:
    rank: int
    host: str | None = None
    pid: int | None = None
    gpu: str | None = None


@dataclass(frozen=True, slots=True)
class GroupRef:
    name: str | None
    ranks: tuple[int, ...] | None
    role: str | None = None


@dataclass(frozen=True, slots=True)
class Label:
    """One side of a finding: ranks that did the same thing at the same place."""

    ranks: tuple[int, ...]
    text: str  # `all_reduce float32[9]`, or `asleep` for a rank outside communication
    op: str | None = None
    group: GroupRef | None = None
    index: int | None = None
    stack: Stack | None = None
    thread: str | None = None  # given only where threads matter
    before: tuple[tuple[int | None, str], ...] = ()  # index and text of the calls just before it, oldest first


@dataclass(frozen=True, slots=True)
class Excerpt:
    """Lines of source as they were when the job ran. The numbers rise, and may skip."""

    file: str
    lines: tuple[tuple[int, str], ...]
    line: int  # the one to change
    observed: bool = True  # a record shows that the line ran; or else it is only a candidate


@dataclass(frozen=True, slots=True)
class Edge:
    """Ranks that wait for other ranks."""

    ranks: tuple[int, ...]
    on: tuple[int, ...]
    text: str  # the call in which they wait
    stack: Stack | None = None
    rule: str | None = None  # why the backend makes them wait
    inferred: bool = False


@dataclass(frozen=True, slots=True)
class Citation:
    """A line of a log or dump on which a finding rests."""

    file: str
    line: int | None = None
    text: str | None = None


@dataclass(frozen=True, slots=True)
class Observation:
    """A fact from a log that is no fault, such as how the job ended or its last progress."""

    message: str
    citation: Citation | None = None


@dataclass(frozen=True, slots=True)
class Premise:
    """The accident that a rehearsal provoked, without which the finding does not arise."""

    accident: str  # as `--provoke` names it
    rank: int
    step: int | None = None  # the optimizer step in which it struck, from 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    kind: Kind
    certainty: Certainty
    message: str
    help: str
    world: WorldId = WorldId()
    culprits: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    places: tuple[Place, ...] = ()
    calls: tuple[Label, ...] = ()  # at most MOST_CALLS; the first holds the line to look at
    details: tuple[str, ...] = ()  # one short sentence each
    excerpts: tuple[Excerpt, ...] = ()
    edges: tuple[Edge, ...] = ()
    citations: tuple[Citation, ...] = ()
    premise: Premise | None = None


@dataclass(frozen=True, slots=True)
class ThreadStack:
    """The latest stack of one thread, shared by these ranks."""

    ranks: tuple[int, ...]
    thread: str | None
    state: str | None
    stack: Stack


@dataclass(frozen=True, slots=True)
class LaneCall:
    text: str
    op: str
    group: str | None
    index: int | None
    stack: Stack | None
    state: str  # done, pending or failed
    divergent: bool = False


@dataclass(frozen=True, slots=True)
class Lane:
    """The calls around the first finding, oldest first, of ranks that all made the same ones."""

    ranks: tuple[int, ...]
    calls: tuple[LaneCall, ...]


@dataclass(frozen=True, slots=True)
class SourceLine:
    file: str
    line: int
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Coverage:
    """What a rehearsal covered, beside its ranks and calls."""

    steps: int | None = None  # optimizer steps: the fewest of any rank that took one
    lines: int | None = None  # of the user's files that communicate; known only in a clean run
    never_ran: tuple[SourceLine, ...] = ()  # those of them that ran on no rank


@dataclass(frozen=True, slots=True)
class StallTime:
    """When the job stopped moving."""

    began: datetime  # by the clock of a rank's host; it has no zone where a log gives none
    lasted_s: float | None = None  # as far as it was seen
    resumed: bool = False  # the job has gone on since


@dataclass(frozen=True, slots=True)
class StepWork:
    """One point of a straggler's plot: the time outside waits in a step."""

    at_s: float  # from `Straggler.since`; negative before it
    own_s: float
    peers_s: float  # the median of the ranks that do the same work


@dataclass(frozen=True, slots=True, kw_only=True)
class Straggler:
    """Ranks that take longer over a step than others that do the same work. It never changes the verdict."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    delay_s: float  # the median, per step
    share: float  # of the time of a step
    since: datetime
    until: datetime | None = None  # None if it has lasted to the newest step
    between: tuple[Label, ...] = ()  # the two calls between which most of the delay arises, if known
    between_share: float = 0  # of the delay
    plot: tuple[StepWork, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnosis:
    verdict: Verdict
    ranks_seen: int = 0
    ranks_expected: int | None = None
    calls_seen: int = 0
    job: Job | None = None
    findings: tuple[Finding, ...] = ()
    notes: tuple[Note, ...] = ()
    gaps: tuple[Gap, ...] = ()
    root: str | None = None  # the job's working folder; files under it are shown relative to it
    stacks: tuple[ThreadStack, ...] = ()
    lanes: tuple[Lane, ...] = ()
    sources: tuple[tuple[str, str], ...] = ()  # file and text of the user's files, as they were
    observations: tuple[Observation, ...] = ()  # with no finding, the first says how the job ended
    deadlocked: bool = False  # the job still runs, and will be stopped unless its proven deadlock dissolves
    coverage: Coverage | None = None  # None unless the job was rehearsed
    stall: StallTime | None = None
    stragglers: tuple[Straggler, ...] = ()

    @property
    def limits(self) -> tuple[Gap, ...]:
        """The gaps that are limits of a rehearsal."""
        return tuple(gap for gap in self.gaps if gap.unsupported)
