"""What consoles, NCCL's logs, RAS reports and stack dumps state. Nothing in here is a conclusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from itertools import accumulate

from hangdoctor.model.diagnosis import Citation
from hangdoctor.model.stacks import Stack

DAY_S = 24 * 3600
CLOCKS_APART_S = 60  # by which two hosts' clocks may differ, or that of `dmesg -T` may drift
UNKNOWN_YEAR = 1904  # in a time whose log names no year, and never shown; a leap year, so that every day exists
_DAYS_BEFORE = tuple(accumulate((0, 0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30)))


def clock_of(month: int, day: int, time_of_day_s: int) -> int:
    """As `LogEvent.clock_s` counts: in a year of 365 days, whose first is day 1."""
    return (_DAYS_BEFORE[month] + day) * DAY_S + time_of_day_s


@dataclass(frozen=True, slots=True, kw_only=True)
class LogEvent:
    """Something that a file says."""

    process: str  # its line's prefix without the rank
    at: int = 0  # its order in the file
    file: str
    line: int | None = None
    text: str = ""
    rank: int | None = None  # global, from a `[rank3]:` prefix or from the source itself
    task: int | None = None  # srun's or mpirun's label: a rank, or a whole node
    local_rank: int | None = None
    host: str | None = None
    pid: int | None = None
    clock_s: int | None = None  # seconds since the start of a year that the line does not name
    stack: Stack | None = None  # of the traceback whose message holds the event

    @property
    def citation(self) -> Citation:
        return Citation(self.file, self.line, self.text or None)


@dataclass(frozen=True, slots=True, kw_only=True)
class TextRead(LogEvent):
    """A text file was read to its end. `line` is its last."""

    calm_lines: int = 0  # how many lines come before the first that belongs to an error
    prefixed_ranks: frozenset[int] = frozenset()  # of the lines that were read, which are not all
    named_rank: int | None = None  # as in `rank3.log`
    named_job: str | None = None  # as in `slurm-1234.out`
    named_attempt: int | None = None  # as in torchrun's `attempt_1/`


class MessageKind(Enum):
    """What a `KnownMessage` is about. The comments name its values."""

    ABORTING = "aborting"
    BARRIER_MISSED = "barrier missed"  # group ranks
    BARRIER_REACHED = "barrier reached"  # group rank
    CANCELLED = "cancelled"  # the scheduler, its reason, its id of the job
    CONNECT_FAILED = "connect failed"  # host, port
    CONNECT_RETRIED = "connect retried"  # host, port
    DAMAGED = "damaged"  # what the line was: timeout, call or frame
    DDP_COUNT = "ddp count"  # group rank, its parameters, other group rank, its parameters
    DDP_SHAPE = "ddp shape"  # group rank, parameter index, sizes, `sizes` or `strides`
    DDP_UNFINISHED = "ddp unfinished"
    DDP_UNUSED = "ddp unused"  # group rank, indices or names
    DESYNC_ABSENT = "desync absent"  # group ranks, the collective that they did not join
    DESYNC_JOINED = "desync joined"  # group ranks, the collective that they did not finish
    DESYNC_STARTED = "desync started"  # group ranks, op
    DUPLICATE_GPU = "duplicate gpu"  # own group rank, other group rank, bus id
    EXITING = "exiting"
    FOLDED = "folded"  # how many lines Ray folded into this one
    HEARTBEAT_LOST = "heartbeat lost"
    HOST_OUT_OF_MEMORY = "host out of memory"
    ID_AWAITED = "id awaited"  # own group rank, store key
    INTERRUPTED = "interrupted"  # the signal that the launcher got
    JOINED_TOO_FEW = "joined too few"  # joined, expected
    LAUNCHED = "launched"  # the fewest workers that it starts on its node
    LINK_FAILED = "link failed"  # peer, what failed
    MESH_FAILED = "mesh failed"
    NAME_UNRESOLVED = "name unresolved"  # host, port
    PEER_LOST = "peer lost"  # address
    PORT_TAKEN = "port taken"  # port
    REMOTE_ERROR = "remote error"  # a peer's exit or the network
    RENDEZVOUS_FAILED = "rendezvous failed"
    REPORT_WITHDRAWN = "report withdrawn"  # hangdoctor says that the stall which it reported has passed
    RESTARTING = "restarting"
    SHELL_SAW_SIGNAL = "shell saw signal"  # the signal that ended a command of a script, the command
    SIZE_MISMATCH = "size mismatch"  # bytes that came, bytes expected
    STORE_BARRIER_FAILED = "store barrier failed"  # rank, key, world size, arrivals
    STORE_BARRIER_PASSED = "store barrier passed"
    STORE_BARRIER_WAITING = "store barrier waiting"  # rank, key, world size, arrivals
    STORE_KEY_AWAITED = "store key awaited"  # key
    STORE_LOST = "store lost"
    THREADS_RACED = "threads raced"
    WORLD_SIZE = "world size"  # size


@dataclass(frozen=True, slots=True, kw_only=True)
class KnownMessage(LogEvent):
    """A known message. A value that this release of torch does not print is an empty string."""

    message_kind: MessageKind
    values: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class LoggedWait:
    """What a line says with its time stamp and the time that a call has run."""

    since: datetime  # without a zone, and in `UNKNOWN_YEAR`, where the line names none
    lasted_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class TimedOut(LogEvent):
    """A backend gave up on a call."""

    backend: str
    group_rank: int | None = None
    group: str | None = None
    op: str | None = None  # as in `Signature`, or `coalesced`
    seq: int | None = None
    numel_in: int | None = None
    numel_out: int | None = None
    timeout_s: int | None = None
    ran_ms: int | None = None
    echo: bool = False  # the line quotes the timeout, as the rank aborts or raises
    wait: LoggedWait | None = None  # never of an echo, which may be printed minutes later


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupProgress(LogEvent):
    """The watchdog's counters of one group: after its own failure at `seq`, or on a signal to dump."""

    group: str | None
    role: str | None = None
    group_rank: int | None = None
    seq: int | None = None
    enqueued: int | None = None
    completed: int | None = None
    signalled_by: int | None = None  # the rank that timed out first


