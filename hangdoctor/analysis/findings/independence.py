"""Tells a second fault from a consequence of the first. In doubt it is taken for a consequence."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.matching import completion, signatures
from hangdoctor.analysis.matching.messages import RECEIVES, SENDS
from hangdoctor.analysis.matching.process import call_key
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.analysis.waits.wait_graph import WaitGraph
from hangdoctor.model.ops import SEND

MOST_LATER_CALLS = 32


def may_be_led_astray(replay: Replay, processes: Collection[Process], by: Collection[Process]) -> bool:
    """Whether they have had different amounts of traffic with those others.

    So it is in a pipeline whose first stage has a batch too many on one rank: each later stage is out of step too.
    """
    counts = dict.fromkeys(processes, 0)
    for sequence in replay.sequences:
        members = {rank: sequence.group.world.process(rank) for rank in sequence.group.members}
        theirs = [sequence.reached.get(rank, 0) for rank, process in members.items() if process in by]
        own = {process: sequence.reached.get(rank, 0) for rank, process in members.items() if process in counts}
        if theirs and len(own) < len(counts):  # a group with all of them in it treats them alike
            for member, reached in own.items():
                assert member is not None
                counts[member] += min(reached, *theirs)
    for queue in replay.peer_queues.values():
        for side in (SENDS, RECEIVES):
            if (process := queue.process(side)) and process in counts and queue.process(1 - side) in by:
                counts[process] += min(queue.reached)
    return len(set(counts.values())) > 1


def holds_up(graph: WaitGraph, processes: set[Process], others: set[Process]) -> bool:
    """Whether one of the others waits for these processes and for none of its own side, so that the two are linked."""
    lacking = (wait.missing for wait in graph.waits if wait.process in others and not wait.missing.mismatched)
    return any(others.isdisjoint(each.processes) and not processes.isdisjoint(each.processes) for each in set(lacking))


def met_in_step(replay: Replay, calls: Sequence[Call]) -> bool:
    """Whether calls that disagree were meant for each other, and did not meet only because a rank skipped another."""
    first = calls[0]
    second = next((call for call in calls if signatures.differing_term([first, call])), None)
    if second is None:
        return False
    usual = _arguments_at_its_line(first), _arguments_at_its_line(second)
    always_differ = usual[0].isdisjoint(usual[1])
    if always_differ and (first.stack == second.stack or _all_messages_paired(replay, first)):
        return True
    # Arguments that change from step to step on both sides also disagree once a whole step has been skipped.
    return (always_differ or min(map(len, usual)) == 1) and _meet_again(replay, first, second)


def _arguments_at_its_line(call: Call) -> set[agreement.Terms]:
    history = call.process.history
    alike = np.array([call_key(site) == call_key(call.site) for site in history.site_table], bool)
    sites = set(history.sized_sites(np.flatnonzero(alike[history["site"]])))
    return {agreement.terms(site.signature, len(call.group.members)) for site in sites}


def _all_messages_paired(replay: Replay, call: Call) -> bool:
    if call.signature.op != SEND or call.peer is None:
        return False
    sent, received = replay.peer_queue(call.membership, call.signature, call.peer).reached
    return sent == received


def _meet_again(replay: Replay, first: Call, second: Call) -> bool:
    """Whether both ranks soon afterwards complete a collective from one and the same line, other than theirs."""
    history = first.process.history
    for call in first.process.calls((history["id"] > first.id).nonzero()[0][:MOST_LATER_CALLS]):
        if call.sequence >= 0 and call.stack != first.stack and completion.is_done(call):
            other = replay.sequences[call.sequence].call(second.rank, call.index)
            if other is not None and other.id > second.id and call_key(other.site) == call_key(call.site):
                return True
    return False
