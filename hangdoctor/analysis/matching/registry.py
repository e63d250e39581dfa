"""Sorts processes into worlds by their store, and their groups into groups by name and members."""

from __future__ import annotations

import itertools
from collections import defaultdict

from hangdoctor.analysis.matching.process import Process
from hangdoctor.analysis.matching.worlds import Group, Seat, World, listed
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import WorldId
from hangdoctor.settings import Judging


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
            if fact.fingerprint is not None and seat.world is not None:
                self._sort_by_fingerprint(seat, fact.fingerprint)
            if seat.ready and seat.group is None and seat.home is None:
                self._place(seat)
        elif isinstance(fact, facts.GroupClosing):
            seat.closing = fact
        elif isinstance(fact, facts.GroupClosed):
            seat.closed = True

    def _opening(self, process: Process, fact: facts.GroupOpening) -> None:
        seat = Seat(process, fact, self.judging, ranks=fact.ranks)
        if fact.world is None:
            self._forget_failed_tries(process)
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
        candidates = self._candidates(seat)
        world = next((world for world in candidates if _has_room(world, seat, rank, size)), None)
        rivals = [each for each in candidates if _in_python_store(seat) and _is_held_by_another(each, seat, rank)]
        self._join(world or self._new_world(seat, size), seat, rank)
        if rivals or _may_be_one_of_several(seat, size):
            for each in filter(None, (seat.world, *rivals)):
                each.has_lookalike = True

    def _candidates(self, seat: Seat) -> list[World]:
        store = seat.opening.store
        elsewhere = [world for key in _aliases(seat) for world in self._by_store.get(key, ())]
        worlds = (*self._by_store[store], *self._hosted.get(store, ()), *elsewhere)
        return [world for world in worlds if _is_same_attempt(world, seat, _attempt(seat))]

    def _new_world(self, seat: Seat, size: int) -> World:
        world = World(self._next_id(_attempt(seat)), size, seat.opening.store)
        self.worlds.append(world)
        self._by_store[seat.opening.store].append(world)
        for key in _aliases(seat):
            self._hosted.setdefault(key, []).append(world)
        return world

    def _join(self, world: World, seat: Seat, rank: int) -> None:
        if world.id.attempt < _attempt(seat):
            world.id = self._next_id(_attempt(seat))
        world.claims.setdefault(rank, []).append(seat)
        world.ranks.setdefault(seat.process, rank)
        world.attempts.setdefault(_host(seat), _attempt(seat))
        seat.world, seat.rank = world, rank

    def _withdraw(self, seat: Seat) -> None:
        """Only for a seat in a world, before it has made any call. A world that is left empty goes too."""
        world = seat.world
        if world is None:
            return
        world.claims[seat.rank].remove(seat)
        if not world.claims[seat.rank]:
            del world.claims[seat.rank]
        world.ranks.pop(seat.process, None)
        if seat.group is not None and seat.group.seats.get(seat.rank) is seat:
            del seat.group.seats[seat.rank]
        seat.world = seat.group = None
        if not world.claims:
            for worlds in (self.worlds, *self._by_store.values(), *self._hosted.values()):
                worlds[:] = [each for each in worlds if each is not world]

    def _forget_failed_tries(self, process: Process) -> None:
        """A process that tries again may meet the peers that still wait from before, so its failure is no world."""
        for number, seat in list(process.seats.items()):
            if seat.home is not None or seat.opened is None or seat.ready:
                continue
            peers = seat.world.seats if seat.world else []
            if not any(peer.ready and peer.rules("cpu").creation_waits for peer in peers):  # they have met this try
                self._withdraw(seat)
                del process.seats[number]

    def _sort_by_fingerprint(self, seat: Seat, fingerprint: str) -> None:
        """Until now, processes in Python stores of one name were put together as they came."""
        assert seat.world is not None
        guessed, rank, size = seat.world, seat.rank, seat.opening.size or seat.world.size
        known = next((world for world in self._candidates(seat) if world.fingerprint == fingerprint), None)
        if known is guessed or (known is None and guessed.fingerprint is None):
            guessed.fingerprint = fingerprint
            return
        displaced = list(known.claims.get(rank, ())) if known else []
        if any(other.ready for other in displaced):
            guessed.has_lookalike = True
            return
        self._withdraw(seat)
        world = known or self._new_world(seat, size)
        world.fingerprint, world.has_lookalike, guessed.has_lookalike = fingerprint, True, True
        self._join(world, seat, rank)
        for other in displaced:
            self._withdraw(other)
            self._claim(other, rank, other.opening.size or size)
            if other.name is not None:
                self._place(other)

    def _next_id(self, attempt: int) -> WorldId:
        taken = {world.id.index for world in self.worlds if world.id.attempt == attempt}
        return WorldId(attempt, next(index for index in itertools.count() if index not in taken))


def _attempt(seat: Seat) -> int:
    return seat.process.started.attempt if seat.process.started else 0


def _in_python_store(seat: Seat) -> bool:
    """Recordings of the first release say so only in the store's name."""
    return seat.opening.python_store or (seat.opening.store or "").startswith("class:")


def _may_be_one_of_several(seat: Seat, size: int) -> bool:
    """Whether the launcher has started more processes than this world takes, and no prefix names its Python store."""
    launched = dict(seat.process.started.env).get("WORLD_SIZE", "") if seat.process.started else ""
    more = launched.isascii() and launched.isdigit() and int(launched) > size
    return more and _in_python_store(seat) and "/" not in (seat.opening.store or "")


def _is_held_by_another(world: World, seat: Seat, rank: int) -> bool:
    return any(not other.left and other.process is not seat.process for other in world.claims.get(rank, ()))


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
    if _in_python_store(seat) and (rank in world.claims or size != world.size):
        return False  # another store of that name explains it as well as a mistake does
    if rank in world.claims:
        full = len(world.claims) >= world.size and all(other.ready for other in world.seats)
        return not full and not world.claims[rank][0].left
    if not all(seats[0].left for seats in world.claims.values()):
        return size == world.size or len(world.claims) < world.size
    return size == world.size and all(other.ready for other in world.seats)
