"""What the calls of one collective, or a send and its receive, must agree on, and who is at fault if they do not."""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

from hangdoctor.model.ops import BARRIERS, COLLECTIVES, RECV, SEND, Shape, Signature, numel

TERMS = ("op", "root", "dtype", "size", "reduce op")
Terms = tuple[object, ...]
_SIGN_BIT = 1 << 63
_ODD = 0x1E3779B97F4A7C15
ROOTED = ("broadcast", "reduce", "gather", "scatter")
_EQUAL_INPUTS = ("all_reduce", "broadcast", "reduce", SEND, RECV)
_EQUAL_UNLESS_UNEVEN = ("all_gather", "reduce_scatter")  # a list of tensors may give each rank its own size


def needs_equal_inputs(op: str | None, *, may_be_uneven: bool) -> bool:
    """For evidence that gives only a call's input. `may_be_uneven` is false for what NCCL ran as one operation."""
    return op in _EQUAL_INPUTS or (op in _EQUAL_UNLESS_UNEVEN and not may_be_uneven)


@lru_cache(maxsize=8192)
def terms(signature: Signature, group_size: int) -> Terms:
    """The values of TERMS. None where a term is unknown, or does not have to agree."""
    op, root, dtype, reduce_op = _apart_from_size(signature)
    own, listed = _sizes(signature, group_size)
    return op, root, dtype, listed if len(set(listed)) > 1 else own, reduce_op


def terms_key(signature: Signature, group_size: int) -> Any:
    """A 64-bit number that is equal where `terms` and the tag are. A column, if the signature's sizes are columns."""
    own, listed = _sizes(signature, group_size)
    size = -1 if own is None else own
    if listed:
        is_uneven = reduce(operator.or_, (each != listed[0] for each in listed))
        size = size + is_uneven * (sum(map(operator.mul, _weights("member", group_size), listed)) - size)
    return _wrapped(key((*_apart_from_size(signature), signature.tag)) + size * _ODD)


def _apart_from_size(signature: Signature) -> Terms:
    if signature.is_p2p:
        return "message", None, signature.dtype, None
    if signature.op in BARRIERS or signature.op not in COLLECTIVES:
        return signature.op, None, None, None
    return signature.op, signature.root, signature.dtype, signature.reduce_op


def _wrapped(number: Any) -> Any:
    """As a column of 64-bit integers does by itself."""
    return (number + _SIGN_BIT) % (2 * _SIGN_BIT) - _SIGN_BIT if isinstance(number, int) else number


@lru_cache(maxsize=8192)
def key(of: Terms) -> int:
    """Unlike `hash`, it is the same in every supervisor."""
    return int.from_bytes(hashlib.blake2b(repr(of).encode(), digest_size=8).digest(), "little", signed=True)


def _sizes(signature: Signature, group_size: int) -> tuple[Any, tuple[Any, ...]]:
    """Its own elements, and those of each member if it lists them: where they are uneven, that list must agree.

    Shapes may differ as long as the elements are as many.
    """
    op = signature.op
    if not signature.is_p2p and (op == "all_to_all" or op in BARRIERS or op not in COLLECTIVES):
        return None, ()
    own, everyone = signature.inputs, signature.outputs
    if op in ("reduce_scatter", "scatter"):
        own, everyone = everyone, own
    if op in _EQUAL_UNLESS_UNEVEN and everyone and len(everyone) == group_size and len(own or ()) == 1:
        return numel(own), tuple(math.prod(shape) for shape in everyone)
    return numel(own), ()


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


def balance(signature: Signature, group_rank: int, group_size: int) -> Any:
    """A 64-bit number that sums to zero over an all-to-all's members if each expects what the other sends.

    Each count is weighted by its sender and its receiver, as in Freivalds' test of two matrices. Python's hash of a
    tuple would not do: it is so nearly linear that the errors of one rank cancel out. It is a column if the sizes are.
    """
    if signature.op != "all_to_all":
        return 0
    sent, expected = exchange(signature, group_size) or ((), ())
    of_senders, of_receivers = _weights("sender", group_size), _weights("receiver", group_size)
    outgoing = of_senders[group_rank] * sum(map(operator.mul, of_receivers, sent))
    incoming = of_receivers[group_rank] * sum(map(operator.mul, of_senders, expected))
    return _wrapped(outgoing - incoming)


@lru_cache(maxsize=64)
def _weights(role: str, group_size: int) -> tuple[int, ...]:
    return tuple(key((role, group_rank)) for group_rank in range(group_size))


def minority(sides: Iterable[Iterable[int]], size: int | None) -> tuple[int, ...]:
    """The ranks to blame where sides disagree: those outside the one that holds more than half of the group.

    Members that are on no side count against it. Without `size`, the highest rank gives the group's size.
    """
    groups = sorted(map(set, sides), key=len)
    everyone: set[int] = set().union(*groups)
    if not everyone or len(groups[-1]) * 2 <= max(size or max(everyone) + 1, len(everyone)):
        return ()
    return tuple(sorted(everyone - groups[-1]))
