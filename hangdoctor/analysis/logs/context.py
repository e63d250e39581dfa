"""What a check of logs looks at: all the events of one attempt of one job, indexed by their kind."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from hangdoctor.analysis.knowledge import stack_patterns
from hangdoctor.model.diagnosis import MOST_CALLS, Certainty, Citation, Finding, GroupRef, Kind, Label, Place
from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.grouping import group_by
from hangdoctor.model.log_events import (
    CallTraced,
    Communicator,
    GroupProgress,
    KnownMessage,
    LogEvent,
    MessageKind,
    RasReport,
    StacksDumped,
    TimedOut,
)
from hangdoctor.model.ops import COLLECTIVES

DEFAULT_GROUP = "0"
MOST_RANKS = 1 << 20
MOST_CITATIONS = 4
# A rank that prints one of these was waiting for another.
SYMPTOMS = (
    MessageKind.ABORTING,
    MessageKind.BARRIER_MISSED,
    MessageKind.BARRIER_REACHED,
    MessageKind.ID_AWAITED,
    MessageKind.MESH_FAILED,
    MessageKind.PEER_LOST,
    MessageKind.REMOTE_ERROR,
    MessageKind.STORE_BARRIER_FAILED,
    MessageKind.STORE_KEY_AWAITED,
)
GROUP_RANKS = "the log counts ranks within the group; they are global ranks if it is the default group"
_S = TypeVar("_S", bound=LogEvent)


@dataclass(frozen=True, slots=True)
class TimedOutCall:
    """A call that timed out, with what the lines around it add."""

    event: TimedOut
    op: str | None
    role: str | None = None

    @property
    def text(self) -> str:
        numel = self.event.numel_in if self.op in COLLECTIVES - {"barrier"} else None
        return f"{self.op or 'a call'}{'' if numel is None else f' of {numel} elements'}"

    def group_text(self, unnamed: str = "its group") -> str:
        return unnamed if self.event.group is None else group_name(self.event.group, self.role)


class LogContext:
    def __init__(self, events: Sequence[LogEvent], expect_ranks: int | None = None) -> None:
        self.events = events
        self._expect_ranks = expect_ranks
        self._kinds: dict[object, list[Any]] = group_by(events, _kind_of)

    def events_of(self, kind: type[_S]) -> list[_S]:
        return self._kinds.get(kind, [])

    def messages(self, *message_kinds: MessageKind) -> list[KnownMessage]:
        return [each for message_kind in message_kinds for each in self._kinds.get(message_kind, [])]

    @cached_property
    def ranks(self) -> frozenset[int]:
        return frozenset(ranks_in(self.events))

    @cached_property
    def symptoms(self) -> list[LogEvent]:
        failures = [event for event in self.events_of(GroupProgress) if event.seq is not None]
        return [*self.events_of(TimedOut), *failures, *self.messages(*SYMPTOMS)]

    @cached_property
    def victims(self) -> frozenset[int]:
        return frozenset(ranks_in(self.symptoms))

    @cached_property
    def size(self) -> int | None:
        """The world's size, if the evidence states one that holds every rank in it."""
        sizes = [self._expect_ranks, *(int(each.values[0]) for each in self.messages(MessageKind.WORLD_SIZE))]
        barriers = self.messages(MessageKind.STORE_BARRIER_WAITING, MessageKind.STORE_BARRIER_FAILED)
        sizes += [int(each.values[2]) for each in barriers]
        sizes += [comm.size for comm in self.events_of(Communicator)] + [
            report.size for report in self.events_of(RasReport)
        ]
        sizes += [dump.world_size for dump in self.events_of(StacksDumped)]
        sizes += [group_size(event) for event in self.events_of(TimedOut)]
        sizes += [dump.size for dump in self.events_of(DumpSummary)]
        size = max((size for size in sizes if size and size <= MOST_RANKS), default=0)
        return size if size > max(self.ranks, default=0) else None

    @cached_property
    def timed_out_calls(self) -> list[TimedOutCall]:
        """Each call that timed out once, however often it was echoed."""
        failures = {(_printer(event), event.seq): event for event in self.events_of(GroupProgress) if event.group}
        traces = {
            _printer(event): event.stack for event in reversed(self.events_of(CallTraced)) if event.rank is not None
        }
        merged: dict[Hashable, TimedOut] = {}
        for event in self.events_of(TimedOut):
            anonymous = event.rank is None and event.group_rank is None
            key = event.at if anonymous else _printer(event), event.seq, event.op
            first = merged.setdefault(key, event)
            if (event.group and not first.group) or (event.stack and not first.stack):
                merged[key] = replace(first, group=first.group or event.group, stack=first.stack or event.stack)
        waits = []
        for event in merged.values():
            failure = failures.get((_printer(event), event.seq))
            if failure and event.seq is not None:
                event = replace(event, group=failure.group, group_rank=failure.group_rank)
            stack = traces.pop(_printer(event), None) or event.stack
            call = stack_patterns.call_in(stack)
            unnamed = event.op is None or (call, event.numel_in) == ("barrier", 1)  # NCCL prints it as an all-reduce
            op = stack_patterns.family(call) if call and unnamed else event.op
            waits.append(TimedOutCall(replace(event, stack=stack), op, failure.role if failure else None))
        return waits

    def finding(
        self,
        kind: Kind,
        message: str,
        help: str,
        *,
        on: Iterable[LogEvent | Citation],
        proven: bool = False,
        **fields: Any,
    ) -> Finding:
        """Fills in what every finding takes from the logs: places, who waits, and the lines that it rests on."""
        culprits = tuple(sorted(set(fields.pop("culprits", ()))))
        waiting = set(fields.pop("waiting", self.victims)) - set(culprits)
        cited = dict.fromkeys(event.citation if isinstance(event, LogEvent) else event for event in on)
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
        for event in self.events:
            if event.rank is not None and (place := places.get(event.rank)):
                gpu = event.bus_id if isinstance(event, Communicator) else None
                places[event.rank] = Place(
                    event.rank, place.host or event.host, place.pid or event.pid, place.gpu or gpu
                )
        return tuple(places.values())

    def wait_labels(self, waits: Iterable[TimedOutCall] | None = None) -> list[Label]:
        """Waits, with equal ones merged and the rarest first."""
        waits = self.timed_out_calls if waits is None else waits
        alike = group_by(waits, lambda wait: (wait.text, wait.event.group, wait.event.seq, wait.event.stack))
        labels = [
            Label(
                ranks=ranks_in(wait.event for wait in same),
                text=same[0].text,
                op=same[0].op,
                group=GroupRef(same[0].event.group, None, same[0].role) if same[0].event.group else None,
                index=same[0].event.seq,
                stack=same[0].event.stack,
            )
            for same in alike.values()
        ]
        return sorted(labels, key=lambda label: len(label.ranks))


