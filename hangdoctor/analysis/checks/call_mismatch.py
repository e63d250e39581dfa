"""Ranks make different calls at one position, or the same call with different arguments."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from hangdoctor.analysis.divergence import point
from hangdoctor.analysis.findings import arguments, labels
from hangdoctor.analysis.findings.context import CheckContext, Disagreement
from hangdoctor.analysis.matching import completion, signatures
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.diagnosis import Certainty, Finding, Kind

MOST_EXPLAINED = 64


def find(context: CheckContext) -> Iterator[Finding]:
    """The first mismatch that stopped the job, or threw its calls out of step."""
    return islice((finding for finding, stopping in _all(context) if stopping), 1)


def find_passed(context: CheckContext) -> Iterator[Finding]:
    """The mismatches that the backend let through, with wrong results."""
    yield from (finding for finding, stopping in _all(context) if not stopping)


def _all(context: CheckContext) -> list[tuple[Finding, bool]]:
    """Each finding, and whether its mismatch stopped the job."""
    found: dict[object, tuple[Finding, bool]] = {}
    for finding, stopping in [*_collectives(context), *_messages(context)]:
        key = finding.kind, frozenset(label.stack for label in finding.calls)
        if key in found:
            finding, stopping = _joined(found[key][0], finding), stopping or found[key][1]
        found[key] = finding, stopping
    return list(found.values())


def _joined(first: Finding, other: Finding) -> Finding:
    """The same fault in another group is the same finding."""
    if first.world != other.world or any(a.group == b.group for a in first.calls[:1] for b in other.calls[:1]):
        return first
    culprits = tuple(sorted({*first.culprits, *other.culprits}))
    return replace(
        first,
        culprits=culprits,
        waiting=tuple(rank for rank in first.waiting if rank not in culprits),
        places=tuple(sorted({*first.places, *other.places}, key=lambda place: place.rank)),
        calls=labels.merged([*first.calls, *other.calls], culprits)[: max(len(first.calls), 4)],
    )


def _collectives(context: CheckContext) -> Iterator[tuple[Finding, bool]]:
    out_of_step = set()
    for each in _earliest_first(context.disagreements)[:MOST_EXPLAINED]:
        if each.sequence in out_of_step:  # what follows a divergence is its symptom
            continue
        if each not in context.explained:
            context.explained[each] = point.explain(context, each.sequence, each.position, [], Certainty.PROVEN)
        finding = context.explained[each]
        stopping = finding.kind != Kind.ARGUMENT_MISMATCH or not all(map(_got_past, each.calls))
        if stopping:
            out_of_step.add(each.sequence)
        yield finding, stopping


def _earliest_first(disagreements: list[Disagreement]) -> list[Disagreement]:
    """By the order in which some rank made them, since clocks of different hosts cannot be compared."""
    first: dict[object, int] = {}
    for each in disagreements:
        for call in each.calls:
            first[call.process] = min(call.id, first.get(call.process, call.id))
    return sorted(disagreements, key=lambda each: (any(c.id > first[c.process] for c in each.calls), each.position))


def _messages(context: CheckContext) -> Iterator[tuple[Finding, bool]]:
    alike: dict[object, list[tuple[Call, Call]]] = {}
    for queue in sorted(context.peer_queues, key=lambda queue: queue.ends):
        for pair in () if queue.swapped() else queue.disagreements.values():
            now = [call.process.call(call.id) or call for call in pair]
            if signatures.differing_term(now):
                alike.setdefault((queue.group.world, now[0].stack, now[1].stack), []).append((now[0], now[1]))
                if not all(map(_got_past, now)):
                    break
    for pairs in alike.values():
        yield arguments.message(context, pairs), not all(_got_past(call) for pair in pairs for call in pair)


def _got_past(call: Call) -> bool:
    process = call.process
    finished = process.exiting is not None and process.crash is None
    later = process.history.waited_after(call.id)
    return completion.is_done(call) or finished or (not call.rules.queued and not call.wait_id and bool(later.any()))
