"""What a check of logs looks at: all the events of one attempt of one job, indexed by their kind."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from hangdoctor.analysis.knowledge import stack_patterns
from hangdoctor.analysis.logs import echoes
from hangdoctor.analysis.logs.launched import LaunchedNode, launched_nodes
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
    TextRead,
    TimedOut,
)
from hangdoctor.model.ops import COLLECTIVES

DEFAULT_GROUP = "0"
MOST_RANKS = 1 << 20
MOST_CITATIONS = 4
_MOST_WAIT_LABELS = 5  # a finding adds up to three of its own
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
    caveat: str = ""  # where its rank is a guess

    @property
    def text(self) -> str:
        numel = self.event.numel_in if self.op in COLLECTIVES - {"barrier"} else None
        return f"{self.op or 'a call'}{'' if numel is None else f' of {numel} element' + 's' * (numel != 1)}"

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
    def _printed_ranks(self) -> frozenset[int]:
        return frozenset(ranks_in(self.events))

    @cached_property
    def ranks(self) -> frozenset[int]:
        return self._printed_ranks | self.victims

    @cached_property
    def prefixed_ranks(self) -> frozenset[int]:
        """Those before any line that was read, also an ordinary one."""
        return frozenset(rank for read in self.events_of(TextRead) for rank in read.prefixed_ranks)

    @cached_property
    def last_lines(self) -> dict[str, int]:
        """By file."""
        return {read.file: read.line or 0 for read in self.events_of(TextRead)}

    @cached_property
    def nodes(self) -> list[LaunchedNode]:
        return launched_nodes(self.events)

    @cached_property
    def symptoms(self) -> list[LogEvent]:
        failures = [event for event in self.events_of(GroupProgress) if event.seq is not None]
        return [*self.events_of(TimedOut), *failures, *self.messages(*SYMPTOMS)]

    @cached_property
    def victims(self) -> frozenset[int]:
        return frozenset(ranks_in((*self.symptoms, *(wait.event for wait in self.timed_out_calls))))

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
        return size if size > max(self._printed_ranks, default=0) else None

    @cached_property
    def timed_out_calls(self) -> list[TimedOutCall]:
        """Each call that timed out once, however often it was echoed."""
        counters = self.events_of(GroupProgress)
        roles = {event.group: event.role for event in counters if event.role}
        traces = {event.rank: event.stack for event in reversed(self.events_of(CallTraced)) if event.rank is not None}
        dumps = {dump.rank: dump for dump in self.events_of(DumpSummary) if dump.rank is not None}
        printed = echoes.with_groups(echoes.without_echoes(self.events_of(TimedOut)), counters)
        least_size = max([self.size or 0, *(rank + 1 for rank in self._printed_ranks)])
        least_size = max([least_size, *(node.least_size for node in self.nodes)])
        of_the_world = echoes.are_of_the_world(printed, least_size)
        guessed = {event.group_rank for event in printed if event.rank is None and event.group != DEFAULT_GROUP}
        ranked = [
            replace(event, rank=event.group_rank)
            if event.rank is None and (of_the_world or event.group == DEFAULT_GROUP)
            else event
            for event in printed
        ]
        waits = []
        for event in echoes.without_echoes(ranked):
            if event.op is None and event.rank in dumps:
                event = _with_dumped_call(event, dumps[event.rank])
            stack = (event.rank is not None and traces.pop(event.rank, None)) or event.stack
            call = stack_patterns.call_in(stack)
            unnamed = event.op is None or (call, event.numel_in) == ("barrier", 1)  # NCCL prints it as an all-reduce
            op = stack_patterns.family(call) if call and unnamed else event.op
            caveat = GROUP_RANKS if of_the_world and event.rank in guessed else ""
            waits.append(TimedOutCall(replace(event, stack=stack), op, roles.get(event.group), caveat))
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
        citations = dict.fromkeys(event.citation if isinstance(event, LogEvent) else event for event in on)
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
            citations=tuple(citations)[:MOST_CITATIONS],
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
        """Waits, with equal ones merged and the rarest first. Those of the whole job are made to fit a finding."""
        if waits is None:
            return _few(_across_groups(self.wait_labels(self.timed_out_calls)))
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
        return sorted(labels, key=lambda label: (len(label.ranks), label.index or 0))


def _across_groups(labels: list[Label]) -> list[Label]:
    """Where there are too many, one label holds the same call in all groups of a role."""
    if len(labels) <= _MOST_WAIT_LABELS:
        return labels
    alike = group_by(
        labels,
        lambda label: (label.text, label.index, label.stack, label.group and (label.group.role or label.group.name)),
    )
    merged = [
        replace(
            first,
            ranks=tuple(sorted({rank for label in (first, *rest) for rank in label.ranks})),
            text=f"{first.text}, in each of {len(rest) + 1} such groups",
            group=first.group and replace(first.group, name=None),
        )
        if rest
        else first
        for first, *rest in alike.values()
    ]
    return sorted(merged, key=lambda label: len(label.ranks))


def _few(labels: list[Label]) -> list[Label]:
    """The rarest and the most common stay as they are, and one label holds all the others."""
    if len(labels) <= _MOST_WAIT_LABELS:
        return labels
    rarest, rest = labels[: _MOST_WAIT_LABELS - 2], labels[_MOST_WAIT_LABELS - 2 : -1]
    ranks = tuple(sorted({rank for label in rest for rank in label.ranks}))
    ops = ", ".join(sorted({label.op for label in rest if label.op})[:4])
    text = f"{len(rest)} other calls" + f": {ops}" * bool(ops)
    return [*rarest, Label(ranks, text), labels[-1]]


def _kind_of(event: LogEvent) -> object:
    return event.message_kind if isinstance(event, KnownMessage) else type(event)


def ranks_in(events: Iterable[LogEvent]) -> tuple[int, ...]:
    """Those that are known, in order."""
    return tuple(sorted({event.rank for event in events if event.rank is not None}))


def _with_dumped_call(event: TimedOut, dump: DumpSummary) -> TimedOut:
    """NCCL2's timeout names only the group. The call is the oldest of that group that the rank has not finished."""
    call = next((call for call in dump.calls if call.finished is False and call.group == event.group), None)
    return replace(event, op=call.op, seq=call.seq, stack=event.stack or call.stack) if call else event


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


def cited(event: LogEvent) -> str:
    return f"({event.file}:{event.line})" if event.line else f"({event.file})"


def group_name(name: str, role: str | None) -> str:
    return "the default group" if name == DEFAULT_GROUP else f"group {name}" + (f" ({role})" if role else "")
