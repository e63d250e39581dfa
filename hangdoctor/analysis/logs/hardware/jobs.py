"""Where a job's processes ran and when it first failed, in one form for logs and for recordings."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from hangdoctor.analysis.knowledge import exceptions, xids
from hangdoctor.analysis.knowledge.exceptions import Origin
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.analysis.logs.observations import LogEnding
from hangdoctor.analysis.logs.pauses import LastActivity
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process, World
from hangdoctor.model.diagnosis import Finding, Label, WorldId
from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.hardware_events import bus_number
from hangdoctor.model.log_events import (
    Communicator,
    LogEvent,
    MessageKind,
    PrintedException,
    TextRead,
    TimedOut,
    WorkerEnded,
    WorkerSignalled,
)
from hangdoctor.model.output_events import ProgressLogged

_DYING_S = 300  # a rank whose GPU has failed can take minutes to die
_AHEAD_S = 120  # and other ranks can log a few more steps
_USUAL_TIMEOUT_S = 1800  # the longest of torch's defaults
_OTHER_TIMEOUTS = (MessageKind.HEARTBEAT_LOST, MessageKind.BARRIER_MISSED, MessageKind.BARRIER_REACHED)


@dataclass(frozen=True, slots=True)
class JobProcess:
    rank: int | None
    host: str | None = None
    pid: int | None = None
    bus: int | None = None
    uuid: str | None = None
    error: str | None = None  # the message of an exception that was not a mere wait for another rank
    killed: bool = False  # by SIGKILL


@dataclass(frozen=True, slots=True)
class FailureTime:
    """The span in which the cause must lie. It ends with the job's first sign of trouble."""

    start_s: int
    end_s: int
    since_1970: bool  # or else as `LogEvent.clock_s`, on a clock whose zone is not known


@dataclass(frozen=True, slots=True)
class PlacedJob:
    world: WorldId
    processes: tuple[JobProcess, ...]
    failed: bool
    failure: FailureTime | None = None
    findings: tuple[Finding, ...] = ()  # from its own evidence
    hosts: frozenset[str] = frozenset()
    size: int | None = None
    files: frozenset[str] = frozenset()
    slurm_job: str | None = None
    waiting: tuple[int, ...] = ()
    waits: tuple[Label, ...] = ()
    name: str | None = None  # where there are several


def of_logs(
    world: WorldId, context: LogContext, end: LogEnding | None, findings: Sequence[Finding], name: str | None
) -> PlacedJob:
    troubles = _troubles(context, findings)
    fell_silent = end is not None and end.activity is LastActivity.SILENT
    jobs = [read.named_job for read in context.events_of(TextRead) if read.named_job]
    return PlacedJob(
        world,
        tuple(_logged_processes(context)),
        bool(troubles or findings or fell_silent),
        _logged_failure(troubles, context) or (_last_step(context) if fell_silent else None),
        tuple(findings),
        frozenset(event.host for event in context.events if event.host),
        context.size,
        frozenset(event.file for event in context.events if not isinstance(event, TextRead)),
        jobs[0] if jobs else None,
        tuple(sorted(context.victims)),
        tuple(context.wait_labels()),
        name,
    )


def _troubles(context: LogContext, findings: Sequence[Finding]) -> list[LogEvent]:
    ends: list[LogEvent] = [event for event in context.events_of(WorkerEnded) if event.signal or event.code]
    # A scheduler also ends healthy jobs, and the launcher then reports its workers' deaths.
    if not findings and context.messages(MessageKind.CANCELLED, MessageKind.INTERRUPTED):
        ends = []
    if ends or findings:
        ends += context.events_of(WorkerSignalled)
    return [*context.symptoms, *ends, *context.messages(MessageKind.LINK_FAILED, MessageKind.HEARTBEAT_LOST)]


def _logged_failure(troubles: Iterable[LogEvent], context: LogContext) -> FailureTime | None:
    first_s = min((event.clock_s for event in troubles if event.clock_s is not None), default=None)
    if first_s is None:
        return None
    # A timeout in a traceback has no stamp of its own, and the launcher's follows it at once.
    waits = [wait for wait in context.events_of(TimedOut) if wait.clock_s is None or wait.clock_s <= first_s + 60]
    stated = [wait.timeout_s for wait in waits if wait.timeout_s is not None]
    unstated = waits or context.messages(*_OTHER_TIMEOUTS)
    waited_s = max(stated, default=_USUAL_TIMEOUT_S if unstated else 0)
    steps = [step.clock_s for step in context.events_of(ProgressLogged) if step.clock_s and step.clock_s <= first_s]
    return FailureTime(max([first_s - waited_s - _DYING_S, *(step - _AHEAD_S for step in steps)]), first_s, False)


