"""Worlds, their groups, the processes in them, and their calls. Each of these refers to the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from msgspec import structs

from hangdoctor.analysis.knowledge import backends
from hangdoctor.analysis.knowledge.backends import BackendRules
from hangdoctor.analysis.matching.history import State, is_waited
from hangdoctor.analysis.matching.process import ProcessLog
from hangdoctor.model import creations, facts
from hangdoctor.model.diagnosis import GroupRef, WorldId
from hangdoctor.model.evidence import CallFlag, Site, Table
from hangdoctor.model.ops import Signature
from hangdoctor.model.stacks import Stack
from hangdoctor.settings import Judging

_BATCHED, _REJECTED = CallFlag.BATCHED.value, State.REJECTED.value  # plain integers are many times as fast


@dataclass(eq=False, slots=True)
class World:
    """The ranks that met in one `init_process_group`."""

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
    def missing(self) -> list[int]:
        """The ranks that no recorded process has claimed."""
        return [rank for rank in range(self.size) if rank not in self.claims]

    @property
    def is_ambiguous(self) -> bool:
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
        return "fake" not in names and "threaded" not in names and not self.is_inherited

    @property
    def is_inherited(self) -> bool:
        """Whether it is only the copy of a Gloo group in forked processes, where nothing serves it."""
        first = next(iter(self.claims.values()))[0]
        return first.opening.inherited is not None and first.rules("cpu") is backends.GLOO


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
    def is_filled(self) -> bool:
        """Whether every member is known to have entered its creation."""
        return len(self.memberships) >= len(self.members)

    @property
    def ref(self) -> GroupRef:
        return GroupRef(self.name, listed(self.members), self.role)


@dataclass(eq=False, slots=True)
class Membership:
    """One process's part in the making and the life of a group, as a member or not."""

    process: Process
    opening: facts.GroupOpening
    judging: Judging
    world_membership: Membership | None = None  # of the default group; None if it is that one
    world: World | None = None
    rank: int = -1
    ranks: tuple[int, ...] | None = None
    name: str | None = None
    group: Group | None = None  # None for a non-member, and until it is named
    group_rank: int = -1
    opened: facts.GroupOpened | None = None
    closing: facts.GroupClosing | None = None
    closed: bool = False
    names: Counter[tuple[object, ...]] = field(default_factory=Counter)  # for a world: the groups made in it
    _rules: dict[str | None, BackendRules] = field(default_factory=dict)
    _recorded_rules: dict[str | None, BackendRules] = field(default_factory=dict)

    @property
    def members(self) -> Sequence[int]:
        return self.ranks if self.ranks is not None else range(self.world.size if self.world else 0)

    @property
    def stack(self) -> Stack | None:
        return self.opening.stack

    @property
    def ready(self) -> bool:
        return self.opened is not None and self.opened.error is None

    @property
    def failed(self) -> bool:
        return self.opened is not None and not self.ready

    @property
    def is_over(self) -> bool:
        return self.failed or self.closing is not None or self.process.gone or self.process.exiting is not None

    @property
    def has_device_id(self) -> bool:
        """Whether the group is tied to one device, so that its communicator is made at once."""
        return self.opening.device_id is not None or bool(self.opened and self.opened.bound)

    @property
    def closed_in_error(self) -> bool:
        return bool(self.closing and self.closing.stack and self.closing.stack.handling)

    @property
    def stays_gloo(self) -> bool:
        """A rehearsed job has the backends that it will have on the cluster, even in its default group."""
        asked_for_gloo = self.world_membership is not None and backends.by_name(self.opening.backend) is backends.GLOO
        return (asked_for_gloo or self.process.is_rehearsed) and not self.judging.as_all_groups

    def rules(self, device_type: str | None) -> BackendRules:
        """Those by which it is judged."""
        if device_type not in self._rules or self.opened is None:
            self._rules[device_type] = self._choose(device_type)
        return self._rules[device_type]

    def recorded_rules(self, device_type: str | None) -> BackendRules:
        """Those of the backend on which it ran, whatever `--as nccl` asks for."""
        if device_type not in self._recorded_rules or self.opened is None:
            in_world = self.world_membership or self
            self._recorded_rules[device_type] = backends.recorded(
                *self._backend(device_type),
                self.process.started,
                bound=self.has_device_id or in_world.has_device_id,
                world=in_world is self,
            )
        return self._recorded_rules[device_type]

    def take_opened(self, fact: facts.GroupOpened) -> None:
        self.opened = fact
        self._rules.clear()
        self._recorded_rules.clear()

    def _choose(self, device_type: str | None) -> BackendRules:
        in_world, started, judging = self.world_membership or self, self.process.started, self.judging
        rules = self.recorded_rules(device_type)
        if judging.as_nccl and rules is backends.GLOO and not self.stays_gloo:
            version = backends.release(judging.as_torch or (started and started.torch) or None)
            bound = self.has_device_id or in_world.has_device_id or judging.as_device_id
            rules = backends.profile(version, bound=bound, world=in_world is self)
            rules = replace(rules, cpu_tensors=True, shares_gpus=True)
        elif started and self.process.is_rehearsed and (judging.as_torch or judging.as_device_id):
            name, cls = self._backend(device_type)
            if judging.as_torch:  # which class serves that name depends on the release
                cls, started = None, structs.replace(started, torch=judging.as_torch)
            bound = judging.as_device_id or any(each.opening.device_id is not None for each in (self, in_world))
            rules = backends.recorded(name, cls, started, bound=bound, world=in_world is self)
        return rules if in_world is self or in_world.rules("cuda").non_members_split else backends.without_splits(rules)

    def _backend(self, device_type: str | None) -> tuple[str, str | None]:
        """Its name and its class."""
        listed = list(self.opened.backends if self.opened and self.opened.backends else self._asked_for())
        return next((each for each in listed if each[0] == device_type), listed[-1])[1:]

    def _asked_for(self) -> Sequence[tuple[str, str, str | None]]:
        """Until it is open, its backend is the one that was asked for, or else the world's."""
        in_world = self.world_membership
        if self.opening.backend is None and in_world and in_world.opened and in_world.opened.backends:
            return in_world.opened.backends
        asked = (self.opening.backend or (in_world and in_world.opening.backend) or "").lower()
        return [(part.partition(":")[0], part.rpartition(":")[2], None) for part in asked.split(",")]


