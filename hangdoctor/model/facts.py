"""What a source states about a process, apart from its calls.

`at` places a fact among the ids of the process's calls and marks. Times are those of the process's own host.
"""

from __future__ import annotations

from dataclasses import dataclass

from msgspec import Struct

from hangdoctor.model.ops import Shape
from hangdoctor.model.stacks import Stack
from hangdoctor.model.traces import TracePoint

NATIVE_THREAD = "native thread"  # as the probe names one that Python did not start, such as autograd's


class Fact(Struct, frozen=True, kw_only=True, gc=False):
    process: str  # any text that tells this process from the others
    at: int = 0
    time_ns: int = 0
    thread: int = 0


class Started(Fact, frozen=True, kw_only=True):
    host: str | None = None
    pid: int | None = None
    launcher_pid: int | None = None  # its parent, if that gave it a session of its own
    attempt: int = 0
    cwd: str | None = None
    torch: str | None = None
    nccl: str | None = None
    hip: str | None = None
    executable: str | None = None
    torch_path: str | None = None
    packages: tuple[tuple[str, str], ...] = ()  # name, version
    addresses: tuple[str, ...] = ()  # of its host
    utc_offset_s: int | None = None  # of its time zone
    env: tuple[tuple[str, str], ...] = ()
    # What the source can see: calls, p2p, waits, handles, groups, stores, threads, exit, training; and `stand-in`.
    observes: tuple[str, ...] = ()


class GroupOpening(Fact, frozen=True, kw_only=True):
    """The process enters the creation of a world or a group, as a member or not."""

    group: int  # numbered per process
    how: str  # init_process_group, new_group, split_group, or `found` where the creation was not seen
    world: int | None = None  # the number of the group that is its world; None for a world itself
    store: str | None = None  # worlds only: processes with equal text share one store
    python_store: bool = False  # worlds only: the store is Python code, so equal text may stand for different ones
    rank: int | None = None  # worlds only
    size: int | None = None  # worlds only
    ranks: tuple[int, ...] | None = None  # global ranks in group order; None for all
    backend: str | None = None  # as the caller asked for it
    device_id: str | None = None
    timeout_s: float | None = None
    local_sync: bool = False
    role: str | None = None  # `group_desc`, such as mesh_tp
    split: tuple[tuple[int, ...], ...] | None = None  # `split_group` only: all its member lists
    parent: tuple[int, ...] | None = None  # `split_group` only: the ranks that must call it
    inherited: tuple[str, int] | None = None  # through a fork: the process that made the group, and its number there
    stack: Stack | None = None
    checksum: int | None = None  # over the members of all groups so far that every rank of its world must make


class GroupNamed(Fact, frozen=True, kw_only=True):
    """The name that the members use for the group in the store. It is known before the creation blocks."""

    group: int
    name: str
    ranks: tuple[int, ...] | None = None  # where only now known
    rank: int | None = None  # worlds only, where only now known
    size: int | None = None


class GroupOpened(Fact, frozen=True, kw_only=True):
    group: int
    backends: tuple[tuple[str, str, str | None], ...] = ()  # device type, backend name, class
    timeout_s: float | None = None
    error: str | None = None
    bound: bool | None = None  # to a device, by `device_id` or by the backend itself
    fingerprint: str | None = None  # worlds in a Python store only: equal in processes that really share it


class NonMemberCreations(Fact, frozen=True, kw_only=True):
    """Successive calls of `new_group` that left the process out and have returned. It is placed at the last one's end.

    `model/creations.py` gives back the facts that it stands for.
    """

    group: int  # the number of the first
    name: int | None = None  # the first one's; both count up. None where torch has named none
    count: int
    # By id: an opening whose `ranks` are offsets from the first member, and how many of the calls follow it.
    patterns: tuple[tuple[int, GroupOpening, int], ...]
    creations: bytes  # compressed
    checksum: int | None = None  # as the last one's `GroupOpening` has it


