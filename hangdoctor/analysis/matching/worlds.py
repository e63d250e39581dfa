"""Worlds, their groups, and each process's part in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from hangdoctor.analysis.knowledge import backends
from hangdoctor.analysis.knowledge.backends import Rules
from hangdoctor.analysis.matching.process import Process
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import GroupRef, WorldId
from hangdoctor.settings import Judging


@dataclass(eq=False, slots=True)
class World:
    id: WorldId
    size: int
    store: str | None
    claims: dict[int, list[Membership]] = field(default_factory=dict)  # more than one for a rank is a fault
    groups: dict[tuple[object, ...], Group] = field(default_factory=dict)
    ranks: dict[Process, int] = field(default_factory=dict)
    attempts: dict[str | None, int] = field(default_factory=dict)  # by host
    fingerprint: str | None = None  # as `GroupOpened` has it
    has_lookalike: bool = False  # its Python store cannot be told from another world's by its name

    def process(self, rank: int | None) -> Process | None:
        memberships = None if rank is None else self.claims.get(rank)
        return memberships[0].process if memberships else None

    @property
    def memberships(self) -> list[Membership]:
        return [membership for rank in sorted(self.claims) for membership in self.claims[rank]]

    @property
    def is_unsure(self) -> bool:
        """Whether some of its processes may really belong to another world."""
        if not self.has_lookalike:
            return False
        fingerprints = {membership.opened and membership.opened.fingerprint for membership in self.memberships}
        return self.fingerprint is None or fingerprints != {self.fingerprint}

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
    memberships: dict[int, Membership] = field(default_factory=dict)  # of the members that have entered its creation

    def global_rank(self, group_rank: int | None) -> int | None:
        return self.members[group_rank] if group_rank is not None and 0 <= group_rank < len(self.members) else None

    @property
    def ref(self) -> GroupRef:
        return GroupRef(self.name, listed(self.members), self.role)


@dataclass(eq=False, slots=True)
class Membership:
    """One process's part in the making and the life of a group, as a member or not."""

    process: Process
    opening: facts.GroupOpening
    judging: Judging
    home: Membership | None = None  # its seat in the world, unless it is that one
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
