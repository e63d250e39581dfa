"""Sorts processes into worlds by their store, and their groups into groups by name and members."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from hangdoctor.analysis import rules as backends
from hangdoctor.analysis.process import Process
from hangdoctor.analysis.rules import Rules
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import GroupRef, WorldId
from hangdoctor.settings import Judging


@dataclass(eq=False, slots=True)
class World:
    id: WorldId
    size: int
    store: str | None
    claims: dict[int, list[Seat]] = field(default_factory=dict)  # more than one for a rank is a fault
    groups: dict[tuple[object, ...], Group] = field(default_factory=dict)
    ranks: dict[Process, int] = field(default_factory=dict)
    attempts: dict[str | None, int] = field(default_factory=dict)  # by host

    def process(self, rank: int | None) -> Process | None:
        seats = None if rank is None else self.claims.get(rank)
        return seats[0].process if seats else None

    @property
    def seats(self) -> list[Seat]:
        return [seat for rank in sorted(self.claims) for seat in self.claims[rank]]

    @property
    def is_real(self) -> bool:
        """A world on the `fake` or `threaded` backend of torch's tests only pretends to have other ranks."""
        first = next(iter(self.claims.values()))[0]
        names = [first.opening.backend, *(name for _, name, _ in (first.opened.backends if first.opened else ()))]
        return "fake" not in names and "threaded" not in names


@dataclass(eq=False, slots=True)
class Group:
    world: World
    name: str | None
    members: Sequence[int]  # global ranks, in the order of their group ranks
    is_default: bool
    role: str | None = None
    seats: dict[int, Seat] = field(default_factory=dict)  # of the members that have entered its creation

    def global_rank(self, group_rank: int | None) -> int | None:
        return self.members[group_rank] if group_rank is not None and 0 <= group_rank < len(self.members) else None

    @property
    def ref(self) -> GroupRef:
        return GroupRef(self.name, listed(self.members), self.role)


@dataclass(eq=False, slots=True)
class Seat:
    """One process's part in the making and the life of a group, as a member or not."""

    process: Process
    opening: facts.GroupOpening
    judging: Judging
    home: Seat | None = None  # its seat in the world, unless it is that one
    world: World | None = None
    rank: int = -1
    ranks: tuple[int, ...] | None = None
    name: str | None = None
    group: Group | None = None  # None for a non-member, and until it is named
    group_rank: int = -1
    opened: facts.GroupOpened | None = None
    closing: facts.GroupClosing | None = None
    closed: bool = False
    names: Counter[tuple[object, ...]] = field(default_factory=Counter)  # on a world's seat: the groups made in it
    _rules: dict[str | None, Rules] = field(default_factory=dict)

    @property
    def members(self) -> Sequence[int]:
        return self.ranks if self.ranks is not None else range(self.world.size if self.world else 0)

    @property
    def ready(self) -> bool:
        return self.opened is not None and self.opened.error is None

    @property
    def left(self) -> bool:
        process = self.process
        failed = self.opened is not None and not self.ready
        return failed or self.closing is not None or process.gone or process.exiting is not None

    @property
    def bound(self) -> bool:
        """Whether the group is tied to one device, so that its communicator is made at once."""
        return self.opening.device_id is not None or bool(self.opened and self.opened.bound)

    @property
    def closed_in_error(self) -> bool:
        return bool(self.closing and self.closing.stack and self.closing.stack.handling)

    @property
    def stays_gloo(self) -> bool:
        return self.home is not None and self.opening.backend == "gloo" and not self.judging.as_all_groups

    def rules(self, device_type: str | None) -> Rules:
        if device_type not in self._rules or self.opened is None:
            self._rules[device_type] = self._choose(device_type)
        return self._rules[device_type]

    def _choose(self, device_type: str | None) -> Rules:
        home, started = self.home or self, self.process.started
        listed = list(self.opened.backends if self.opened and self.opened.backends else self._asked_for())
        _, name, cls = next((each for each in listed if each[0] == device_type), listed[-1])
        bound = self.bound or home.bound
        rules = backends.recorded(name, cls, started, bound=bound, world=self.home is None)
        if self.judging.as_nccl and rules is backends.GLOO and not self.stays_gloo:
            version = backends.release(self.judging.as_torch or (started and started.torch) or None)
            rules = backends.profile(version, bound=bound or self.judging.as_device_id, world=self.home is None)
            rules = replace(rules, cpu_tensors=True, shares_gpus=True)
        return rules if home is self or home.rules("cuda").non_members_split else backends.without_splits(rules)

    def _asked_for(self) -> Sequence[tuple[str, str, str | None]]:
        """Until it is open, its backend is the one that was asked for, or else the world's."""
        if self.opening.backend is None and self.home and self.home.opened and self.home.opened.backends:
            return self.home.opened.backends
        asked = (self.opening.backend or (self.home and self.home.opening.backend) or "").lower()
        return [(part.partition(":")[0], part.rpartition(":")[2], None) for part in asked.split(",")]


def listed(members: Sequence[int]) -> tuple[int, ...]:
    """All ranks of a large world share one tuple."""
    return _whole(members) if isinstance(members, range) else tuple(members)


@lru_cache(maxsize=8)
def _whole(members: range) -> tuple[int, ...]:
    return tuple(members)


