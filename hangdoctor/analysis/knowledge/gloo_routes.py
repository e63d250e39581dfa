"""Who hands data to whom in Gloo's collectives that have a root. All ranks here are group ranks."""

from __future__ import annotations

import math


def needs(op: str, member: int, root: int, size: int, elements: int | None) -> set[int] | None:
    """The members without which this one cannot complete; None for all of them."""
    if op == "broadcast":
        node = (member - root) % size
        above = {node & ((1 << bit) - 1) for bit in range(node.bit_length())}
        return {(each + root) % size for each in above | _children(node, size)}
    if member == root:
        return None
    if op != "reduce":
        return {root}
    owners = _owners(size, elements)
    if member < owners:
        return None
    return {*range(owners - 1), member - 1, *range(member + 1, size)} if owners else set()


def transfers(op: str, member: int, root: int, size: int, elements: int | None) -> set[tuple[int, int]]:
    """The pairs of sender and receiver that a member takes part in, of those that depend on the root."""
    if op == "broadcast":
        node = (member - root) % size
        edges = {(node, child) for child in _children(node, size)}
        edges |= {(node ^ (1 << (node.bit_length() - 1)), node)} if node else set()
        return {((a + root) % size, (b + root) % size) for a, b in edges}
    leaves = range(_owners(size, elements) if op == "reduce" else size)
    others = [leaf for leaf in leaves if leaf != root and member in (root, leaf)]
    return {(root, leaf) if op == "scatter" else (leaf, root) for leaf in others}


def _children(node: int, size: int) -> set[int]:
    """A broadcast goes down a binomial tree."""
    below = (node | (1 << bit) for bit in range(node.bit_length(), size.bit_length()))
    return {child for child in below if child < size}


def _owners(size: int, elements: int | None) -> int:
    """A reduction goes round a ring, two segments to a member. Of a small tensor, only the first members own any."""
    return math.ceil(math.ceil(elements / math.ceil(elements / (2 * size))) / 2) if elements else 0
