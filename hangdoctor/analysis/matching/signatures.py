"""Compares recorded calls that should pair: on which argument they differ, and whether that makes them hang."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hangdoctor.analysis.knowledge import agreement, gloo_routes
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.ops import BARRIERS, COLLECTIVES, numel


def terms_of(call: Call) -> agreement.Terms:
    return agreement.terms(call.signature, len(call.group.members))


def differing_term(calls: Sequence[Call]) -> str | None:
    """The first of `agreement.TERMS` on which the calls disagree, or `splits`."""
    for term, values in zip(agreement.TERMS, zip(*{terms_of(call) for call in calls}, strict=True), strict=False):
        if len(set(values) - {None}) > 1:
            return term
    return "splits" if wrong_splits(calls) else None


def wrong_splits(calls: Sequence[Call]) -> list[tuple[Call, Call, int, int]]:
    """Sender, receiver, elements sent and elements expected, wherever the last two differ."""
    known = [(call, parts) for call in calls if (parts := agreement.exchange(call.signature, len(call.group.members)))]
    return [
        (sender, receiver, sent[receiver.membership.group_rank], expected[sender.membership.group_rank])
        for sender, (sent, _) in known
        for receiver, (_, expected) in known
        if sent[receiver.membership.group_rank] != expected[sender.membership.group_rank]
    ]


def differ_on_the_wire(calls: Sequence[Call]) -> bool:
    """On NCCL: whether calls that differ also move different data. Otherwise they meet, with wrong results."""
    return bool(wrong_splits(calls)) or len({_transfer(call) for call in calls}) > 1


def _transfer(call: Call) -> tuple[object, ...]:
    op, root, _, size, _ = terms_of(call)
    if op in BARRIERS or (op == "all_reduce" and size == 1):  # a barrier is an all-reduce of one element
        return ("barrier",)
    return op, root, bits_of(call)


def bits_of(call: Call) -> object:
    """How much it moves; or, where that is not one number, whatever stands for its size."""
    _, _, dtype, size, _ = terms_of(call)
    bits = re.search(r"\d+", str(dtype))
    return size * (int(bits[0]) if bits else 8) if isinstance(size, int) else size


def never_completes(calls: Sequence[Call]) -> bool:
    """On Gloo: whether calls that differ run different algorithms, or post transfers that have no other end."""
    # Its reduce-scatter is built from an all-reduce, so those two can meet.
    algorithms = {"all_reduce" if c.signature.op == "reduce_scatter" else c.signature.op for c in calls}
    if len(algorithms) > 1:
        return algorithms <= COLLECTIVES
    size = len(calls[0].group.members)
    members = {call.membership.group_rank: call.signature for call in calls}
    posted = {
        member: gloo_routes.transfers(own.op, member, own.root, size, numel(own.inputs))
        for member, own in members.items()
        if own.root is not None
    }
    return any(pair not in posted[end] for pairs in posted.values() for pair in pairs for end in pair if end in posted)