def _kind_of(event: LogEvent) -> object:
    return event.message_kind if isinstance(event, KnownMessage) else type(event)


def ranks_in(events: Iterable[LogEvent]) -> tuple[int, ...]:
    """Those that are known, in order."""
    return tuple(sorted({event.rank for event in events if event.rank is not None}))


def _printer(event: LogEvent) -> Hashable:
    """Tells the process that printed it from the others."""
    return event.rank if event.rank is not None else (event.file, event.process, getattr(event, "group_rank", None))


def group_size(event: TimedOut) -> int | None:
    """An all-gather's output and a reduce-scatter's input hold one part for each member."""
    whole, part = {
        "all_gather": (event.numel_out, event.numel_in),
        "reduce_scatter": (event.numel_in, event.numel_out),
    }.get(event.op or "", (None, None))
    return whole // part if whole and part and whole > part and whole % part == 0 else None


def numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(","))


def first_in_each_file(events: Iterable[LogEvent]) -> dict[str, int]:
    """By file, the `at` of the earliest of those events."""
    return {event.file: event.at for event in sorted(events, key=lambda event: -event.at)}


def group_name(name: str, role: str | None) -> str:
    return "the default group" if name == DEFAULT_GROUP else f"group {name}" + (f" ({role})" if role else "")