@dataclass(frozen=True, slots=True, kw_only=True)
class CallTraced(LogEvent):
    """`stack` is where the call that timed out was made."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Fingerprint(LogEvent):
    """One side of a comparison under `TORCH_DISTRIBUTED_DEBUG=DETAIL`."""

    group_rank: int
    own: bool  # the side of the rank that printed it
    op: str
    seq: int | None = None
    shapes: str | None = None
    dtypes: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class PrintedException(LogEvent):
    """An exception or a fatal error was printed."""

    type: str
    message: str
    reason: str | None = None  # what NCCL adds under `Last error:`
    continuation: str = ""  # the next lines with the same rank's prefix, which most often belong to the message
    source: str | None = None  # the innermost line of code
    outermost: bool | None = None  # the traceback reaches the program's top, so nothing caught it
    thread_name: str | None = None  # where it ended a thread only
    ignored: bool = False  # raised in a finaliser or an exit handler
    chained: bool = False  # raised while that process's previous one was handled
    mixed_stack: Stack | None = None  # the frames of tracebacks that were printed into each other, each once
    quoted: bool = False  # in torchrun's summary
    known: bool = False  # its message also matched a pattern, and so is an event of its own
    spawn_index: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerEnded(LogEvent):
    """A launcher reports a worker's end. `rank`, `local_rank`, `host` and `pid` are the worker's."""

    launcher: str
    code: int | None = None
    signal: str | None = None
    first: bool = False  # the first that this launcher saw die
    agent: int | None = None  # the launcher's pid


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerSignalled(LogEvent):
    """A launcher ends a worker, `pid`, that was still alive."""

    agent: int | None = None


@dataclass(frozen=True, slots=True)
class NcclCall:
    op: str
    count: int
    dtype: str
    reduce_op: str
    root: int  # the peer of a send or a receive


@dataclass(frozen=True, slots=True)
class NcclCalls:
    """The last calls of one kind on a communicator, oldest first."""

    total: int = 0
    calls: tuple[NcclCall, ...] = ()
    op_counts: Sequence[int] = ()
    lines: Sequence[int] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Communicator(LogEvent):
    """One process's part of an NCCL communicator. `group_rank` is None where its creation is not in the log."""

    size: int | None
    group_rank: int | None = None
    comm_id: str | None = None  # equal on all members
    parent: int | None = None  # `at` of the communicator that it was split from
    bus_id: str | None = None
    ready: bool = False
    closed: bool = False
    collectives: NcclCalls = NcclCalls()
    messages: NcclCalls = NcclCalls()


@dataclass(frozen=True, slots=True, kw_only=True)
class Splits(LogEvent):
    """How often a process took part in `ncclCommSplit`. `line` is that of the last time."""

    as_member: int
    without_color: int
    last_word: bool  # it logged nothing after a split without colour


@dataclass(frozen=True, slots=True)
class RasRank:
    group_rank: int | None
    host: str | None = None
    pid: int | None = None
    gpu: str | None = None
    counts: tuple[tuple[str, int], ...] = ()  # launches by op
    lost: str | None = None  # unresponsive or dead
    error: str | None = None


@dataclass(frozen=True, slots=True)
class RasCommunicator:
    hash: str
    size: int | None
    ranks: tuple[RasRank, ...]  # the text form lists outliers only
    tallies: tuple[tuple[str, int, int], ...] = ()  # op, launches, how many ranks have that many


@dataclass(frozen=True, slots=True, kw_only=True)
class RasReport(LogEvent):
    """One answer of NCCL's RAS."""

    communicators: tuple[RasCommunicator, ...]
    lost: tuple[RasRank, ...] = ()  # processes, apart from any communicator
    size: int | None = None  # of the job, or of its largest communicator
    taken: str | None = None


@dataclass(frozen=True, slots=True)
class DumpedThread:
    name: str | None
    stack: Stack
    main: bool = False
    state: str = ""  # the kernel's letter, if it is known: R runs, S sleeps, D waits for a disk or a driver
    source: str | None = None  # the innermost line of code
    arguments: tuple[tuple[str, str], ...] = ()  # group and peer of the torch.distributed call that it is in
    kernel_wait: str = ""  # the kernel function in which it sleeps
    woke: bool | None = None  # it went to sleep anew while it was watched
    loop_calls: tuple[str, ...] = ()  # if it is in `sleep`, the names of what the loop around that line calls


@dataclass(frozen=True, slots=True, kw_only=True)
class StacksDumped(LogEvent):
    """The threads of one process at one moment. It has none where they could not be read."""

    threads: tuple[DumpedThread, ...]
    state: str | None = None  # of the process: stopped, running, sleeping
    world_size: int | None = None
    job: str | None = None  # equal for the ranks of one job
    uses_gpu: bool | None = None
    watched_s: float | None = None  # it was sampled several times in this span, in which:
    changed: bool | None = None  # the stack or the locals of its main thread changed
    woke: bool = False  # its main thread ran
    sampled: datetime | None = None  # when that span began, in its host's zone
    unreadable: str | None = None  # why there are no threads
    parent_pid: int | None = None
    workers: tuple[StacksDumped, ...] = ()  # of its DataLoaders
    awaited: bool = False  # of a worker: it has the number of the one whose batch its rank waits for
