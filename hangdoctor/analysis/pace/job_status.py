"""Puts the nodes' ranks together: where each class of them stands, and who waits for whom."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hangdoctor.model.diagnosis import Label
from hangdoctor.model.grouping import group_by
from hangdoctor.model.status import Awaiting, NodeStatus, RankPhase, RankStatus


def places(ranks: Sequence[RankStatus]) -> tuple[Label, ...]:
    classes = group_by(ranks, lambda each: each.where)
    found = (replace(where, ranks=tuple(sorted(each.rank for each in alike))) for where, alike in classes.items())
    return tuple(sorted(found, key=lambda label: (len(label.ranks), label.ranks)))


def awaiting(nodes: Sequence[NodeStatus]) -> tuple[Awaiting, ...]:
    """Of a job that stands still. Waits are followed to the ranks that wait for nobody, where they lead to any."""
    ranks = {each.rank: each for node in nodes for each in node.ranks}
    direct = dict(_direct_waits(nodes, ranks))
    shared = {id(on): on for on in direct.values()}
    ends = {key: _followed(on, direct) or on for key, on in shared.items()}
    found = [
        Awaiting(tuple(sorted(waiting)), tuple(sorted(on)), _hosts(on, ranks))
        for on, waiting in group_by(direct, lambda rank: ends[id(direct[rank])]).items()
    ]
    return tuple(sorted(found, key=lambda each: (-len(each.ranks), each.ranks)))


def _direct_waits(nodes: Sequence[NodeStatus], ranks: dict[int, RankStatus]) -> Iterator[tuple[int, frozenset[int]]]:
    """A rank of which nothing is known is waited for only while the world starts."""
    members = {key: listed for node in nodes for key, listed in node.members}
    reached = {rank: {each.key: each.reached for each in own.channels} for rank, own in ranks.items()}
    unknown = frozenset(range(max(node.size for node in nodes))).difference(ranks)
    behind: dict[tuple[int, int], frozenset[int]] = {}
    for rank, own in ranks.items():
        on: list[frozenset[int]] = []
        for key, position in ((each.key, each.waits_at) for each in own.channels if each.waits_at):
            if (key, position) not in behind:
                known = (each for each in members.get(key) or ranks if _tells_position(ranks.get(each)))
                behind[key, position] = frozenset(each for each in known if reached[each].get(key, 0) < position)
            on += [behind[key, position]] if behind[key, position] else []
        if own.state is RankPhase.STARTING and own.waits and unknown:
            on.append(unknown)
        if on:
            yield rank, on[0] if len(on) == 1 else frozenset().union(*on)


def _tells_position(rank: RankStatus | None) -> bool:
    return rank is not None and (bool(rank.channels) or rank.state is RankPhase.STARTING)


def _followed(first: frozenset[int], direct: dict[int, frozenset[int]]) -> frozenset[int]:
    seen, unvisited, passed = set(first), list(first), set()
    while unvisited:
        on = direct.get(unvisited.pop(), frozenset())
        if id(on) not in passed:
            passed.add(id(on))
            unvisited += on - seen
            seen |= on
    return frozenset(seen - direct.keys())


def _hosts(chosen: frozenset[int], ranks: dict[int, RankStatus]) -> tuple[str, ...]:
    return tuple(sorted({host for rank in chosen if rank in ranks and (host := ranks[rank].host)}))
