"""A rank died. Its peers die too, of a closed connection or at the launcher's hand, and are not to blame."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge.backends import Rules
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.analysis.waits import timeouts
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label
from hangdoctor.model.facts import Raised
from hangdoctor.model.ranks import doing, named
from hangdoctor.model.stacks import Stack

_OF_COMMUNICATION = re.compile(
    r"gloo/|Connection (closed|reset) by|Timed out waiting|Broken pipe|NCCL communicator was aborted|NCCL error"
    r"|Application timeout caused pair closure|Socket Timeout|wait timeout after|Operation timed out"
    r"|Detected mismatch between|monitoredBarrier"
)
_TORCH_ERRORS = ("DistBackendError", "DistNetworkError", "DistStoreError")
RECENT_CALLS = 4
AFTERMATH_NS = 1_000_000_000
ABOUT_THE_TIMEOUT = 0.8  # by default, torch aborts a rank whose watchdog is itself stuck after 480 s of the 600
SIGNAL_HELP = {
    "SIGKILL": "look for the kernel's out-of-memory killer in `dmesg`, or for a limit of the scheduler",
    "SIGTERM": "find out who sent the signal: a scheduler's pre-emption, or another tool",
    None: "look for that rank's last words in the job's output, and for the out-of-memory killer in `dmesg`",
}
NATIVE_HELP = "run with `PYTHONFAULTHANDLER=1` to see the line, and look at the native extension that it calls"


def find(context: CheckContext) -> Iterator[Finding]:
    dead = [process for process in context.processes if _matters(context, process)]
    own = {process: cause for process in dead if (cause := _own_cause(context, process))}
    if not own:
        own = _first_to_fall(context, dead)
    alike: dict[object, list[Process]] = {}
    for process, cause in own.items():
        stack = _last_stack(process) if _error(process) else None
        alike.setdefault((context.world_of(process), cause.partition(":")[0], stack), []).append(process)
    for processes in alike.values():
        yield _finding(context, processes, own[processes[0]], [each for each in dead if each not in own])


def is_of_communication(error: Raised) -> bool:
    return error.type in _TORCH_ERRORS or bool(_OF_COMMUNICATION.search(f"{error.message} {error.cause or ''}"))


def watchdog_after_s(timeout_s: float | None, rules: Rules) -> float | None:
    """From how long a wait with that timeout a watchdog may abort the rank. None for a backend that raises instead."""
    return ABOUT_THE_TIMEOUT * (timeout_s or rules.default_timeout_s) if rules.queued else None


def _error(process: Process) -> Raised | None:
    """What ended it, or the thread that it communicates on."""
    of_threads = (error for error in process.errors if error.ends == "thread" and error.thread in process.newest)
    return process.crash or next(of_threads, None)


def _matters(context: CheckContext, process: Process) -> bool:
    if context.ended_by_signal(process):
        return False
    error, ended, exiting = _error(process), process.ended, process.exiting
    homes = [
        membership
        for membership in process.memberships.values()
        if membership.home is None and membership.world in context.worlds
    ]
    needed = process in context.wait_graph.needed
    if error is not None and error.ends == "thread":
        return needed
    if not needed and all(
        membership.closing and not (membership.closing.stack and membership.closing.stack.handling)
        for membership in homes
    ):
        return False  # it had finished with its peers
    code = (exiting and exiting.code) or (ended and ended.code)
    return error is not None or bool(code) or (ended is not None and exiting is None and ended.code is None)


def _own_cause(context: CheckContext, process: Process) -> str | None:
    """None where its end may be the work of another rank, or of a mismatch."""
    error, ended = _error(process), process.ended
    if _follows_mismatch(context, process):
        return None
    if error is not None:
        if is_of_communication(error) or error.type == "SignalException":
            return None
        return f"{error.type}: {describe.first_line(error.message)}" if error.message else error.type
    if any(map(is_of_communication, process.errors)):
        return None
    if code := (process.exiting and process.exiting.code) or (ended and ended.code):
        return f"exit code {code}"
    if ended is None or ended.signal in (None, "SIGTERM", "SIGINT", "SIGHUP"):
        return None
    # A launcher follows its SIGTERM with SIGKILL, and a backend's watchdog aborts a rank that has waited too long.
    waited = ended.signal == "SIGABRT" and (_was_overdue(context, process) or _lost_a_peer(context, process))
    late = any(
        other.ended and other.ended.time_ns < ended.time_ns - AFTERMATH_NS and _failed(other)
        for other in _local(context, process)
    )
    return None if waited or late else ended.signal


def _was_overdue(context: CheckContext, process: Process) -> bool:
    """Whether it died with a call that was not known to be done, and was about as old as its watchdog allows."""
    calls = (
        step.subject for step in context.wait_graph.steps if step.process is process and step.sync_point is not None
    )
    return process.ended is not None and any(
        limit_s is not None and process.ended.time_ns - call.entered_ns >= limit_s * 1e9
        for call in calls
        if isinstance(call, Call)
        for limit_s in [watchdog_after_s(timeouts.of_call(call), call.rules)]
    )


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
    """The others whose clock is the same."""
    host = process.started and process.started.host
    return (each for each in context.processes if each is not process and each.started and each.started.host == host)


def _first_to_fall(context: CheckContext, dead: list[Process]) -> dict[Process, str]:
    """With no word on why, a rank is blamed only if it went first, outside any wait, and another tripped over it."""
    silent = [each for each in dead if each.ended and not _error(each) and not each.errors and each.log_is_complete]
    if not silent or any(_follows_mismatch(context, process) for process in dead):
        return {}
    first = min(silent, key=lambda process: process.ended.time_ns if process.ended else 0)
    assert first.ended is not None
    margin_ns = AFTERMATH_NS // 20 if first.ended.signal else 0
    others = [each.ended.time_ns for each in _local(context, first) if each.ended and _failed(each)]
    tripped = any(absent.process is first for absent in context.wait_graph.outside) or any(
        (error := _error(each)) and is_of_communication(error) for each in context.processes
    )
    if (
        first in context.wait_graph.by_process
        or not tripped
        or any(t <= first.ended.time_ns + margin_ns for t in others)
    ):
        return {}
    return {first: first.ended.signal or "no exception"}


def _follows_mismatch(context: CheckContext, process: Process) -> bool:
    recent = {call.id for call in process.last_calls(RECENT_CALLS)}
    pairs = [pair for link in context.replay.links.values() for pair in link.disagreements.values()]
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


def _finding(context: CheckContext, processes: list[Process], cause: str, victims: list[Process]) -> Finding:
    world, error = context.world_of(processes[0]), _error(processes[0])
    ranks = [world.ranks[process] for process in processes]
    sides = [
        Label((rank,), cause.partition(":")[0] if error or each.exiting else "its last call", stack=_last_stack(each))
        for rank, each in zip(ranks, processes, strict=True)
    ]
    waits = [waits[0] for absent, waits in context.wait_graph.outside.items() if absent.process in processes]
    sides += [labels.of_subject(w.subject) for w in context.wait_graph.waits if waits and w.missing is waits[0].missing]
    if error is not None:
        thread = processes[0].thread_names.get(error.thread, "?")
        who = f"thread `{thread}` of {named(ranks)}" if error.ends == "thread" else named(ranks)
        message, advice = f"{who} raised {cause}", "fix this exception; the other ranks' errors only follow from it"
        advice = "remove the forgotten breakpoint, or run the job on a terminal" if error.type == "BdbQuit" else advice
    elif cause.startswith("exit code"):
        message, advice = f"{named(ranks)} left with {cause}", "see the job's output for why that rank gave up"
    else:
        signal = cause if cause != "no exception" else None
        message = f"{doing(ranks, 'was')} killed by {signal}" if signal else f"{named(ranks)} died with no exception"
        advice = SIGNAL_HELP.get(signal, NATIVE_HELP)
    taken_down = [world.ranks[each] for each in victims if each in world.ranks]
    return context.finding(
        Kind.RANK_CRASHED,
        Certainty.LIKELY if cause in ("no exception", "SIGTERM") else Certainty.PROVEN,
        world,
        message,
        advice,
        culprits=ranks,
        calls=sides,
        details=[
            error.cause and f"it began with {describe.first_line(error.cause)}" if error else None,
            f"{named(taken_down)} only went down with {'it' if len(ranks) == 1 else 'them'}" if taken_down else None,
        ],
    )
