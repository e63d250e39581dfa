"""What a report shows beside its findings: where all threads stood, and the ranks' calls side by side."""

from __future__ import annotations

from dataclasses import replace

from hangdoctor.analysis.checks.stuck import activity
from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import thread_kinds
from hangdoctor.analysis.matching import completion, thread_waits
from hangdoctor.analysis.matching.history import History, State
from hangdoctor.analysis.matching.worlds import Call, Process, World
from hangdoctor.model.diagnosis import Diagnosis, Finding, Label, Lane, LaneCall, ThreadStack, Verdict
from hangdoctor.model.evidence import Site
from hangdoctor.model.stacks import Stack

BEFORE, AFTER = 24, 8
MOST_LANES = 24
MOST_STACKS = 64
IDLE = "idle"


def added_to(diagnosis: Diagnosis, context: CheckContext) -> Diagnosis:
    """They are those of the first finding's world."""
    finding = diagnosis.findings[0] if diagnosis.findings else None
    world = next((each for each in context.worlds if finding and each.id == finding.world), context.worlds[0])
    stacks = () if diagnosis.verdict is Verdict.CLEAN else _stacks(context, world)
    return replace(diagnosis, stacks=stacks, lanes=_lanes(context, world, finding))


def _stacks(context: CheckContext, world: World) -> tuple[ThreadStack, ...]:
    alike: dict[tuple[str | None, str | None, Stack], list[int]] = {}
    for process, rank in world.ranks.items():
        waiting = {wait.thread for wait in context.wait_graph.host_waits[process]}
        for thread in process.sample.threads if process.sample else ():
            state = IDLE if thread_kinds.is_service(thread) or thread_kinds.is_passive(thread) else None
            if thread.thread in waiting:
                state = "waiting"
            elif state is None and thread is thread_waits.main_thread(process):
                state = activity(context, process).text
            alike.setdefault((thread.name, state, thread.stack), []).append(rank)
    found = [ThreadStack(tuple(sorted(ranks)), *thread) for thread, ranks in alike.items()]
    return tuple(sorted(found, key=lambda each: (each.state == IDLE, len(each.ranks), each.ranks))[:MOST_STACKS])


def _lanes(context: CheckContext, world: World, finding: Finding | None) -> tuple[Lane, ...]:
    classes: dict[object, tuple[list[int], Process, range, int | None]] = {}
    marked = {
        rank: label for label in reversed(finding.calls if finding else ()) for rank in label.ranks if label.index
    }
    for process, rank in sorted(world.ranks.items(), key=lambda pair: pair[1]):
        history, label = process.history, marked.get(rank)
        centre = _row_of(history, label) if label else None
        middle = history.size if centre is None else centre
        shown = range(max(0, middle - BEFORE), min(history.size, middle + AFTER))
        sites = history.sized_sites(slice(shown.start, shown.stop))
        key = tuple(map(_look, sites)), centre is None, bool(finding and rank in finding.culprits)
        classes.setdefault(key, ([], process, shown, centre))[0].append(rank)
    pending = {(wait.process, wait.call.id) for wait in context.wait_graph.waits if wait.call}
    ordered = sorted(classes.values(), key=lambda each: (each[3] is None, len(each[0])))[:MOST_LANES]
    return tuple(
        Lane(tuple(ranks), tuple(_lane_call(call, pending, centre) for call in process.calls(shown)))
        for ranks, process, shown, centre in ordered
    )


def _row_of(history: History, label: Label) -> int | None:
    rows = (history["index"] == label.index).nonzero()[0][::-1]
    return next(
        (int(row) for row, site in zip(rows, history.sites(rows), strict=True) if site.stack == label.stack), None
    )


def _look(site: Site) -> object:
    """What a lane shows of a call, apart from its group: groups differ between ranks that are otherwise alike."""
    own = site.signature
    return own.op, own.dtype, own.inputs, own.reduce_op, own.root, own.peer, own.tag, site.stack


def _lane_call(call: Call, pending: set[tuple[Process, int]], centre: int | None) -> LaneCall:
    waited_in_vain = call.state & State.WAITING and not call.state & State.WAITED
    state = "pending" if waited_in_vain or completion.is_pending(call) or (call.process, call.id) in pending else "done"
    divergent = centre is not None and call.id == call.process.history["id"][centre]
    failed = call.state & State.WAIT_FAILED
    text = describe.call_text(call)
    return LaneCall(
        text, describe.api(call), call.group.name, call.index, call.stack, "failed" if failed else state, divergent
    )
