"""Sorts processes into worlds by their store, and their groups into groups by name and members."""

from __future__ import annotations

import itertools
from collections import defaultdict

from hangdoctor.analysis.matching.worlds import Group, Membership, NonMemberRun, Process, World, listed
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import WorldId
from hangdoctor.settings import Judging


class WorldRegistry:
    def __init__(self, judging: Judging) -> None:
        self.judging = judging
        self.worlds: list[World] = []
        self._by_store: dict[str | None, list[World]] = defaultdict(list)
        self._hosted: dict[str | None, list[World]] = {}  # by the other names of their store's host

    def take(self, process: Process, fact: facts.Fact) -> None:
        if isinstance(fact, facts.GroupOpening):
            self._opening(process, fact)
            return
        if isinstance(fact, facts.NonMemberCreations):
            if (in_world := process.memberships.get(fact.patterns[0][1].world or 0)) and in_world.world:
                process.non_member_runs.append(NonMemberRun(fact, in_world))
            return
        membership = process.memberships.get(getattr(fact, "group", -1))
        if membership is None:
            return
        if isinstance(fact, facts.GroupNamed):
            self._named(membership, fact)
        elif isinstance(fact, facts.GroupOpened):
            membership.take_opened(fact)
            if fact.fingerprint is not None and membership.world is not None:
                self._sort_by_fingerprint(membership, fact.fingerprint)
            if membership.ready and membership.group is None and membership.world_membership is None:
                self._place(membership)
        elif isinstance(fact, facts.GroupClosing):
            membership.closing = fact
        elif isinstance(fact, facts.GroupClosed):
            membership.closed = True

    def _opening(self, process: Process, fact: facts.GroupOpening) -> None:
        membership = Membership(process, fact, self.judging, ranks=fact.ranks)
        if fact.world is None:
            self._forget_failed_tries(process)
            self._claim(membership, fact.rank, fact.size)
        elif (in_world := process.memberships.get(fact.world)) and in_world.world:
            membership.world_membership, membership.world, membership.rank = in_world, in_world.world, in_world.rank
        else:
            return
        process.memberships[fact.group] = membership

    def _named(self, membership: Membership, fact: facts.GroupNamed) -> None:
        if membership.group is not None:
            return
        membership.name = fact.name
        if membership.world_membership is not None:
            membership.ranks = fact.ranks if fact.ranks is not None else membership.ranks
        elif membership.world is None:
            self._claim(membership, fact.rank, fact.size)
        self._place(membership)

    def _place(self, membership: Membership) -> None:
        world = membership.world
        if world is None or membership.rank not in membership.members:
            return
        key: tuple[object, ...] = ()
        if membership.world_membership is not None:
            whole = membership.ranks is None or membership.ranks == listed(range(world.size))
            named = (membership.name, None if whole else membership.ranks)
            membership.world_membership.names[named] += 1  # a hashed name comes back once its group has been destroyed
            key = (*named, membership.world_membership.names[named])
        if key not in world.groups:
            role = None if membership.opening.role in ("undefined", "default_pg") else membership.opening.role
            is_default = membership.world_membership is None
            world.groups[key] = Group(world, membership.name, membership.members, is_default, role)
        membership.group, membership.group_rank = world.groups[key], membership.members.index(membership.rank)
        membership.group.memberships.setdefault(membership.rank, membership)

    def _claim(self, membership: Membership, rank: int | None, size: int | None) -> None:
        if rank is None or size is None or not 0 <= rank < size:
            return
        candidates = self._candidates(membership)
        world = next((world for world in candidates if _has_room(world, membership, rank, size)), None)
        lookalikes = candidates if _in_python_store(membership) else []
        rivals = [each for each in lookalikes if _is_held_by_another(each, membership, rank)]
        self._join(world or self._new_world(membership, size), membership, rank)
        if rivals or _may_be_one_of_several(membership, size):
            for each in filter(None, (membership.world, *rivals)):
                each.has_lookalike = True

    def _candidates(self, membership: Membership) -> list[World]:
        store = membership.opening.store
        elsewhere = [world for key in _aliases(membership) for world in self._by_store.get(key, ())]
        worlds = (*self._by_store[store], *self._hosted.get(store, ()), *elsewhere)
        return [world for world in worlds if _is_same_attempt(world, membership, _attempt(membership))]

    def _new_world(self, membership: Membership, size: int) -> World:
        world = World(self._next_id(_attempt(membership)), size, membership.opening.store)
        self.worlds.append(world)
        self._by_store[membership.opening.store].append(world)
        for key in _aliases(membership):
            self._hosted.setdefault(key, []).append(world)
        return world

    def _join(self, world: World, membership: Membership, rank: int) -> None:
        if world.id.attempt < _attempt(membership):
            world.id = self._next_id(_attempt(membership))
        world.claims.setdefault(rank, []).append(membership)
        world.ranks.setdefault(membership.process, rank)
        world.attempts.setdefault(membership.process.host, _attempt(membership))
        membership.world, membership.rank = world, rank

    def _withdraw(self, membership: Membership) -> None:
        """Only for a membership of a world, before it has made any call. A world that is left empty goes too."""
        world = membership.world
        if world is None:
            return
        world.claims[membership.rank].remove(membership)
        if not world.claims[membership.rank]:
            del world.claims[membership.rank]
        world.ranks.pop(membership.process, None)
        if membership.group is not None and membership.group.memberships.get(membership.rank) is membership:
            del membership.group.memberships[membership.rank]
        membership.world = membership.group = None
        if not world.claims:
            for worlds in (self.worlds, *self._by_store.values(), *self._hosted.values()):
                worlds[:] = [each for each in worlds if each is not world]
            for each in self.worlds:  # as if it had never been counted
                if each.id.attempt == world.id.attempt and each.id.index > world.id.index:
                    each.id = WorldId(each.id.attempt, each.id.index - 1)

    def _forget_failed_tries(self, process: Process) -> None:
        """A process that tries again may meet the peers that still wait from before, so its failure is no world."""
        for number, membership in list(process.memberships.items()):
            if membership.world_membership is not None or not membership.failed:
                continue
            peers = membership.world.memberships if membership.world else []
            if not any(_has_met(peer, membership) for peer in peers):
                self._withdraw(membership)
                del process.memberships[number]

    def _sort_by_fingerprint(self, membership: Membership, fingerprint: str) -> None:
        """Until now, processes in Python stores of one name were put together as they came."""
        assert membership.world is not None
        guessed, rank, size = membership.world, membership.rank, membership.opening.size or membership.world.size
        known = next((world for world in self._candidates(membership) if world.fingerprint == fingerprint), None)
        if known is guessed or (known is None and guessed.fingerprint is None):
            guessed.fingerprint = fingerprint
            return
        displaced = list(known.claims.get(rank, ())) if known else []
        if any(other.ready for other in displaced):
            guessed.has_lookalike = True
            return
        self._withdraw(membership)
        world = known or self._new_world(membership, size)
        world.fingerprint, world.has_lookalike, guessed.has_lookalike = fingerprint, True, True
        self._join(world, membership, rank)
        for other in displaced:
            self._withdraw(other)
            self._claim(other, rank, other.opening.size or size)
            if other.name is not None:
                self._place(other)

    def _next_id(self, attempt: int) -> WorldId:
        taken = {world.id.index for world in self.worlds if world.id.attempt == attempt}
        return WorldId(attempt, next(index for index in itertools.count() if index not in taken))


