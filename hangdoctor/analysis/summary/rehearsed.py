"""What a rehearsal covered: its optimizer steps, and which communicating lines of the user's files ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from hangdoctor.analysis.matching.process import MOST_SITES
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.analysis.user_code.communication import CommunicatingCall, communicating_calls
from hangdoctor.model.diagnosis import Coverage, Note, SourceLine
from hangdoctor.model.stacks import PYTHON, Stack
from hangdoctor.model.traces import PointKind

MOST_FRAMES = 128  # of a recorded stack
LONGEST_LINE = 200
_COALESCED = (
    "all_reduce",
    "all_gather_into_tensor",
    "all_gather_single",
    "reduce_scatter_tensor",
    "reduce_scatter_single",
)


def coverage(replay: Replay, *, clean: bool) -> Coverage | None:
    """None unless it was a rehearsal. The lines are judged only in a clean run, of which every stack is known."""
    if not replay.judging.rehearsed:
        return None
    processes = [process for process in replay.processes.values() if process.memberships]
    steps = [count for count in map(_steps, processes) if count is not None]
    fewest = min(filter(None, steps), default=0) if steps else None  # a rank may have no parameters to train
    if not clean or not all(map(_has_every_stack, processes)):
        return Coverage(steps=fewest)
    lines, never_ran = _lines(replay, processes)
    return Coverage(steps=fewest, lines=lines, never_ran=never_ran)


def notes(replay: Replay) -> Iterator[Note]:
    processes = [process for process in replay.processes.values() if process.observes("stand-in")]
    if any(each.history.total for each in processes) and not any(each.has_queued_backend for each in processes):
        yield Note("the job made no NCCL group, so it ran on Gloo and was only judged by NCCL's rules")


def _steps(process: Process) -> int | None:
    if process.steps is None:
        return 0 if process.exiting is not None else None
    return process.steps.count


def _has_every_stack(process: Process) -> bool:
    partial = process.observes("excerpt") or process.observes("python-only") or process.lost_before
    return not partial and len(process.counts) < MOST_SITES


def _lines(replay: Replay, processes: Collection[Process]) -> tuple[int, tuple[SourceLine, ...]]:
    """How many lines communicate, and those that never ran: first the ones in files where others did."""
    stacks = {stack for process in processes for stack in _stacks(process) if stack is not None}
    ran: defaultdict[str, set[int | None]] = defaultdict(set)
    for frame in (frame for stack in stacks for frame in stack.user):
        ran[frame.file].add(frame.line)
    for counted in filter(None, (process.traces.counted for process in processes)):
        for point in (point for point, _ in counted.points if point.kind is not PointKind.LINE):
            ran[point.file].add(point.line)
    is_cut = any(len(stack.frames) >= MOST_FRAMES for stack in stacks)
    coalesces = any(map(_is_coalesced_by_user, stacks))

    def has_run(call: CommunicatingCall) -> bool:
        return not ran.get(call.file, set()).isdisjoint(range(call.line, call.last_line + 1))

    def leaves_no_trace(call: CommunicatingCall) -> bool:
        return (is_cut and not call.direct) or (coalesces and call.function in _COALESCED)

    calls = [call for call in communicating_calls(replay.sources) if has_run(call) or not leaves_no_trace(call)]
    every = {(call.file, call.line) for call in calls}
    unrun = sorted(every - {(call.file, call.line) for call in calls if has_run(call)})
    unrun.sort(key=lambda place: place[0] not in ran)
    texts = {file: replay.sources[file].split("\n") for file, _ in unrun}
    return len(every), tuple(SourceLine(*at, texts[at[0]][at[1] - 1].strip()[:LONGEST_LINE]) for at in unrun)


def _stacks(process: Process) -> Iterator[Stack | None]:
    yield from (stack for _, _, stack in process.counts)
    yield from (error.stack for error in process.errors)
    for membership in process.memberships.values():
        yield from (membership.stack, membership.closing.stack if membership.closing else None)
    yield from (opening.stack for run in process.non_member_runs for _, opening, _ in run.fact.patterns)
    yield from (thread.stack for sample in process.samples for thread in sample.threads)  # where `--steps` held it
    yield process.exiting.stack if process.exiting else None


def _is_coalesced_by_user(stack: Stack) -> bool:
    """Inside `with _coalescing_manager()` a call is only noted, and is then made from the line of the `with`."""
    frames = [frame for frame in stack.frames if frame.package != PYTHON]
    pairs = zip(frames, frames[1:], strict=False)
    return any(inner.function == "_coalescing_manager" and outer.package is None for inner, outer in pairs)
