"""Ranks wait for each other. Where one call explains the cycle, the finding is about that call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hangdoctor.analysis.checks import gpu_waits, unmatched_p2p
from hangdoctor.analysis.divergence import point
from hangdoctor.analysis.divergence.comparison import Comparison
from hangdoctor.analysis.divergence.position import RankPosition
from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import rule, thread_kinds
from hangdoctor.analysis.knowledge.advice import TAKE_TURNS
from hangdoctor.analysis.matching.process import call_key
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.analysis.user_code.branches import find_branch
from hangdoctor.analysis.waits import timeouts, wakeups
from hangdoctor.analysis.waits.sync_points import reached
from hangdoctor.analysis.waits.wait_graph import Wait
from hangdoctor.model.diagnosis import Certainty, Finding, Kind
from hangdoctor.model.ops import BARRIERS, SEND
from hangdoctor.model.ranks import doing, named

MOST_CANDIDATES = 16
MOST_TRACED = 2


Explanation = Callable[[CheckContext, list[Wait]], Finding | None]


def find(context: CheckContext, explanations: Sequence[Explanation]) -> Iterator[Finding]:
    for cycle in context.wait_graph.cycles:
        is_current = context.replay.predicting or all(wait.process.log_is_complete for wait in cycle)
        if is_current and not timeouts.were_given_up([wait.call for wait in cycle]):
            specific = next(filter(None, (explain(context, cycle) for explain in explanations)), None)
            finding = specific or _plain_cycle(context, cycle)
            way_out = None if finding.certainty is not Certainty.LIKELY else _way_out(context, cycle)
            more = filter(None, (gpu_waits.host_behind(context, cycle, finding), way_out))
            yield replace(finding, details=(*finding.details, *more))
            return


def _is_unpaired(context: CheckContext, call: Call) -> bool:
    key = call.process, call.id
    return key in context.wait_graph.sync_points.unpaired or key in context.replay.any_source


def near_miss(context: CheckContext, cycle: list[Wait]) -> Finding | None:
    for call in (wait.call for wait in cycle[:MOST_CANDIDATES] if wait.call and wait.call.signature.is_p2p):
        if _is_unpaired(context, call) and next(unmatched_p2p.near_misses(context, call), None):
            return unmatched_p2p.finding(context, call, context.certainty)
    return None


def first_batch(context: CheckContext, cycle: list[Wait]) -> Finding | None:
    waits = (wait for wait in cycle if wait.missing.rule.is_a(rule.COMMUNICATOR) and wait.call)
    wait = next((w for w in waits if w.call and w.call.signature.is_p2p and w.call.batched), None)
    if wait is None or wait.call is None:
        return None
    group, absent = describe.group_text(wait.call.group), doing(wait.missing.ranks, "does")
    return context.finding(
        Kind.MISSING_CALL,
        context.certainty,
        wait.world,
        f"the first use of {group} is a batch that {absent} not join",
        "make one collective on the group with all its members, such as a `barrier`, before the first batch",
        calls=labels.of_waits([wait, *cycle], with_group=True),
    )


def skipped_collective(context: CheckContext, cycle: list[Wait]) -> Finding | None:
    """Some members of a group wait in a collective that the others skipped on the way to their own wait."""
    waits = {wait.missing: wait for wait in reversed(cycle) if wait.call and wait.call.sequence >= 0}
    for number, wait in enumerate(sorted(waits.values(), key=_share_present)[:MOST_CANDIDATES]):
        call = wait.call
        assert call is not None
        sequence = context.replay.sequences[call.sequence]
        elsewhere = [own[0].call for own in context.wait_graph.waits_of_missing(wait) if own[0].call]
        others = [replace(RankPosition.of(each), rank=wait.world.ranks[each.process]) for each in elsewhere]
        others = [other for other in others if reached(sequence, other.rank, call.index) is False]
        if others and _was_skipped(context, call, others[-1], _share_present(wait) < 0.5, number < MOST_TRACED):
            return point.explain(context, sequence, call.index, others, context.certainty)
    return None


def _share_present(wait: Wait) -> float:
    return 1 - len(wait.missing.on) / len(wait.membership.members)


def _was_skipped(context: CheckContext, call: Call, other: RankPosition, by_few: bool, with_traces: bool) -> bool:
    """The traces or the source decide where they can. Otherwise the other rank must never have made that call."""
    if call.stack is None or other.stack is None or other.call is None or call.stack == other.stack:
        return False
    sequence, with_traces = context.replay.sequences[call.sequence], with_traces and not other.call.signature.is_p2p
    if traced := Comparison(context.sources, sequence, (RankPosition.of(call), other), with_traces=with_traces).traced:
        return traced.maker == 0
    branch = find_branch(context.sources, (call.stack, other.stack), RankPosition.of(call).previous_stack())
    if branch is not None and branch.kind != "arms" and not (other.call.signature.is_p2p and branch.maker == 1):
        return branch.maker == 0
    if branch is not None and branch.kind == "arms" and not other.call.signature.is_p2p:
        return False
    never_made = call_key(call.site) not in other.process.counts
    # A helper thread's call that the other side has not made by the time it reaches a barrier will not come.
    too_late = other.call.signature.op in BARRIERS and call.thread != other.call.thread
    return (by_few or too_late) and never_made and call.signature.op not in BARRIERS


def queued_behind_message(context: CheckContext, cycle: list[Wait]) -> Finding | None:
    """A message that nobody waits for yet, but that holds back a collective on the same communicator."""
    for wait in cycle[:MOST_CANDIDATES]:
        call = wait.call
        if call is None or not call.signature.is_p2p or not call.rules.queued or not call.returned or call.is_awaited:
            continue
        theirs = (each.call for own in context.wait_graph.waits_of_missing(wait) for each in own)
        other = next((each for each in theirs if each and each.sequence >= 0 and each.group is call.group), None)
        if other is not None and reached(context.replay.sequences[other.sequence], call.rank, other.index):
            message, collective = describe.api(call), describe.api(other)
            return context.finding(
                Kind.WAIT_CYCLE,
                context.certainty,
                wait.world,
                f"rank {call.rank} has queued `{collective}` behind its `{message}`, which rank {other.rank} does not"
                f" answer before that `{collective}`",
                f"post the `{message}` after the `{collective}`, or give the messages a group of their own",
                calls=[labels.of_call(call), labels.of_call(other)],
                details=["the two share a communicator, which runs its calls in the order of issue"],
            )
    return None


def surplus_message(context: CheckContext, cycle: list[Wait]) -> Finding | None:
    """A message whose peer has gone on to a collective, or has answered all the earlier ones."""
    for wait in cycle[:MOST_CANDIDATES]:
        call = wait.call
        if call is None or not call.signature.is_p2p or not _is_unpaired(context, call):
            continue
        theirs = [each.call for own in context.wait_graph.waits_of_missing(wait) for each in own]
        if theirs and all(c and c.sequence >= 0 and (c.signature.op in BARRIERS or call.index > 1) for c in theirs):
            return unmatched_p2p.finding(context, call, context.certainty)
    return None


def _plain_cycle(context: CheckContext, cycle: list[Wait]) -> Finding:
    world = cycle[0].world
    waits = [wait for wait in cycle if wait.process in world.ranks]
    ranks = {world.ranks[wait.process] for wait in waits}
    calls = [wait.call for wait in waits if wait.call]
    ops, groups = {call.signature.op for call in calls}, {call.group for call in calls}
    if len(ops) == 1 and calls[0].signature.is_p2p:
        verb = "sends" if ops == {SEND} else "receives"
        message = f"{named(ranks)} wait for each other: each {verb} first"
        advice = TAKE_TURNS
    elif any(call.signature.is_p2p for call in calls) or len(groups) < 2:
        message = f"{named(ranks)} wait for each other in a circle"
        advice = "make these calls in one order on all ranks"
    else:
        message = f"{named(ranks)} wait for each other across {describe.counted(len(groups), 'group')}"
        advice = "use the groups in one order on all ranks, such as the order in which they were made"
    return context.finding(
        Kind.WAIT_CYCLE,
        context.certainty,
        world,
        message,
        advice,
        calls=labels.of_waits((wait for wait in waits if wait.world is world), with_group=len(groups) > 1),
    )


def _way_out(context: CheckContext, cycle: list[Wait]) -> str | None:
    """Why the cycle is not proven to be a deadlock."""
    for wait in cycle[:MOST_CANDIDATES]:
        own = [step for step in context.wait_graph.steps if step.process is wait.process]
        wakeup = wakeups.find(wait.process, [step for step in own if step.thread is not None], context.sources)
        if wakeup is None and any(step.callback for step in own):
            wakeup = wakeups.Wakeup("a callback on the future of a call that has not completed")
        if wakeup is not None and wait.process.sample is not None:
            where = f" ({describe.place(wakeup.stack)})" if wakeup.stack else ""
            return f"rank {wait.rank} may yet break the circle, through {wakeup.reason}{where}"
    return _live_thread(cycle)


def _live_thread(waits: list[Wait]) -> str | None:
    for wait in waits:
        waiting = {other.step.thread for other in waits if other.process is wait.process}
        sample = wait.process.sample
        for thread in sample.threads if sample and sample.inside and None not in waiting else ():
            idle = thread_kinds.is_service(thread) or thread_kinds.is_passive(thread)
            if thread.thread not in waiting and not idle:
                where = f"thread `{thread.name}` of rank {wait.rank}, at {describe.place(thread.stack)}"
                return f"{where}, is still running and may yet break the circle"
    return None