class GroupClosing(Fact, frozen=True, kw_only=True):
    group: int
    stack: Stack | None = None


class GroupClosed(Fact, frozen=True, kw_only=True):
    group: int


class ThreadNamed(Fact, frozen=True, kw_only=True):
    name: str


class DeviceUsed(Fact, frozen=True, kw_only=True):
    device: str
    uuid: str | None = None


class StoreUsed(Fact, frozen=True, kw_only=True):
    action: str  # set, wait, or how a wait ended: done, failed
    keys: tuple[str, ...] = ()
    stack: Stack | None = None


class Raised(Fact, frozen=True, kw_only=True):
    type: str
    message: str
    stack: Stack | None = None
    call: int | None = None  # the call that raised it, or whose wait did
    ends: str | None = None  # `process` or `thread`, if nothing caught it
    cause: str | None = None  # the first exception of its chain


class ScriptEnded(Fact, frozen=True, kw_only=True):
    """The main thread is past the script's last line. A quick exit may leave no such fact."""


class Exiting(Fact, frozen=True, kw_only=True):
    """The interpreter is exiting by itself, and not because of a signal."""

    code: int | None = None
    stack: Stack | None = None


class Ended(Fact, frozen=True, kw_only=True):
    """The process was seen to be gone, and everything that it wrote has been read."""

    code: int | None = None
    signal: str | None = None
    replaced: bool = False  # by another program, through `exec`; the code is then 0


class Stopped(Fact, frozen=True, kw_only=True):
    """hangdoctor stops the job here. What the process does afterwards is our doing, and no evidence."""

    finished: bool = False  # it has taken the steps that a rehearsal asked for


class ModelWrapped(Fact, frozen=True, kw_only=True):
    """DistributedDataParallel is about to wrap a model with these trainable parameters."""

    parameters: tuple[tuple[str, Shape, str], ...]  # name, shape, dtype
    stack: Stack | None = None


class ReductionUnfinished(Fact, frozen=True, kw_only=True):
    """DistributedDataParallel still waits for these gradients although backward has returned."""

    parameters: tuple[str, ...]


class Unordered(Fact, frozen=True, kw_only=True):
    """Nothing that the probe can see orders two calls of different threads."""

    call: int
    earlier_call: int
    overlapped: bool = False  # the earlier one was still being waited for


class CompletionStatus(Fact, frozen=True, kw_only=True):
    """What the Flight Recorder says of the groups that queue their calls. It says nothing of those not listed."""

    issued: int  # every call up to this one had reached its backend
    # Per group, each run of entries that have not completed: `pending` or `unknown`, and the first and last time.
    groups: tuple[tuple[int, tuple[tuple[str, int, int], ...]], ...] = ()
    reason: str | None = None  # why some group is not listed


class Counters(Fact, frozen=True, kw_only=True):
    """A group's Flight Recorder counters, covering the calls up to `at`. Only older recordings have them."""

    group: int
    enqueued: int
    completed: int
    exact: bool = True  # no call was made while they were read


@dataclass(frozen=True, slots=True)
class ThreadSample:
    thread: int | None  # as in calls; None for a thread that never communicated
    name: str | None
    stack: Stack
    native_id: int | None = None
    untimed: bool = False  # it is in a wait of `threading` that has no timeout
    method: str | None = None  # the one that its innermost frame is calling with no arguments, such as `item`
    daemon: bool | None = None


class Sampled(Fact, frozen=True, kw_only=True):
    """The stacks of all Python threads. Rounds follow each other: one ends on all ranks before the next begins."""

    round: int
    threads: tuple[ThreadSample, ...]
    inside: bool = False  # the process gave them itself, so `at` is exact
    debugger: bool = False  # a debugger's client is attached
    # The calls so far: group, device type, op and peer (both None for collectives), count.
    positions: tuple[tuple[int, str, str | None, int | None, int], ...] | None = None
    timeouts: tuple[tuple[int, str, float], ...] = ()  # those changed since creation: group, device type, seconds
    handled_signals: tuple[str, ...] = ()  # those for which the job has a Python handler
    callbacks: tuple[int, ...] = ()  # the calls whose futures have a callback yet to run; 0 for any other future
    serves_rpc: bool = False


