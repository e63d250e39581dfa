"""An async call is dropped, polled for ever or never waited for."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import stack_patterns
from hangdoctor.analysis.matching.history import State
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Note
from hangdoctor.model.evidence import CallFlag
from hangdoctor.model.ranks import doing
from hangdoctor.model.stacks import TORCH

POLLS_NOTED = 3  # the probe notes the 1st, 2nd, 4th and so on
_SETTLED = State.WAITING | State.FUTURE_TAKEN | State.POLLED | State.REJECTED | State.COMPLETED


def find_cause(context: CheckContext) -> Iterator[Finding]:
    """On Gloo a message goes nowhere without its wait, and its peer hangs."""
    if finding := next(_polled_for_ever(context), None):
        yield finding
        return
    hung = {process for process, waits in context.wait_graph.host_waits.items() if waits and process.log_is_complete}
    for calls in _by_place(context):
        if any(_is_gloo_message(call) and _peer_waits(context, call, hung) for call in calls):
            yield _finding(context, calls, "Gloo drops a message whose handle is freed, so its peer waits for ever")
            return


def _polled_for_ever(context: CheckContext) -> Iterator[Finding]:
    needed = {absent.process for absent in context.wait_graph.blocking_ranks}
    for process in context.processes:
        if process.gone or not process.log_is_complete or (context.wait_graph.waits and process not in needed):
            continue
        for call_id, (count, stack) in process.polls.items():
            call = process.call(call_id)
            if not call or count < POLLS_NOTED or not _is_gloo_message(call):
                continue
            if not call.wait_id and not process.last_calls(1, call.thread)[0].wait_id:
                yield context.finding(
                    Kind.UNWAITED_WORK,
                    Certainty.LIKELY,
                    call.group.world,
                    f"rank {call.rank} polls `is_completed` on {describe.title(call)}, which never turns true on Gloo",
                    "call `wait()`, in a helper thread if this one must go on",
                    culprits=[call.rank],
                    calls=[labels.of_call(call, stack=stack), labels.of_call(call)],
                )


def find(context: CheckContext) -> Iterator[Finding]:
    for calls in _by_place(context):
        if not _is_harmless(calls[0]):
            yield _finding(context, calls, "its tensors may be read or changed while the call still runs")


def notes(context: CheckContext) -> Iterator[Note]:
    for calls in _by_place(context):
        if _is_harmless(calls[0]):
            yield Note(f"{describe.title(calls[0])} at {describe.place(calls[0].stack)} is never waited for")


def _is_gloo_message(call: Call) -> bool:
    return call.signature.is_p2p and not call.rules.queued


def _peer_waits(context: CheckContext, call: Call, hung: set[Process]) -> bool:
    peer = call.group.world.process(call.peer)
    waits = context.wait_graph.host_waits[peer] if peer in hung and peer is not None else ()
    return any(wait.call.signature.op != call.signature.op and wait.call.peer == call.rank for wait in waits)


def _by_place(context: CheckContext) -> list[list[Call]]:
    """The calls whose handles were dropped or never waited for, one for each rank, by their line."""
    places: dict[object, dict[int, Call]] = {}
    dropped = [call for (process, _), call in context.replay.dropped.items() if call.group.world in context.worlds]
    # Unwinding frees handles too, and so does the end of a process that was asked to stop.
    dropped = [call for call in dropped if not _was_unwound(context, call)]
    for call in [*dropped, *(call for process in context.processes for call in _left_at_exit(context, process))]:
        if not _is_torchs(call):
            places.setdefault((call.group.world, call.stack), {}).setdefault(call.rank, call)
    return [list(calls.values()) for calls in places.values()]


def _was_unwound(context: CheckContext, call: Call) -> bool:
    process = call.process
    troubled = process.crash or process.failed_waits or context.ended_by_signal(process) or process.recording_ended
    return bool(troubled) and not process.history.waited_after(call.id).any()


def _left_at_exit(context: CheckContext, process: Process) -> list[Call]:
    ended_well = process.exiting is not None and not process.exiting.code and not context.ended_by_signal(process)
    seen_whole = process.observes("handles") and not process.lost_before and not process.recording_ended
    if not ended_well or not seen_whole or process.failed_waits:
        return []
    history = process.history
    ours = history["flags"] & (CallFlag.INTERNAL | CallFlag.CAPTURED | CallFlag.BATCHED).value == 0
    calls = process.calls(np.flatnonzero(ours & ~history.having(_SETTLED))[-64:])
    return [call for call in calls if call.signature.is_async and call.signature.op != "monitored_barrier"]


def _is_torchs(call: Call) -> bool:
    """Torch's own code knows what it does with its handles."""
    frames = call.stack.frames if call.stack else ()
    caller = next((f for f in frames if not f.file.endswith((stack_patterns.C10D, "c10d_logger.py"))), None)
    return caller is None or caller.package == TORCH or call.signature.is_async is False


def _is_harmless(call: Call) -> bool:
    """Whether a framework made it, or a later wait on the same queue covers it."""
    if call.stack is None or call.stack.outside_torch[0].package is not None:
        return True
    history = call.process.history
    later = history.waited_after(call.id) & (history["sequence"] == call.sequence)
    return call.rules.queued and (call.signature.op == "send" or bool(later.any()))


def _finding(context: CheckContext, calls: list[Call], consequence: str) -> Finding:
    world, ranks = calls[0].group.world, [call.rank for call in calls]
    dropped = (calls[0].process, calls[0].stack) in context.replay.dropped
    verb = doing(ranks, "drops") + " the handle of" if dropped else doing(ranks, "never waits") + " for"
    return context.finding(
        Kind.UNWAITED_WORK,
        Certainty.PROVEN,
        world,
        f"{verb} {describe.title(calls[0])}{' without waiting for it' if dropped else ''}",
        "keep the handle, and call `wait()` on it before the tensor is used again",
        culprits=ranks if len(ranks) < world.size else (),
        calls=[labels.of_call(call) for call in calls],
        details=[consequence],
    )