class Roster:
    def __init__(self, judging: Judging) -> None:
        self.judging = judging
        self.worlds: list[World] = []
        self._by_store: dict[str | None, list[World]] = defaultdict(list)
        self._hosted: dict[str | None, list[World]] = {}  # by the other names of their store's host

    def take(self, process: Process, fact: facts.Fact) -> None:
        if isinstance(fact, facts.GroupOpening):
            self._opening(process, fact)
            return
        seat = process.seats.get(getattr(fact, "group", -1))
        if seat is None:
            return
        if isinstance(fact, facts.GroupNamed):
            self._named(seat, fact)
        elif isinstance(fact, facts.GroupOpened):
            seat.opened = fact
            seat._rules.clear()
            if seat.ready and seat.group is None and seat.home is None:
                self._place(seat)
        elif isinstance(fact, facts.GroupClosing):
            seat.closing = fact
        elif isinstance(fact, facts.GroupClosed):
            seat.closed = True

    def _opening(self, process: Process, fact: facts.GroupOpening) -> None:
        seat = Seat(process, fact, self.judging, ranks=fact.ranks)
        if fact.world is None:
            self._claim(seat, fact.rank, fact.size)
        elif (home := process.seats.get(fact.world)) and home.world:
            seat.home, seat.world, seat.rank = home, home.world, home.rank
        else:
            return
        process.seats[fact.group] = seat

    def _named(self, seat: Seat, fact: facts.GroupNamed) -> None:
        if seat.group is not None:
            return
        seat.name = fact.name
        if seat.home is not None:
            seat.ranks = fact.ranks if fact.ranks is not None else seat.ranks
        elif seat.world is None:
            self._claim(seat, fact.rank, fact.size)
        self._place(seat)

    def _place(self, seat: Seat) -> None:
        world = seat.world
        if world is None or seat.rank not in seat.members:
            return
        key: tuple[object, ...] = ()
        if seat.home is not None:
            whole = seat.ranks is None or seat.ranks == listed(range(world.size))
            named = (seat.name, None if whole else seat.ranks)
            seat.home.names[named] += 1  # a hashed name comes back once its group has been destroyed
            key = (*named, seat.home.names[named])
        if key not in world.groups:
            role = None if seat.opening.role in ("undefined", "default_pg") else seat.opening.role
            world.groups[key] = Group(world, seat.name, seat.members, seat.home is None, role)
        seat.group, seat.group_rank = world.groups[key], seat.members.index(seat.rank)
        seat.group.seats.setdefault(seat.rank, seat)

    def _claim(self, seat: Seat, rank: int | None, size: int | None) -> None:
        if rank is None or size is None or not 0 <= rank < size:
            return
        attempt = seat.process.started.attempt if seat.process.started else 0
        earlier, aliases = self._by_store[seat.opening.store], _aliases(seat)
        elsewhere = [world for key in aliases for world in self._by_store.get(key, ())]
        candidates = (*earlier, *self._hosted.get(seat.opening.store, ()), *elsewhere)
        fitting = (world for world in candidates if _is_same_attempt(world, seat, attempt))
        world = next((world for world in fitting if _has_room(world, seat, rank, size)), None)
        if world is not None and world.id.attempt < attempt:
            world.id = self._next_id(attempt)
        if world is None:
            world = World(self._next_id(attempt), size, seat.opening.store)
            self.worlds.append(world)
            earlier.append(world)
            for key in aliases:
                self._hosted.setdefault(key, []).append(world)
        world.claims.setdefault(rank, []).append(seat)
        world.ranks.setdefault(seat.process, rank)
        world.attempts.setdefault(_host(seat), attempt)
        seat.world, seat.rank = world, rank

    def _next_id(self, attempt: int) -> WorldId:
        return WorldId(attempt, sum(world.id.attempt == attempt for world in self.worlds))


def _host(seat: Seat) -> str | None:
    return seat.process.started.host if seat.process.started else None


def _is_same_attempt(world: World, seat: Seat, attempt: int) -> bool:
    """torchrun counts a restart only on the node where a rank has failed, so hosts may differ on the number."""
    if attempt in (world.id.attempt, world.attempts.get(_host(seat))):
        return True
    return _host(seat) not in world.attempts and not any(seats[0].left for seats in world.claims.values())


def _aliases(seat: Seat) -> list[str]:
    """What other nodes may call a store that this process finds on its own host, as at `localhost`."""
    started, store = seat.process.started, seat.opening.store or ""
    host = (started.host or "").lower() if started else ""
    if started is None or not store.startswith(f"tcp:{host}:"):
        return []
    names = {*started.addresses, host.partition(".")[0]} - {host}
    return [store.replace(f"tcp:{host}:", f"tcp:{name}:", 1) for name in sorted(names)]


def _has_room(world: World, seat: Seat, rank: int, size: int) -> bool:
    """Whether a process that comes to this world's store means this world, and not its successor."""
    if seat.process in world.ranks:
        return False
    if rank in world.claims:
        full = len(world.claims) >= world.size and all(other.ready for other in world.seats)
        return not full and not world.claims[rank][0].left
    if not all(seats[0].left for seats in world.claims.values()):
        return size == world.size or len(world.claims) < world.size
    return size == world.size and all(other.ready for other in world.seats)