def _attempt(membership: Membership) -> int:
    return membership.process.started.attempt if membership.process.started else 0


def _in_python_store(membership: Membership) -> bool:
    """Recordings of the first release say so only in the store's name."""
    return membership.opening.python_store or (membership.opening.store or "").startswith("class:")


def _may_be_one_of_several(membership: Membership, size: int) -> bool:
    """Whether the launcher has started more processes than this world takes, and no prefix names its Python store."""
    more = (membership.process.env_int("WORLD_SIZE") or 0) > size
    return more and _in_python_store(membership) and "/" not in (membership.opening.store or "")


def _has_met(peer: Membership, failed: Membership) -> bool:
    """torch names each try anew, and ranks meet in the store only under the same name."""
    return peer.ready and peer.rules("cpu").creation_waits and peer.name == failed.name


def _is_held_by_another(world: World, membership: Membership, rank: int) -> bool:
    return any(not other.is_over and other.process is not membership.process for other in world.claims.get(rank, ()))


def _is_same_attempt(world: World, membership: Membership, attempt: int) -> bool:
    """torchrun counts a restart only on the node where a rank has failed, so hosts may differ on the number."""
    host = membership.process.host
    if attempt in (world.id.attempt, world.attempts.get(host)):
        return True
    return host not in world.attempts and not any(claims[0].is_over for claims in world.claims.values())


def _aliases(membership: Membership) -> list[str]:
    """What other nodes may call a store that this process finds on its own host, as at `localhost`."""
    started, store = membership.process.started, membership.opening.store or ""
    host = (started.host or "").lower() if started else ""
    if started is None or not store.startswith(f"tcp:{host}:"):
        return []
    names = {*started.addresses, host.partition(".")[0]} - {host}
    return [store.replace(f"tcp:{host}:", f"tcp:{name}:", 1) for name in sorted(names)]


def _has_room(world: World, membership: Membership, rank: int, size: int) -> bool:
    """Whether a process that comes to this world's store means this world, and not its successor."""
    if membership.process in world.ranks:
        return False
    if _in_python_store(membership) and (rank in world.claims or size != world.size):
        return False  # another store of that name explains it as well as a mistake does
    if rank in world.claims:
        full = len(world.claims) >= world.size and all(other.ready for other in world.memberships)
        return not full and not world.claims[rank][0].is_over
    if not all(memberships[0].is_over for memberships in world.claims.values()):
        return size == world.size or len(world.claims) < world.size
    return size == world.size and all(other.ready or _may_try_again(other) for other in world.memberships)


def _may_try_again(membership: Membership) -> bool:
    process = membership.process
    return membership.failed and not (process.gone or process.exiting or process.crash)
