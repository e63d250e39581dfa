"""Small distributed programs as data: written by hand in a test, or generated from a seed with one known fault."""

import random
from dataclasses import dataclass, field, replace

ROOTED = ("broadcast", "reduce", "gather", "scatter")
COLLECTIVES = ("all_reduce", "all_gather", "barrier", *ROOTED)
FAULTS = ("insert", "omit", "op", "root", "tag", "swap", "group", "peer")


@dataclass(frozen=True)
class Op:
    """One statement. `peer` is a global rank, and for a collective its root."""

    op: str
    group: str = "world"
    peer: int | None = None
    tag: int = 0
    size: int = 4
    dtype: str = "float32"
    handle: str | None = None  # an async call's name, or the one that a `wait` is for
    batch: bool = False
    line: int | None = None
    stream: int = 0


@dataclass
class Program:
    ranks: list[list[Op]]
    groups: dict[str, list[int]] = field(default_factory=dict)  # apart from the world

    def members(self, group):
        return list(range(len(self.ranks))) if group == "world" else self.groups[group]

    def renumbered(self, new):
        """The same program, with rank r called new[r]."""
        ranks = [None] * len(self.ranks)
        for rank, ops in enumerate(self.ranks):
            ranks[new[rank]] = [op if op.peer is None else replace(op, peer=new[op.peer]) for op in ops]
        return Program(ranks, {name: [new[rank] for rank in members] for name, members in self.groups.items()})


def program(*ranks, **groups):
    return Program([list(ops) for ops in ranks], groups)


def all_reduce(group="world", **more):
    return Op("all_reduce", group, **more)


def barrier(group="world", **more):
    return Op("barrier", group, **more)


def broadcast(root, group="world", **more):
    return Op("broadcast", group, root, **more)


def send(peer, **more):
    return Op("send", peer=peer, **more)


def recv(peer, **more):
    return Op("recv", peer=peer, **more)


def wait(handle):
    return Op("wait", handle=handle)


def valid(seed, *, statements=10, steps=3, sizes=(4,), ops=COLLECTIVES):
    """Every rank follows one global order of statements, so the program cannot hang."""
    rng = random.Random(seed)
    size = rng.randint(3, 5)
    groups = {f"g{n}": sorted(rng.sample(range(size), rng.randint(2, size))) for n in range(rng.randint(0, 3))}
    made = Program([[] for _ in range(size)], groups)
    body = [_statement(rng, made, line, sizes, ops) for line in range(10, 10 + statements)]
    for step in range(steps):
        late = {}
        for number, (parts, delay) in enumerate(body):
            for rank, op in parts:
                handle = op.handle and f"{op.handle}-{step}"
                made.ranks[rank].append(replace(op, handle=handle))
                if handle:
                    late.setdefault(min(number + delay, len(body) - 1), []).append((rank, handle))
            for rank, handle in late.pop(number, ()):
                made.ranks[rank].append(wait(handle))
    for own in made.ranks:
        own.append(barrier(line=900))
    return made


def _statement(rng, made, line, sizes, ops):
    group = rng.choice(["world", *made.groups])
    members, size, delay = made.members(group), rng.choice(sizes), rng.randint(0, 3)

    def handle():
        return f"h{line}" if rng.random() < 0.3 else None

    if rng.random() < 0.35:
        source, target = rng.sample(members, 2)
        tag = rng.randint(0, 2)
        return [
            (source, Op("send", group, target, tag, size, handle=handle(), line=line)),
            (target, Op("recv", group, source, tag, size, handle=handle(), line=line + 100)),
        ], delay
    op = rng.choice(ops)
    call = Op(op, group, rng.choice(members) if op in ROOTED else None, size=size, handle=handle(), line=line)
    return [(rank, call) for rank in members], delay


def broken(made, seed, fault):
    """The program with one statement of one rank changed: (program, rank, the statement), or None if it has no such."""
    rng = random.Random(seed)
    rank = rng.randrange(len(made.ranks))
    ops = list(made.ranks[rank])
    fits = {
        "root": lambda op: op.op in ROOTED,
        "tag": lambda op: op.op in ("send", "recv"),
        "peer": lambda op: op.op in ("send", "recv") and len(made.members(op.group)) > 2,
        "op": lambda op: op.op in COLLECTIVES,
        "size": lambda op: op.op in COLLECTIVES and op.op != "barrier",
        "group": lambda op: op.group != "world",
    }.get(fault, lambda op: True)
    places = [n for n, op in enumerate(ops[:-1]) if op.op != "wait" and op.handle is None and fits(op)]
    if not places:
        return None
    place = rng.choice(places)
    old = new = ops[place]
    others = [each for each in made.members(old.group) if each != old.peer and (fault == "root" or each != rank)]
    if fault == "insert":
        new = all_reduce(line=500)
        ops.insert(place, new)
    elif fault == "omit":
        del ops[place]
    elif fault == "swap":
        ops[place : place + 2] = ops[place + 1], old
    else:
        changes = {
            "op": lambda: {"op": "barrier" if old.op != "barrier" else "all_reduce", "peer": None},
            "root": lambda: {"peer": rng.choice(others)},
            "peer": lambda: {"peer": rng.choice(others)},
            "tag": lambda: {"tag": 9},
            "size": lambda: {"size": old.size + 1},
            "group": lambda: {"group": "world"},
        }
        ops[place] = new = replace(old, **changes[fault]())
    return Program([ops if each == rank else own for each, own in enumerate(made.ranks)], made.groups), rank, new
