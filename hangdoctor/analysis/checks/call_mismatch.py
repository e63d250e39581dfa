"""Ranks make different calls at one position, or the same call with different arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from hangdoctor.analysis.divergence import point
from hangdoctor.analysis.findings import arguments, independence, labels
from hangdoctor.analysis.findings.context import CheckContext, Disagreement
from hangdoctor.analysis.matching import completion, signatures
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.diagnosis import Certainty, Finding, Kind

MOST_EXPLAINED = 64
MOST_TRACED = 2  # of those that went through, and of the others, since comparing long traces takes seconds


@dataclass(frozen=True, slots=True)
class Mismatch:
    finding: Finding
    calls: Sequence[Call]  # the first that disagreed in this way
    stopping: bool  # it stopped the job, or threw its calls out of step


def find(context: CheckContext) -> Iterator[Finding]:
    """The first mismatch that stopped the job, or threw its calls out of step."""
    return islice((each.finding for each in mismatches(context) if each.stopping), 1)


def find_passed(context: CheckContext) -> Iterator[Finding]:
    """The mismatches that the backend let through, with wrong results."""
    yield from (each.finding for each in mismatches(context) if not each.stopping)


def find_passed_in_step(context: CheckContext) -> Iterator[Finding]:
    """Those of them that no skipped or extra call can have brought about."""
    passed = (each for each in mismatches(context) if not each.stopping)
    yield from (each.finding for each in passed if independence.met_in_step(context.replay, each.calls))


def mismatches(context: CheckContext) -> list[Mismatch]:
    found: dict[object, Mismatch] = {}
    for each in [*_collectives(context), *_messages(context)]:
        key = each.finding.kind, frozenset(label.stack for label in each.finding.calls)
        if first := found.get(key):
            each = Mismatch(_joined(first.finding, each.finding), first.calls, first.stopping or each.stopping)
        found[key] = each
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


def _collectives(context: CheckContext) -> Iterator[Mismatch]:
    out_of_step = set()
    for each in _earliest_first(context.disagreements)[:MOST_EXPLAINED]:
        if each.sequence in out_of_step:  # what follows a divergence is its symptom
            continue
        if each not in context.explained:
            alike = sum(other.went_through == each.went_through for other in context.explained)
            context.explained[each] = point.explain(
                context, each.sequence, each.position, [], Certainty.PROVEN, with_traces=alike < MOST_TRACED
            )
        finding = context.explained[each]
        stopping = finding.kind != Kind.ARGUMENT_MISMATCH or not all(map(completion.got_past, each.calls))
        if stopping:
            out_of_step.add(each.sequence)
        yield Mismatch(finding, each.calls, stopping)


def _earliest_first(disagreements: list[Disagreement]) -> list[Disagreement]:
    """By the order in which some rank made them, since clocks of different hosts cannot be compared."""
    first: dict[object, int] = {}
    for call in (call for each in disagreements if not each.went_through for call in each.calls):
        first[call.process] = min(call.id, first.get(call.process, call.id))

    def follows_another(each: Disagreement) -> bool:
        return any(call.id > first.get(call.process, call.id) for call in each.calls)

    return sorted(disagreements, key=lambda each: (follows_another(each), each.position))


def _messages(context: CheckContext) -> Iterator[Mismatch]:
    alike: dict[object, list[tuple[Call, Call]]] = {}
    for queue in sorted(context.peer_queues, key=lambda queue: queue.ends):
        for pair in () if queue.swapped() else queue.disagreements.values():
            now = [call.process.call(call.id) or call for call in pair]
            if signatures.differing_term(now):
                alike.setdefault((queue.group.world, now[0].stack, now[1].stack), []).append((now[0], now[1]))
                if not all(map(completion.got_past, now)):
                    break
    for pairs in alike.values():
        stopping = not all(completion.got_past(call) for pair in pairs for call in pair)
        yield Mismatch(arguments.message(context, pairs), pairs[0], stopping)
