"""A rank died. Its peers die too, of a closed connection or at the launcher's hand, and are not to blame."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import advice, exceptions
from hangdoctor.analysis.knowledge.exceptions import Origin, is_of_communication
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.analysis.waits import timeouts
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label
from hangdoctor.model.facts import Raised
from hangdoctor.model.grouping import group_by
from hangdoctor.model.ranks import doing, named
from hangdoctor.model.stacks import Stack

RECENT_CALLS = 4
AFTERMATH_NS = 1_000_000_000
LAUNCHERS_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")


class Death(Enum):
    EXCEPTION = auto()
    LOST_CONNECTION = auto()  # an exception too, which the death of another rank would explain
    EXIT_CODE = auto()
    SIGNAL = auto()
    UNKNOWN = auto()


@dataclass(frozen=True, slots=True)
class CauseOfDeath:
    death: Death
    name: str  # ranks that share it, and their place, died alike


NO_KNOWN_CAUSE = CauseOfDeath(Death.UNKNOWN, "no exception")


def find(context: CheckContext) -> Iterator[Finding]:
    return find_among(context, lambda _: True)


def find_among(context: CheckContext, may_be_blamed: Callable[[Process], bool]) -> Iterator[Finding]:
    dead = [process for process in context.processes if _matters(context, process)]
    own = _causes(context, dead)
    victims = [process for process in dead if process not in own]

    def manner(process: Process) -> Hashable:
        error = _error(process)
        return context.world_of(process), own[process], error and error.stack

    for processes in group_by(filter(may_be_blamed, own), manner).values():
        yield _finding(context, processes, own[processes[0]], victims)


def sudden_deaths(context: CheckContext) -> dict[Process, str | None]:
    """The ranks that died of no other's doing and with no word, also after their last call, each with its signal."""
    dead = [each for each in context.processes if each.ended and each.ended.code is None]
    causes = _causes(context, [each for each in context.processes if _matters(context, each)])
    late = (each for each in dead if each not in causes and not context.ended_by_signal(each))
    causes |= {each: cause for each in late if (cause := _own_cause(context, each))}
    silent = {Death.SIGNAL, Death.UNKNOWN}
    return {each: each.ended.signal for each, cause in causes.items() if cause.death in silent and each.ended}


def _causes(context: CheckContext, dead: list[Process]) -> dict[Process, CauseOfDeath]:
    """Of those that did not only follow another."""
    own = {process: cause for process in dead if (cause := _own_cause(context, process))}
    certain = {process: cause for process, cause in own.items() if cause.death is not Death.LOST_CONNECTION}
    return certain or _first_to_die(context, dead) or own


def _error(process: Process) -> Raised | None:
    """What ended it, or the thread that it communicates on."""
    of_threads = (error for error in process.errors if error.ends == "thread" and error.thread in process.newest)
    return process.crash or next(of_threads, None)


def _matters(context: CheckContext, process: Process) -> bool:
    """Whether it failed while its peers still needed it."""
    if context.ended_by_signal(process):
        return False
    error, ended, exiting = _error(process), process.ended, process.exiting
    in_worlds = [in_world for in_world in process.world_memberships if in_world.world in context.worlds]
    needed = process in context.wait_graph.needed
    if error is not None and error.ends == "thread":
        return needed
    if not needed and all(in_world.closing and not in_world.closed_in_error for in_world in in_worlds):
        return False  # it had finished with its peers
    code = (exiting and exiting.code) or (ended and ended.code)
    return error is not None or bool(code) or (ended is not None and exiting is None and ended.code is None)


def _own_cause(context: CheckContext, process: Process) -> CauseOfDeath | None:
    """None where its end may be the work of another rank, or of a mismatch."""
    error, ended = _error(process), process.ended
    if _follows_mismatch(context, process):
        return None
    if error is not None:
        origin = exceptions.of_recorded(error)
        if origin in (Origin.COMMUNICATION, Origin.SIGNAL):
            return None
        return CauseOfDeath(Death.LOST_CONNECTION if origin is Origin.OWN_CONNECTION else Death.EXCEPTION, error.type)
    if any(map(is_of_communication, process.errors)):
        return None
    if code := (process.exiting and process.exiting.code) or (ended and ended.code):
        return CauseOfDeath(Death.EXIT_CODE, f"exit code {code}")
    if ended is None or ended.signal is None or ended.signal in LAUNCHERS_SIGNALS:
        return None
    # A launcher follows its SIGTERM with SIGKILL, and a backend's watchdog aborts a rank that has waited too long.
    waited = ended.signal == "SIGABRT" and (_was_overdue(context, process) or _lost_a_peer(context, process))
    late = any(
        other.ended and other.ended.time_ns < ended.time_ns - AFTERMATH_NS and _failed(other)
        for other in _local(context, process)
    )
    return None if waited or late else CauseOfDeath(Death.SIGNAL, ended.signal)


def _was_overdue(context: CheckContext, process: Process) -> bool:
    """Whether it died with a call that was not known to be done, and was about as old as its watchdog allows."""
    for step in context.wait_graph.steps:
        call = step.subject
        if step.process is process and step.sync_point and isinstance(call, Call) and process.ended:
            limit_s = call.rules.watchdog_after_s(timeouts.of_call(call))
            if limit_s is not None and process.ended.time_ns - call.entered_ns >= limit_s * 1e9:
                return True
    return False


