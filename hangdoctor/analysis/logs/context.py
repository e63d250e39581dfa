"""All that the text of one attempt states, indexed for the checks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from hangdoctor.analysis.knowledge import stack_patterns
from hangdoctor.model.diagnosis import MOST_CALLS, Certainty, Citation, Finding, GroupRef, Kind, Label, Place
from hangdoctor.model.dumped import Dumped
from hangdoctor.model.log_events import (
    CallTraced,
    Communicator,
    GroupProgress,
    RasReport,
    Remark,
    Said,
    StacksDumped,
    TimedOut,
    Topic,
)
from hangdoctor.model.ops import COLLECTIVES

DEFAULT_GROUP = "0"
MOST_RANKS = 1 << 20
MOST_CITATIONS = 4
# A rank that prints one of these was waiting for another.
SYMPTOMS = (
    Topic.ABORTING,
    Topic.BARRIER_MISSED,
    Topic.BARRIER_REACHED,
    Topic.ID_AWAITED,
    Topic.MESH_FAILED,
    Topic.PEER_LOST,
    Topic.REMOTE_ERROR,
    Topic.STORE_BARRIER_FAILED,
    Topic.STORE_KEY_AWAITED,
)
GROUP_RANKS = "the log counts ranks within the group; they are global ranks if it is the default group"
_S = TypeVar("_S", bound=Said)


@dataclass(frozen=True, slots=True)
class Wait:
    """A call that timed out, with what the lines around it add."""

    said: TimedOut
    op: str | None
    role: str | None = None

    @property
    def ranks(self) -> tuple[int, ...]:
        return () if self.said.rank is None else (self.said.rank,)

    @property
    def text(self) -> str:
        numel = self.said.numel_in if self.op in COLLECTIVES - {"barrier"} else None
        return f"{self.op or 'a call'}{'' if numel is None else f' of {numel} elements'}"

    @property
    def group_text(self) -> str:
        if self.said.group in (None, DEFAULT_GROUP):
            return "the default group" if self.said.group else "its group"
        return f"group {self.said.group}" + (f" ({self.role})" if self.role else "")


class Hearing:
    def __init__(self, facts: Sequence[Said], expect_ranks: int | None = None) -> None:
        self.facts = facts
        self._expect_ranks = expect_ranks
        self._kinds: dict[object, list[Any]] = {}
        for said in facts:
            self._kinds.setdefault(said.topic if isinstance(said, Remark) else type(said), []).append(said)

    def of(self, kind: type[_S]) -> list[_S]:
        return self._kinds.get(kind, [])

    def remarks(self, *topics: Topic) -> list[Remark]:
        return [remark for topic in topics for remark in self._kinds.get(topic, [])]

    @cached_property
    def ranks(self) -> frozenset[int]:
        return frozenset(said.rank for said in self.facts if said.rank is not None)

    @cached_property
    def symptoms(self) -> list[Said]:
        failures = [said for said in self.of(GroupProgress) if said.seq is not None]
        return [*self.of(TimedOut), *failures, *self.remarks(*SYMPTOMS)]

    @cached_property
    def victims(self) -> frozenset[int]:
        return frozenset(said.rank for said in self.symptoms if said.rank is not None)

    @cached_property
    def size(self) -> int | None:
        """The world's size, if the evidence states one that holds every rank in it."""
        sizes = [self._expect_ranks, *(int(remark.values[0]) for remark in self.remarks(Topic.WORLD_SIZE))]
        sizes += [int(r.values[2]) for r in self.remarks(Topic.STORE_BARRIER_WAITING, Topic.STORE_BARRIER_FAILED)]
        sizes += [comm.size for comm in self.of(Communicator)] + [report.size for report in self.of(RasReport)]
        sizes += [dump.world_size for dump in self.of(StacksDumped)] + [group_size(said) for said in self.of(TimedOut)]
        sizes += [dump.size for dump in self.of(Dumped)]
        size = max((size for size in sizes if size and size <= MOST_RANKS), default=0)
        return size if size > max(self.ranks, default=0) else None

    @cached_property
    def waits(self) -> list[Wait]:
        """Each call that timed out once, however often it was echoed."""
        failures = {(_speaker(said), said.seq): said for said in self.of(GroupProgress) if said.group}
        traces = {_speaker(said): said.stack for said in reversed(self.of(CallTraced)) if said.rank is not None}
        merged: dict[Hashable, TimedOut] = {}
        for said in self.of(TimedOut):
            key = (
                _speaker(said) if said.rank is not None or said.group_rank is not None else said.at,
                said.seq,
                said.op,
            )
            first = merged.setdefault(key, said)
            if (said.group and not first.group) or (said.stack and not first.stack):
                merged[key] = replace(first, group=first.group or said.group, stack=first.stack or said.stack)
        waits = []
        for said in merged.values():
            failure = failures.get((_speaker(said), said.seq))
            if failure and said.seq is not None:
                said = replace(said, group=failure.group, group_rank=failure.group_rank)
            stack = traces.pop(_speaker(said), None) or said.stack
            call = stack_patterns.call_in(stack)
            op = (
                stack_patterns.family(call)
                if call and (said.op is None or (call, said.numel_in) == ("barrier", 1))
                else said.op
            )
            waits.append(Wait(replace(said, stack=stack), op, failure.role if failure else None))
        return waits

    def finding(
        self, kind: Kind, message: str, help: str, *, on: Iterable[Said | Citation], proven: bool = False, **fields: Any
    ) -> Finding:
        """Fills in what every finding takes from the hearing: places, who waits, and the lines that it rests on."""
        culprits = tuple(sorted(set(fields.pop("culprits", ()))))
        waiting = set(fields.pop("waiting", self.victims)) - set(culprits)
        cited = dict.fromkeys(said.citation if isinstance(said, Said) else said for said in on)
        fields.setdefault("places", self._places(culprits))
        return Finding(
            kind=kind,
            certainty=Certainty.PROVEN if proven else Certainty.LIKELY,
            message=message,
            help=help,
            culprits=culprits,
            waiting=tuple(sorted(waiting)),
            calls=tuple(fields.pop("calls", ()))[:MOST_CALLS],
            details=tuple(detail for detail in fields.pop("details", ()) if detail),
            citations=tuple(cited)[:MOST_CITATIONS],
            **fields,
        )

    def _places(self, ranks: Sequence[int]) -> tuple[Place, ...]:
        places = {rank: Place(rank) for rank in ranks}
        for said in self.facts:
            if said.rank is not None and (place := places.get(said.rank)):
                gpu = said.bus_id if isinstance(said, Communicator) else None
                places[said.rank] = Place(said.rank, place.host or said.host, place.pid or said.pid, place.gpu or gpu)
        return tuple(places.values())

    def wait_labels(self, waits: Iterable[Wait] | None = None) -> list[Label]:
        """Waits, with equal ones merged and the rarest first."""
        alike: dict[Hashable, list[Wait]] = {}
        for wait in self.waits if waits is None else waits:
            alike.setdefault((wait.text, wait.said.group, wait.said.seq, wait.said.stack), []).append(wait)
        labels = [
            Label(
                ranks=tuple(sorted({rank for wait in same for rank in wait.ranks})),
                text=same[0].text,
                op=same[0].op,
                group=GroupRef(same[0].said.group, None, same[0].role) if same[0].said.group else None,
                index=same[0].said.seq,
                stack=same[0].said.stack,
            )
            for same in alike.values()
        ]
        return sorted(labels, key=lambda label: len(label.ranks))


def _speaker(said: Said) -> Hashable:
    return said.rank if said.rank is not None else (said.file, said.process, getattr(said, "group_rank", None))


def group_size(said: TimedOut) -> int | None:
    """An all-gather's output and a reduce-scatter's input hold one part for each member."""
    whole, part = {
        "all_gather": (said.numel_out, said.numel_in),
        "reduce_scatter": (said.numel_in, said.numel_out),
    }.get(said.op or "", (None, None))
    return whole // part if whole and part and whole > part and whole % part == 0 else None


def minority(sides: Mapping[Any, Iterable[int]], size: int | None) -> tuple[int, ...]:
    """The ranks outside the side that holds more than half of the group, also of its ranks that were not heard."""
    groups = sorted((set(ranks) for ranks in sides.values()), key=len)
    everyone: set[int] = set().union(*groups)
    if not everyone or len(groups[-1]) * 2 <= max(size or max(everyone) + 1, len(everyone)):
        return ()
    return tuple(sorted(everyone - groups[-1]))


def numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(","))
