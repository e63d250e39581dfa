"""Threads communicate with nothing to fix their order, whether or not the race went wrong this time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hangdoctor.analysis.findings import describe, labels
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import advice
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Note
from hangdoctor.model.ranks import named


@dataclass(frozen=True, slots=True)
class Race:
    first: Call
    second: Call
    overlapped: bool

    @property
    def is_fault(self) -> bool:
        return self.overlapped or self.first.rules.queued

    @property
    def in_one_group(self) -> bool:
        return self.first.group is self.second.group


def find_cause(context: CheckContext) -> Iterator[Finding]:
    """A race explains calls that disagree in its group, and any hang of a backend that forbids it."""
    sequences = {each.sequence.number for each in context.disagreements}
    hangs = bool(context.wait_graph.cycles)
    races = [
        race for race in _races(context) if race.first.sequence in sequences or (hangs and race.first.rules.queued)
    ]
    if races:
        yield _finding(context, races)


def find(context: CheckContext) -> Iterator[Finding]:
    if races := [race for race in _races(context) if race.is_fault]:
        yield _finding(context, races)


def notes(context: CheckContext) -> Iterator[Note]:
    if race := next((race for race in _races(context) if not race.is_fault), None):
        group = describe.group_text(race.first.group)
        places = f"{describe.place(race.first.stack)} and {describe.place(race.second.stack)}"
        yield Note(f"two threads use {group} at {places}, and nothing seen fixes their order")


def _races(context: CheckContext) -> list[Race]:
    found = []
    for process in context.processes:
        for fact in process.unordered:
            first, second = process.call(fact.earlier_call), process.call(fact.call)
            if first and second and _conflict(first, second):
                found.append(Race(first, second, fact.overlapped))
    return sorted(found, key=lambda race: (not race.in_one_group, not race.overlapped))


def _conflict(first: Call, second: Call) -> bool:
    if len(first.group.members) == 1 or len(second.group.members) == 1:
        return False
    if first.rules.one_kernel and second.rules.one_kernel:
        return first.signature.device == second.signature.device
    return first.sequence == second.sequence >= 0  # elsewhere groups are independent, and messages pair by tag


def _finding(context: CheckContext, races: list[Race]) -> Finding:
    race = races[0]
    calls = (race.first, race.second)
    world = race.first.group.world
    names = " and ".join(f"`{call.process.thread_names.get(call.thread, call.thread)}`" for call in calls)
    communicators = f"{race.first.rules.name} communicators of one GPU"
    what = describe.group_text(race.first.group) if race.in_one_group else communicators
    ranks = {each.first.rank for each in races if each.first.group.world is world}
    return context.finding(
        Kind.THREAD_UNSAFE,
        Certainty.PROVEN if race.overlapped else Certainty.LIKELY,
        world,
        f"threads {names} of rank {race.first.rank} use {what} {'at once' if race.overlapped else 'in no fixed order'}",
        advice.for_threads() if race.first.rules.queued else advice.for_threads("a group"),
        calls=[labels.of_call(call, with_thread=True, with_group=not race.in_one_group) for call in calls],
        details=[f"the same happens on {named(ranks - {race.first.rank})}" if len(ranks) > 1 else None],
    )
