"""The wait-for graph of a finding, with ranks merged into few enough nodes to draw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hangdoctor.model.diagnosis import Edge, Finding

MOST_NODES = 8


@dataclass(frozen=True, slots=True)
class Graph:
    nodes: tuple[frozenset[int], ...]  # no rank is in two; a node comes after one that waits for it, where it can
    arrows: tuple[tuple[int, int, Edge], ...]  # from which node to which, and the first wait that it stands for
    folded: bool  # the last node holds all the ranks for which there was no room


def wait_graph(finding: Finding) -> Graph:
    nodes = _walk(_classes(finding), finding.edges, frozenset(finding.culprits))
    folded = len(nodes) > MOST_NODES
    if folded:
        nodes[MOST_NODES - 1 :] = [frozenset().union(*nodes[MOST_NODES - 1 :])]
    node_of = {rank: number for number, node in enumerate(nodes) for rank in node}
    arrows: dict[tuple[int, int], Edge] = {}
    for edge in finding.edges:
        targets = sorted({node_of[rank] for rank in edge.on})
        for source in sorted({node_of[rank] for rank in edge.ranks}):
            for target in targets:
                if not (folded and source == target == len(nodes) - 1):
                    arrows.setdefault((source, target), edge)
    return Graph(tuple(nodes), tuple((*ends, edge) for ends, edge in arrows.items()), folded)


def _classes(finding: Finding) -> list[frozenset[int]]:
    """Ranks share a node if they are at the same ends of the same edges, and all or none of them are culprits."""
    parts: dict[int, list[int]] = {}
    for number, edge in enumerate(finding.edges):
        for side, ranks in enumerate((edge.ranks, edge.on)):
            for rank in ranks:
                parts.setdefault(rank, []).append(2 * number + side)
    guilty = set(finding.culprits)
    classes: dict[tuple[int, ...], set[int]] = {}
    for rank, part in sorted(parts.items()):
        classes.setdefault((rank in guilty, *part), set()).add(rank)
    return [frozenset(ranks) for ranks in classes.values()]


def _walk(nodes: list[frozenset[int]], edges: Sequence[Edge], guilty: frozenset[int]) -> list[frozenset[int]]:
    """Follows the waits from a culprit, so that a cycle is drawn as a ring. Only the nodes with room are ordered."""
    left = sorted(nodes, key=guilty.isdisjoint)
    ordered: list[frozenset[int]] = []
    awaited: set[int] = set()
    while left and len(ordered) < MOST_NODES:
        node = next((node for node in left if not awaited.isdisjoint(node)), left[0])
        left.remove(node)
        ordered.append(node)
        awaited = {rank for edge in edges if not node.isdisjoint(edge.ranks) for rank in edge.on}
    return ordered + left
