"""What the calls of one collective, or a send and its receive, must agree on."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Sequence
from functools import lru_cache

from hangdoctor.analysis.knowledge import gloo_routes
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.ops import BARRIERS, COLLECTIVES, Shape, Signature, numel

TERMS = ("op", "root", "dtype", "size", "reduce op")
Terms = tuple[object, ...]
_MODULUS = 1 << 31


@lru_cache(maxsize=8192)
def terms(signature: Signature, group_size: int) -> Terms:
    """The values of TERMS. None where a term is unknown, or does not have to agree."""
    if signature.is_p2p:
        return "message", None, signature.dtype, numel(signature.inputs), None
    if signature.op in BARRIERS or signature.op not in COLLECTIVES:
        return signature.op, None, None, None, None
    return signature.op, signature.root, signature.dtype, _size(signature, group_size), signature.reduce_op


@lru_cache(maxsize=8192)
def key(of: Terms) -> int:
    """Unlike `hash`, it is the same in every supervisor."""
    return int.from_bytes(hashlib.blake2b(repr(of).encode(), digest_size=8).digest(), "little", signed=True)


def _size(signature: Signature, group_size: int) -> object:
    """Shapes may differ as long as the elements are as many."""
    op = signature.op
    if op == "all_to_all":
        return None
    own, everyone = signature.inputs, signature.outputs
    if op in ("reduce_scatter", "scatter"):
        own, everyone = everyone, own
    if op in ("all_gather", "reduce_scatter") and everyone and len(everyone) == group_size and len(own or ()) == 1:
        sizes = tuple(math.prod(shape) for shape in everyone)
        if len(set(sizes)) > 1:  # an uneven list, on which all ranks must agree
            return sizes
    return numel(own)


def exchange(signature: Signature, group_size: int) -> tuple[Sequence[int], Sequence[int]] | None:
    """For an all-to-all: the elements that it sends to each member, and that it expects from each."""
    sent = _parts(signature.inputs, signature.input_splits, group_size)
    expected = _parts(signature.outputs, signature.output_splits, group_size)
    return None if signature.op != "all_to_all" or sent is None or expected is None else (sent, expected)


def _parts(shapes: tuple[Shape, ...] | None, splits: tuple[int, ...] | None, count: int) -> Sequence[int] | None:
    if shapes and len(shapes) == count > 1:
        return [math.prod(shape) for shape in shapes]
    if not shapes or len(shapes) != 1 or splits is None:
        return None
    if not splits:
        return [math.prod(shapes[0]) // count] * count
    return [split * math.prod(shapes[0][1:]) for split in splits] if len(splits) == count else None


def balance(signature: Signature, group_rank: int, group_size: int) -> int:
    """A number that sums to zero over an all-to-all's members if each expects what the other sends."""
    sent, expected = exchange(signature, group_size) or ((), ())
    outgoing = sum(hash((group_rank, peer, count)) % _MODULUS for peer, count in enumerate(sent))
    return outgoing - sum(hash((peer, group_rank, count)) % _MODULUS for peer, count in enumerate(expected))


def terms_of(call: Call) -> Terms:
    return terms(call.signature, len(call.group.members))


def differing_term(calls: Sequence[Call]) -> str | None:
    """The first of TERMS on which the calls disagree, or `splits`."""
    for term, values in zip(TERMS, zip(*{terms_of(call) for call in calls}, strict=True), strict=False):
        if len(set(values) - {None}) > 1:
            return term
    return "splits" if wrong_splits(calls) else None


def wrong_splits(calls: Sequence[Call]) -> list[tuple[Call, Call, int, int]]:
    """Sender, receiver, elements sent and elements expected, wherever the last two differ."""
    known = [(call, parts) for call in calls if (parts := exchange(call.signature, len(call.group.members)))]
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
    op, root, dtype, size, _ = terms_of(call)
    if op in BARRIERS or (op == "all_reduce" and size == 1):  # a barrier is an all-reduce of one element
        return ("barrier",)
    bits = re.search(r"\d+", str(dtype))
    return op, root, size * (int(bits[0]) if bits else 8) if isinstance(size, int) else size


def never_completes(calls: Sequence[Call]) -> bool:
    """On Gloo: whether calls that differ run different algorithms, or post transfers that have no other end."""
    # Its reduce-scatter is built from an all-reduce, so those two can meet.
    algorithms = {"all_reduce" if c.signature.op == "reduce_scatter" else c.signature.op for c in calls}
    if len(algorithms) > 1:
        return algorithms <= COLLECTIVES
    size = len(calls[0].group.members)
    posted = {
        call.membership.group_rank: gloo_routes.transfers(
            own.op, call.membership.group_rank, own.root, size, numel(own.inputs)
        )
        for call in calls
        if (own := call.signature).root is not None
    }
    return any(pair not in posted[end] for pairs in posted.values() for pair in pairs for end in pair if end in posted)
