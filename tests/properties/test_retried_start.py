"""Ranks that retry `init_process_group` end in one world, in whatever order their logs are read."""

import random

import pytest

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.model import facts
from hangdoctor.model.evidence import Evidence

GLOO = (("cpu", "gloo", None),)
# Each rank's tries, as the name that torch gave the group and whether the try succeeded. One at a wrong
# address never got a name.
TWICE = [("0", False), ("1", True)]
RETRIES = {
    "two ranks try twice": [TWICE] * 2,
    "four ranks try twice": [TWICE] * 4,
    "three ranks try three times": [[("0", False), ("1", False), ("2", True)]] * 3,
    "one rank finds no store at first": [[("0", True)], [(None, False), ("0", True)], [("0", True)]],
}


def log(rank, size, tries):
    world = {"how": "init_process_group", "backend": "gloo", "rank": rank, "size": size}
    entries = [(facts.Started, {"host": "node", "pid": 100 + rank})]
    for group, (name, succeeded) in enumerate(tries):
        store = "tcp:node:1" if name is not None else f"tcp:wrong{rank}:1"
        entries.append((facts.GroupOpening, {"group": group, "store": store, **world}))
        if name is not None:
            entries.append((facts.GroupNamed, {"group": group, "name": name, "rank": rank, "size": size}))
        outcome = {"backends": GLOO} if succeeded else {"error": "DistStoreError: wait timeout"}
        entries.append((facts.GroupOpened, {"group": group, **outcome}))
    entries.append((facts.GroupClosing, {"group": len(tries) - 1}))
    return [kind(process=f"rank{rank}", at=at, **fields) for at, (kind, fields) in enumerate(entries)]


def ranks_by_world(tries_by_rank, order):
    """`order` names the rank whose next fact is read."""
    logs = [iter(log(rank, len(tries_by_rank), tries)) for rank, tries in enumerate(tries_by_rank)]
    replay = Replay()
    for rank in order:
        replay.advance(Evidence(facts=(next(logs[rank]),)))
    return {world.id.index: sorted(world.claims) for world in replay.registry.worlds}


def rank_after_rank(tries_by_rank):
    return [rank for rank, tries in enumerate(tries_by_rank) for _ in log(rank, len(tries_by_rank), tries)]


@pytest.mark.parametrize("name", RETRIES)
def test_the_order_of_reading_does_not_split_the_world(name):
    order, shuffler = rank_after_rank(RETRIES[name]), random.Random(0)
    for _ in range(500):
        assert ranks_by_world(RETRIES[name], order) == {0: list(range(len(RETRIES[name])))}, order
        shuffler.shuffle(order)


def test_a_rank_that_tries_again_after_its_peer_met_it_is_alone():
    tries_by_rank = [[("0", True)], [("0", False), ("1", False)]]

    assert ranks_by_world(tries_by_rank, rank_after_rank(tries_by_rank)) == {0: [0, 1], 1: [1]}
