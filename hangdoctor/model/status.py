"""How fast a job goes, and where its ranks stand. Nodes exchange these, so a reader treats them as untrusted."""

from __future__ import annotations

from datetime import datetime
from enum import Enum

from msgspec import Struct

from hangdoctor.model.diagnosis import Job, Label, Straggler


class JobState(str, Enum):
    STARTING = "starting"
    PROGRESSING = "progressing"
    STALLED = "stalled"
    ENDED = "ended"
    UNKNOWN = "unknown"


class RankPhase(str, Enum):
    STARTING = "starting"  # it has made no call yet
    RUNNING = "running"
    EXITED = "exited"
    FAILED = "failed"


class Stretch(Struct, frozen=True):
    """The work between two successive calls, wherever in a step that pair occurs."""

    key: int  # the same on all ranks
    after: Label
    before: Label
    seconds: bytes  # float32, for each step
    with_host: bytes = b""  # likewise, as in `RankSteps`


class RankSteps(Struct, frozen=True, kw_only=True):
    """One rank's newest steps, each by its own clock. The bytes are little-endian arrays of equal length."""

    rank: int
    host: str | None
    utc_offset_s: int | None
    sites: tuple[int, ...]  # a key for each call that most steps make
    anchor: int  # the one of them by whose position the steps of ranks are matched
    message_peers: tuple[int, ...]
    positions: bytes  # int64
    began_ns: bytes  # int64
    step_s: bytes  # float32
    work_s: bytes  # float32: the part of the step outside waits; NaN where its waits were not timed
    # Only where calls are queued:
    with_host_s: bytes = b""  # float32: the same, with the host's work that ran while its GPU waited
    gpu_bound: bytes = b""  # bool: the host was ahead of the GPU for most of the work
    stretches: tuple[Stretch, ...] = ()  # the longest few


class ChannelPosition(Struct, frozen=True, array_like=True):
    """A numbered sequence of calls: a group's collectives, or the messages from one rank to another."""

    key: int  # the same on all its ranks
    reached: int  # the position of this rank's newest call on it
    waits_at: int = 0  # the position up to which this rank needs the others to have come


class RankStatus(Struct, frozen=True, kw_only=True):
    rank: int
    host: str | None
    pid: int | None
    state: RankPhase
    active_ns: int  # when it last communicated
    utc_offset_s: int | None
    where: Label  # its ranks are left empty, so that equal places compare equal
    waits: bool = False  # in a call, or for other ranks to start
    channels: tuple[ChannelPosition, ...] = ()


class StepTime(Struct, frozen=True):
    now_s: float
    earlier_s: float | None = None
    waiting_share: float | None = None  # of a step, for the median rank


class NodeStatus(Struct, frozen=True, kw_only=True):
    """The ranks of one run folder."""

    run: str  # that folder's name
    written_ns: int
    size: int = 0  # of the world
    root: str | None = None  # the job's working folder
    ranks: tuple[RankStatus, ...] = ()
    members: tuple[tuple[int, tuple[int, ...]], ...] = ()  # of each channel on which one of them waits; none for all
    steps: tuple[RankSteps, ...] = ()


class SavedStatus(Struct, frozen=True, kw_only=True):
    """What a supervisor knows of its job. The leader knows all nodes, and a follower its own."""

    nodes: tuple[NodeStatus, ...] = ()  # its own first
    waited_s: float = 0  # for how long it has seen ranks wait with no progress
    step_time: StepTime | None = None
    stragglers: tuple[Straggler, ...] = ()
    leader: str | None = None  # the host of the node that it follows
    deadlocked: bool = False
    reported: str | None = None  # the first finding of its report on the present stall
    sees_progress: bool = True  # false where silence may be work that we cannot see
    final: bool = False  # the job has ended
    lost: tuple[str, ...] = ()  # the hosts that have stopped answering


class Awaiting(Struct, frozen=True):
    ranks: tuple[int, ...]
    on: tuple[int, ...]
    hosts: tuple[str, ...]  # of the ranks that are waited for


class JobStatus(Struct, frozen=True, kw_only=True):
    """What `hangdoctor status` shows."""

    state: JobState
    folder: str
    root: str | None = None
    ranks_seen: int = 0
    ranks_expected: int | None = None
    hosts: int = 0
    idle_s: float | None = None
    last_progress: datetime | None = None
    job: Job | None = None
    step_time: StepTime | None = None
    places: tuple[Label, ...] = ()  # where each class of ranks stands, the smallest class first
    awaiting: tuple[Awaiting, ...] = ()
    stragglers: tuple[Straggler, ...] = ()
    deadlocked: bool = False
    outcome: str | None = None  # of a job that has ended, or the report on its present stall
    notes: tuple[str, ...] = ()
