"""Finds the cycles of a directed graph that lead to no other cycle."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

Edges = Mapping[object, Sequence[object]]


def last_cycles(edges: Edges) -> Iterator[set[object]]:
    """The nodes of each. A cycle that leads to another is left out, since the other one would be the cause."""
    leads_to_cycle: set[object] = set()
    for component in _components(edges):
        beyond = any(other in leads_to_cycle for node in component for other in edges[node])
        if beyond or len(component) > 1:
            leads_to_cycle |= component
        if len(component) > 1 and not beyond:
            yield component


def _components(edges: Edges) -> Iterator[set[object]]:
    """Tarjan's strongly connected components, without recursion. Each comes after those that it leads to.

    networkx has this, but importing it would slow the start of every report.
    """
    order: dict[object, int] = {}
    low: dict[object, int] = {}
    open_nodes: list[object] = []
    for start in edges:
        path = [] if start in order else [(start, iter(edges[start]))]
        while path:
            node, successors = path[-1]
            if node not in order:
                order[node] = low[node] = len(order)
                open_nodes.append(node)
            for other in successors:
                if other not in order:
                    path.append((other, iter(edges[other])))
                    break
                low[node] = min(low[node], low.get(other, low[node]))
            else:
                path.pop()
                if path:
                    low[path[-1][0]] = min(low[path[-1][0]], low[node])
                if low[node] == order[node]:
                    component = set()
                    while node not in component:
                        component.add(open_nodes.pop())
                    for member in component:
                        del low[member]
                    yield component
