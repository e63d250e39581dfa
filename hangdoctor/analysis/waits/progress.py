"""Whether the job makes progress, and where it may be waiting. The live loop asks on every tick, so this is cheap."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from hangdoctor.analysis.matching import completion, thread_waits
from hangdoctor.analysis.matching.history import State
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.model.evidence import CallFlag
from hangdoctor.model.facts import Fact


@dataclass(frozen=True, slots=True)
class Progress:
    progress: Hashable  # changes whenever communication has moved
    has_world: bool  # one is starting or alive
    sees_progress: bool  # false where silence may be work that we cannot see
    pending: tuple[Hashable, ...]  # one name for each thing that some thread or device may be waiting in
    collectives: tuple[Hashable, ...]  # those of them that are collectives and certainly keep a rank waiting
    winding_up: tuple[Hashable, ...]  # how far each live rank has got with its exit, if all are done communicating


def measure_progress(replay: Replay) -> Progress:
    live = [process for process in replay.processes.values() if not process.gone]
    pending = [(key, certain) for process in live for key, certain in _pending(replay, process)]
    in_worlds = (in_world for process in live for in_world in process.world_memberships)
    graphs = any(process.captures for process in live) and not any(certain for _, certain in pending)
    signs = [sign_of_exit(process) for process in live if process.memberships]
    return Progress(
        progress=replay.progress,
        has_world=any(not in_world.closed and not in_world.failed for in_world in in_worlds),
        sees_progress=not graphs and not any(process.recording_ended for process in live),
        pending=tuple(key for key, _ in pending),
        collectives=tuple(key for key, certain in pending if certain),
        winding_up=tuple(sign.at for sign in signs if sign) if all(signs) else (),
    )


def sign_of_exit(process: Process, before: float = math.inf) -> Fact | None:
    """The latest sign below that id that it is done with communication: the end of its last world, or of its script."""
    closings = [each.closing for each in process.world_memberships]
    signs = [process.script_ended, process.exiting, closings[-1] if closings and all(closings) else None]
    return max((sign for sign in signs if sign and sign.at < before), key=lambda sign: sign.at, default=None)


def _pending(replay: Replay, process: Process) -> Iterator[tuple[Hashable, bool]]:
    """A key for each thing that it may wait in, and whether that is a collective which certainly holds it up."""
    if process.recording_ended is not None:
        return
    for thread, newest in process.newest.items():
        wait = process.waits.get(thread)
        calls = [process.call(wait.call)] if wait else process.last_calls(1, thread)
        call = calls[0] if calls else None
        if call is None:
            continue
        sequence = replay.sequences[call.sequence] if call.sequence >= 0 else None
        unanswered = sequence is not None and sequence.lags(call.index)
        if wait is not None or not call.returned:
            yield (process.name, newest), sequence is not None
        elif call.rules.queued:
            if not completion.is_done(call) and (unanswered or sequence is None or sequence.mismatch_positions):
                yield (process.name, newest), unanswered and completion.is_pending(call) and call.is_awaited
        elif call.id == process.history["id"][-1] and call.wait_is_unobservable and not call.state & State.WAITED:
            yield (process.name, newest), unanswered and bool(call.flags & CallFlag.INTERNAL)
    for stop in thread_waits.host_stops(process):
        lags = stop.call.sequence >= 0 and replay.sequences[stop.call.sequence].lags(stop.call.index)
        yield (process.name, process.newest[stop.thread]), lags and completion.is_pending(stop.call)
    for call in completion.oldest_pending(process):
        yield (process.name, "pending", call.id), False
    for membership in process.memberships.values():
        if membership.opened is None:
            yield (process.name, membership.opening.at), False
    for began, failure in process.store_waits.values():
        if failure is None:
            yield (process.name, began.at), False


def paused_ranks(replay: Replay) -> list[int]:
    """The ranks that sit in a debugger which someone can type into."""
    return sorted(
        membership.rank
        for process in replay.processes.values()
        if thread_waits.in_debugger(process) and is_attended(process)
        for membership in list(process.memberships.values())[:1]
    )


def is_attended(process: Process) -> bool:
    return bool(process.sample and process.sample.debugger) or bool(process.vitals and process.vitals[-1].terminal)