@dataclass(eq=False, slots=True)
class NonMemberRun:
    """Groups that a process has made one after another without being in them. A large job has too many to list."""

    fact: facts.NonMemberCreations
    world_membership: Membership

    @property
    def is_local(self) -> bool:
        """Whether they were synchronised locally, so that the calls did nothing."""
        return self.fact.patterns[0][1].local_sync

    def membership(self, number: int) -> Membership:
        return self._finished(creations.opening(self.fact, number), creations.name_of(self.fact, number))

    def examples(self) -> list[tuple[Membership, int]]:
        """One for each pattern, with its count. It is right in all but its members and its name."""
        return [(self._finished(opening, None), count) for _, opening, count in self.fact.patterns]

    def _finished(self, opening: facts.GroupOpening, name: str | None) -> Membership:
        in_world = self.world_membership
        opened = facts.GroupOpened(process=opening.process, at=opening.at, group=opening.group)
        return Membership(
            in_world.process,
            opening,
            in_world.judging,
            in_world,
            in_world.world,
            in_world.rank,
            opening.ranks,
            name,
            opened=opened,
        )


class Process(ProcessLog):
    """A recorded process, with the groups that it has made, through which its calls can be understood."""

    def __init__(self, name: str, *, keeps_all: bool = False) -> None:
        super().__init__(name, keeps_all=keeps_all)
        self.memberships: dict[int, Membership] = {}  # by the process's own number for the group
        self.non_member_runs: list[NonMemberRun] = []

    @property
    def world_memberships(self) -> list[Membership]:
        """Its memberships of worlds, oldest first."""
        return [each for each in self.memberships.values() if each.world_membership is None]

    @property
    def utc_offset_s(self) -> int | None:
        return self.started.utc_offset_s if self.started else None

    @property
    def active_ns(self) -> int:
        """When it last began or ended a call or the making of a group, by its host's clock."""
        made = (fact.time_ns for each in self.memberships.values() for fact in (each.opening, each.opened) if fact)
        return max([self.history.newest_ns, *made, *(run.fact.time_ns for run in self.non_member_runs)])

    @property
    def has_queued_backend(self) -> bool:
        opened = (each for each in self.memberships.values() if each.group)
        return any(each.rules("cuda").queued or each.rules("cpu").queued for each in opened)

    def call(self, call: int) -> Call | None:
        row = self.history.row(call)
        return None if row is None else self.call_at(row)

    def call_at(self, row: int) -> Call | None:
        """None for a call on a group that is not known."""
        return self._call(*self.history.values(row))

    def calls(self, rows: Table | range) -> list[Call]:
        calls = (self._call(*values) for values in self.history.rows(np.asarray(rows, np.int64)))
        return [call for call in calls if call and not call.state & _REJECTED]

    def _call(self, site: Site, call: int, *values: int) -> Call | None:
        membership = self.memberships.get(site.signature.group)
        return None if membership is None or membership.group is None else Call(self, membership, call, site, *values)

    def calls_before(self, at: int, count: int, thread: int | None = None) -> list[Call]:
        """The last few calls below that id, oldest first."""
        end = int(np.searchsorted(self.history["id"], at))
        if thread is None:
            return self.calls(range(max(0, end - count), end))
        return self.calls(np.flatnonzero(self.history["thread"][:end] == thread)[-count:])

    def last_calls(self, count: int, thread: int | None = None) -> list[Call]:
        return self.calls_before(self.last_id + 1, count, thread)


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """One rank's call. Calls are stored as columns, and one of these is built only to look at a particular call."""

    process: Process
    membership: Membership
    id: int
    site: Site
    index: int
    thread: int
    flags: int
    entered_ns: int
    state: int
    sequence: int
    fifo_index: int
    wait_id: int
    wait_thread: int

    @property
    def signature(self) -> Signature:
        return self.site.signature

    @property
    def stack(self) -> Stack | None:
        return self.site.stack

    @property
    def rank(self) -> int:
        return self.membership.rank

    @property
    def group(self) -> Group:
        assert self.membership.group is not None
        return self.membership.group

    @property
    def rules(self) -> BackendRules:
        return self.membership.rules(self.signature.device_type)

    @property
    def peer(self) -> int | None:
        """As a global rank."""
        return self.group.global_rank(self.signature.peer)

    @property
    def batched(self) -> bool:
        return bool(self.flags & _BATCHED)

    @property
    def returned(self) -> bool:
        """Whether the host is back from the operator, and from the end of the batch that this call closes."""
        ending = self.state & State.ENDING_BATCH and not self.state & State.ENDED_BATCH
        return bool(self.state & State.RETURNED) and not ending

    @property
    def waited(self) -> bool:
        return bool(is_waited(self.state))

    @property
    def wait_is_unobservable(self) -> bool:
        """Whether its handle is with torch's C++ or behind a future, where a wait leaves no mark."""
        return bool(self.flags & CallFlag.INTERNAL or self.state & State.FUTURE_TAKEN)

    @property
    def is_awaited(self) -> bool:
        """Whether a thread or a stream waits for it. One that was only posted ahead holds nobody up."""
        if self.signature.is_async is False or self.flags & CallFlag.INTERNAL or not self.process.observes("waits"):
            return True
        return bool(self.state & (State.WAITING | State.FUTURE_TAKEN)) or not self.returned


def listed(members: Sequence[int]) -> tuple[int, ...]:
    """All ranks of a large world share one tuple."""
    return _whole(members) if isinstance(members, range) else tuple(members)


@lru_cache(maxsize=8)
def _whole(members: range) -> tuple[int, ...]:
    return tuple(members)