def _last_step(context: LogContext) -> FailureTime | None:
    """A job that hung until it was stopped failed before its next line of progress was due."""
    steps = [(step.clock_s, step.pace_s or 0) for step in context.events_of(ProgressLogged) if step.clock_s]
    if not steps:
        return None
    last_s, pace_s = max(steps)
    return FailureTime(last_s - _AHEAD_S, last_s + pace_s, False)


def _logged_processes(context: LogContext) -> Iterator[JobProcess]:
    found: dict[Hashable, JobProcess] = {}
    for event in context.events:
        raised = isinstance(event, PrintedException)
        if isinstance(event, TextRead | DumpSummary) or (event.rank is None and event.pid is None and not raised):
            continue
        key = event.rank if event.rank is not None else (event.host, event.pid)
        known = found.get(key) or JobProcess(event.rank)
        bus = bus_number(event.bus_id) if isinstance(event, Communicator) and event.bus_id else None
        found[key] = JobProcess(
            event.rank,
            known.host or event.host,
            known.pid or event.pid,
            known.bus or bus,
            error=_more_telling(known.error, _own_message(event)),
            killed=known.killed or (isinstance(event, WorkerEnded) and event.signal == "SIGKILL"),
        )
    for end in context.events_of(WorkerEnded):  # torchrun numbers a node's workers without holes
        if end.host and end.rank is not None and end.local_rank is not None:
            for rank in range(max(end.rank - end.local_rank, 0), end.rank):
                known = found.get(rank) or JobProcess(rank)
                found[rank] = replace(known, host=known.host or end.host)
    ranked = {each.pid for each in found.values() if each.rank is not None} - {None}
    return (each for each in found.values() if each.rank is not None or each.host or each.pid not in ranked)


def _own_message(event: LogEvent) -> str | None:
    if not isinstance(event, PrintedException) or event.ignored:
        return None
    origin = Origin.COMMUNICATION if event.known else exceptions.origin(event.type, event.message, event.stack)
    message = f"{event.message} {event.reason or ''}"
    return message if origin is Origin.OWN or xids.points_at_hardware(message) else None


def _more_telling(earlier: str | None, later: str | None) -> str | None:
    """After one CUDA error every further call fails too, so the first counts. Of other exceptions the last does."""
    return earlier if later is None or (earlier and xids.may_be_of_hardware(earlier)) else later


def of_recording(replay: Replay, findings: Sequence[Finding], logged: Sequence[PlacedJob]) -> list[PlacedJob]:
    """A recording knows a GPU by its UUID only, so `logged` adds the bus ids of NCCL's log."""
    buses = {(each.host, each.pid): each.bus for job in logged for each in job.processes if each.bus}
    jobs = []
    for world in replay.registry.worlds:
        processes = [_recorded_process(rank, process) for process, rank in world.ranks.items()]
        own = [finding for finding in findings if finding.world == world.id]
        first = next(iter(world.ranks)).started if world.ranks else None
        jobs.append(
            PlacedJob(
                world.id,
                tuple(replace(each, bus=buses.get((each.host, each.pid))) for each in processes),
                bool(own),
                _recorded_failure(world, processes),
                tuple(own),
                frozenset(each.host for each in processes if each.host),
                world.size,
                frozenset(file for job in logged for file in job.files),
                dict(first.env).get("SLURM_JOB_ID") if first else None,
            )
        )
    return jobs


def _recorded_process(rank: int, process: Process) -> JobProcess:
    crash, uuids = process.crash, [uuid for uuid in process.devices.values() if uuid]
    own = crash and (exceptions.of_recorded(crash) is Origin.OWN or xids.points_at_hardware(crash.message))
    return JobProcess(
        rank,
        process.host,
        process.started.pid if process.started else None,
        uuid=uuids[-1].removeprefix("GPU-") if uuids else None,
        error=crash.message if crash and own else None,
        killed=process.ended is not None and process.ended.signal == "SIGKILL",
    )


def _recorded_failure(world: World, processes: Sequence[JobProcess]) -> FailureTime | None:
    """From the first rank's last call to the first death, but not far into a stall that nothing ended."""
    last_calls = [call.entered_ns for process in world.ranks for call in process.last_calls(1)]
    moved = last_calls or [process.started.time_ns for process in world.ranks if process.started]
    if not moved:
        return None
    deaths = [fact.time_ns for each in world.ranks for fact in (each.crash, each.ended) if fact]
    crashed = any(each.error or each.killed for each in processes)
    samples = [sample.time_ns for process in world.ranks for sample in process.samples]
    end_s = min(deaths, default=max([*samples, *moved])) // 10**9
    if not crashed:
        end_s = min(end_s, max(moved) // 10**9 + _USUAL_TIMEOUT_S)
    return FailureTime(min(min(moved) // 10**9, end_s) - _DYING_S, end_s, True)