class Vitals(Fact, frozen=True, kw_only=True):
    """What the operating system says of the process in a round of sampling."""

    round: int
    stopped: bool = False
    threads: tuple[tuple[int, str, float, str], ...] = ()  # native id, state letter, CPU seconds, kernel wait
    terminal: bool = False  # standard input is a terminal
    children: tuple[tuple[int, Stack], ...] = ()  # pid and main stack of its DataLoader workers


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuReading:
    """What NVML says of one GPU. Errors are those since a rank first used it in a call."""

    uuid: str
    bus: str | None = None  # its PCI address
    failure: str | None = None  # `lost`, or `reset` if it needs one
    xids: tuple[tuple[int, int], ...] = ()  # a code and when it began to come, once for each time that it did
    ecc_errors: int = 0  # uncorrectable ones
    slowdown: str | None = None  # why the hardware has cut its clocks: `heat`, `power` or just `hardware`
    use_percent: int | None = None
    silent_s: float = 0.0  # for how long a call about it has been waiting for the driver


@dataclass(frozen=True, slots=True, kw_only=True)
class PortReading:
    """An InfiniBand or RoCE port that was up when the job began, and has lost its link since."""

    adapter: str
    port: str
    state: str  # now, as sysfs names it, or `GONE` with its adapter
    lost_ns: tuple[int, ...] = ()  # when the latest losses were seen
    opened: bool = False  # whether the process holds its adapter open


class HealthRead(Fact, frozen=True, kw_only=True):
    """The process's GPUs and its host's ports in a round of sampling."""

    round: int
    gpus: tuple[GpuReading, ...] = ()
    ports: tuple[PortReading, ...] = ()


class Tracing(Fact, frozen=True, kw_only=True):
    """From here on the branches of the user's functions are traced, or no longer."""

    on: bool
    reason: str | None = None


class Untraced(Fact, frozen=True, kw_only=True):
    """These lines of a function are no longer traced: they ran too often, or on another thread."""

    file: str
    function: str
    first: int
    last: int


class PointsCounted(Fact, frozen=True, kw_only=True):
    """How often all traces so far hold each step of training, and each line of the functions around calls."""

    points: tuple[tuple[TracePoint, int], ...] = ()


class FeatureRefused(Fact, frozen=True, kw_only=True):
    """A rehearsed process needs something for which there is no stand-in."""

    feature: str  # completes "rehearse cannot stand in for ..."
    help: str
    stack: Stack | None = None


class RecordingEnded(Fact, frozen=True, kw_only=True):
    """From here on the process was not recorded."""

    reason: str


class StepsTaken(Fact, frozen=True, kw_only=True):
    """The steps of training that a rehearsed process's GPU has got through."""

    count: int
    held: bool = False  # its host has got through all that were asked for, and now waits for the other ranks
    # Under `--provoke`, what it had used when its host got through them: DataLoader batches, and forward passes.
    batches: int = 0
    passes: int = 0


class Chance(Fact, frozen=True, kw_only=True):
    """An accident of `--provoke` could strike here."""

    accident: str
    step: int
    place: str = ""  # any text by which a repeat finds the place again
    # For the end of a DataLoader: what sets its length (stream, whole, padded or sampled), the samples in a whole
    # data set, and whether steps were taken during it.
    source: str | None = None
    size: int | None = None
    trains: bool = False


class Provoked(Fact, frozen=True, kw_only=True):
    """The accident has struck."""

    accident: str
    step: int
    stack: Stack | None = None


class SourceText(Fact, frozen=True, kw_only=True):
    """A source file as it was while the job ran."""

    file: str
    text: str