def _lost_a_peer(context: CheckContext, process: Process) -> bool:
    """A watchdog also aborts a waiting rank when another has failed. On one host, their order says which did."""
    later = {each for each in _local(context, process) if _failed_at_ns(each) >= _failed_at_ns(process)}
    others = (each for each in context.processes if each is not process and each not in later)
    return process in context.wait_graph.by_process and any((each.ended or each.crash) for each in others)


def _failed_at_ns(process: Process) -> float:
    return min((fact.time_ns for fact in (process.crash, process.exiting, process.ended) if fact), default=math.inf)


def _failed(process: Process) -> bool:
    return process.crash is not None or process.exiting is None or bool(process.exiting.code)


def _local(context: CheckContext, process: Process) -> Iterator[Process]:
    """The other processes of its host, whose times can be compared with its own."""
    return (each for each in context.processes if each is not process and each.started and each.host == process.host)


def _first_to_die(context: CheckContext, dead: list[Process]) -> dict[Process, CauseOfDeath]:
    """Where no death has a known cause, blame the first, if it was not waiting and another rank then missed it."""
    silent = [each for each in dead if each.ended and not _error(each) and not each.errors and each.log_is_complete]
    if not silent or any(_follows_mismatch(context, process) for process in dead):
        return {}
    first = min(silent, key=lambda process: process.ended.time_ns if process.ended else 0)
    assert first.ended is not None
    margin_ns = AFTERMATH_NS // 20 if first.ended.signal else 0
    others = [each.ended.time_ns for each in _local(context, first) if each.ended and _failed(each)]
    errors = filter(None, map(_error, context.processes))
    awaited = any(absent.process is first for absent in context.wait_graph.blocking_ranks)
    missed = awaited or any(map(is_of_communication, errors))
    clearly_first = all(ended_ns > first.ended.time_ns + margin_ns for ended_ns in others)
    if first in context.wait_graph.by_process or not missed or not clearly_first:
        return {}
    signal = first.ended.signal
    return {first: CauseOfDeath(Death.SIGNAL, signal) if signal else NO_KNOWN_CAUSE}


def _follows_mismatch(context: CheckContext, process: Process) -> bool:
    recent = {call.id for call in process.last_calls(RECENT_CALLS)}
    pairs = [pair for queue in context.replay.peer_queues.values() for pair in queue.disagreements.values()]
    calls = (call for group in [*(each.calls for each in context.disagreements), *pairs] for call in group)
    # A call in a `finally` that the exception ran is the crash's doing, not its cause.
    return any(c.process is process and c.id in recent and not (c.stack and c.stack.handling) for c in calls)


def _last_stack(process: Process) -> Stack | None:
    if error := _error(process):
        return error.stack
    if process.exiting is not None:
        return process.exiting.stack
    last = process.last_calls(1)
    return last[0].stack if last else None


def _finding(context: CheckContext, processes: list[Process], cause: CauseOfDeath, victims: list[Process]) -> Finding:
    world, error = context.world_of(processes[0]), _error(processes[0])
    ranks = [world.ranks[process] for process in processes]
    sides = [
        Label((rank,), cause.name if error or each.exiting else "its last call", stack=_last_stack(each))
        for rank, each in zip(ranks, processes, strict=True)
    ]
    waits = [waits[0] for absent, waits in context.wait_graph.blocking_ranks.items() if absent.process in processes]
    sides += labels.of_waits(context.wait_graph.waiting_with(waits[0])) if waits else []
    if error is not None:
        thread = processes[0].thread_names.get(error.thread, "?")
        who = f"thread `{thread}` of {named(ranks)}" if error.ends == "thread" else named(ranks)
        message = f"{who} raised {error.type}" + (f": {describe.first_line(error.message)}" if error.message else "")
        has_no_gpu = exceptions.wants_a_gpu(error) and not context.replay.judging.rehearsed
        help = advice.REHEARSE if has_no_gpu else advice.for_exception(error.type, error.message)
    elif cause.death is Death.EXIT_CODE:
        message, help = f"{named(ranks)} left with {cause.name}", "see the job's output for why that rank gave up"
    elif cause.death is Death.SIGNAL:
        message, help = f"{doing(ranks, 'was')} killed by {cause.name}", advice.for_signal(cause.name)
    else:
        message, help = f"{named(ranks)} died with no exception", advice.for_signal(None)
    taken_down = [world.ranks[each] for each in victims if each in world.ranks]
    guessed = cause in (CauseOfDeath(Death.SIGNAL, "SIGTERM"), NO_KNOWN_CAUSE)
    return context.finding(
        Kind.RANK_CRASHED,
        Certainty.LIKELY if guessed else Certainty.PROVEN,
        world,
        message,
        help,
        culprits=ranks,
        calls=sides,
        details=[
            error.cause and f"it began with {describe.first_line(error.cause)}" if error else None,
            f"{named(taken_down)} only went down with {'it' if len(ranks) == 1 else 'them'}" if taken_down else None,
            advice.ON_STAND_INS if processes[0].observes("stand-in") else None,
        ],
    )
