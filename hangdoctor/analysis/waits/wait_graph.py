"""Who waits for whom, and where the waits lead: to a cycle, or to ranks that do not wait."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hangdoctor.analysis.knowledge import thread_kinds
from hangdoctor.analysis.knowledge.rule import BlockingCondition, WaitRule
from hangdoctor.analysis.matching import thread_waits
from hangdoctor.analysis.matching.worlds import Call, Membership, Process, World
from hangdoctor.analysis.waits.cycle_search import last_cycles
from hangdoctor.analysis.waits.lowering import Lowered
from hangdoctor.analysis.waits.solver import Absent, WaitStep, binds, unfinished
from hangdoctor.model.grouping import group_by
from hangdoctor.model.stacks import Stack


@dataclass(frozen=True, slots=True, eq=False)
class MissingRanks:
    """The ranks that have not come to a sync point. All who wait at that point share one of these."""

    on: tuple[Absent, ...]  # whether or not their hosts have made the call
    rule: WaitRule
    mismatched: bool  # the calls there differ, so nobody's arrival would help
    any_of: bool  # one of them would be enough
    arrivals: Mapping[Absent, WaitStep]  # of those that have made the call, which something holds back

    @property
    def ranks(self) -> list[int]:
        return [absent.rank for absent in self.on if absent.rank is not None]

    @property
    def processes(self) -> list[Process]:
        return [absent.process for absent in self.on if absent.process]


@dataclass(frozen=True, slots=True, eq=False)
class Wait:
    """The oldest thing that a thread or a device cannot get past."""

    process: Process
    subject: Call | Membership
    missing: MissingRanks
    step: WaitStep

    @property
    def call(self) -> Call | None:
        return self.subject if isinstance(self.subject, Call) else None

    @property
    def membership(self) -> Membership:
        return self.subject.membership if isinstance(self.subject, Call) else self.subject

    @property
    def rank(self) -> int:
        return self.membership.rank

    @property
    def world(self) -> World:
        assert self.membership.world is not None
        return self.membership.world

    @property
    def stack(self) -> Stack | None:
        return self.subject.stack


class WaitGraph:
    def __init__(
        self,
        lowered: Lowered,
        condition: BlockingCondition = BlockingCondition.UNBUFFERED,
        excused: Collection[Process] = (),
    ) -> None:
        """Nobody counts as waiting for an `excused` process."""
        self.lowered, self.condition, self.excused = lowered, condition, excused
        self.sync_points, self.host_waits, self.steps = lowered.sync_points, lowered.host_waits, lowered.steps
        self.processes, self.replay = list(lowered.host_waits), lowered.sync_points.replay

    @cached_property
    def stuck(self) -> set[WaitStep]:
        return unfinished(self.steps, self.may_come, self.condition)

    def may_come(self, absent: Absent) -> bool:
        """A prediction rests only on calls that are known never to be made."""
        never = absent.rank is None or bool(absent.certain and absent.process and not absent.process.is_cut_short)
        return absent.process in self.excused or (self.replay.predicting and not never)

    @cached_property
    def waits(self) -> list[Wait]:
        stuck, missing, waits = self.stuck, {}, []
        needed = {need for step in stuck for need, _ in step.needs if isinstance(need, WaitStep)}
        for step in self.steps:
            if step.sync_point not in stuck or step.process is None or step.subject is None:
                continue
            if any(need is not step.sync_point and self._holds(need, why) for need, why in step.needs):
                continue
            only_posted = isinstance(step.subject, Call) and not step.subject.is_awaited
            if step.thread is not None or step in needed or not only_posted:
                assert step.sync_point is not None
                if step.sync_point not in missing:
                    missing[step.sync_point] = self._missing(step.sync_point)
                waits.append(Wait(step.process, step.subject, missing[step.sync_point], step))
        return waits

    def waiting_with(self, wait: Wait) -> list[Wait]:
        """All the waits at its sync point."""
        return [other for other in self.waits if other.missing is wait.missing]

    def waits_of_missing(self, wait: Wait) -> list[list[Wait]]:
        """Of each rank that it lacks and that waits elsewhere, the waits, oldest first."""
        found = []
        for absent in wait.missing.on:
            if absent.process is not None and self._is_held_up(wait.missing, absent):
                holding = {each for each, _ in self.holding_up(wait.missing, absent)}
                own = self.by_process[absent.process]
                found.append([each for each in own if each in holding] or own)
        return found

    def holding_up(self, missing: MissingRanks, absent: Absent) -> Iterator[tuple[Wait, list[WaitStep]]]:
        """Where streams are recorded: the waits that keep the rank from coming.

        Each comes with the nearest steps, if any, in which a line makes the host and a stream wait for it.
        """
        todo: list[tuple[WaitStep, WaitStep | None, WaitStep | None]]
        todo = [(step, None, None) for step in self._held(missing, absent) or ()]
        seen = set()
        while todo:
            step, on_host, on_stream = todo.pop()
            if step not in seen:
                seen.add(step)
                if step in self._by_step:
                    yield self._by_step[step], [line for line in (on_host, on_stream) if line]
                for need in self._own_needs(step):
                    stops = step.on_gpu and need.thread is None  # and does not merely come after another stop
                    todo.append((need, step if stops else on_host, step if step.on_stream else on_stream))

    @cached_property
    def needed(self) -> set[Process | None]:
        return {absent.process for missing in {wait.missing for wait in self.waits} for absent in missing.on}

    @cached_property
    def by_process(self) -> dict[Process, list[Wait]]:
        """Oldest first. A process whose main thread is busy outside communication does not count as waiting."""
        grouped = group_by(self.waits, lambda wait: wait.process)
        return {each: own for each, own in grouped.items() if not _main_is_elsewhere(each, (w.step for w in own))}

    @cached_property
    def blocking_ranks(self) -> dict[Absent, list[Wait]]:
        """The ranks that are waited for and do not wait, with one wait of each sync point that lacks them."""
        found: dict[Absent, list[Wait]] = defaultdict(list)
        for wait in {wait.missing: wait for waits in self.by_process.values() for wait in reversed(waits)}.values():
            for absent in wait.missing.on:
                if not self._is_held_up(wait.missing, absent):
                    found[absent].append(wait)
        return dict(found)

    @cached_property
    def cycles(self) -> list[list[Wait]]:
        """The waits of each cycle that leads to no other cycle, since the other one would be the cause."""
        edges: dict[object, Sequence[object]] = {}
        todo: list[object] = list(reversed(self.by_process))
        while todo:
            if (node := todo.pop()) not in edges:
                edges[node] = self._successors(node)
                todo += reversed(edges[node])
        waits = [wait for own in self.by_process.values() for wait in own]
        return [
            [wait for wait in waits if wait.missing in nodes and (wait.process in nodes or wait.step in nodes)]
            for nodes in last_cycles(edges)
        ]

    def _successors(self, node: object) -> Sequence[object]:
        """Any wait of a process may be why it does not come. Where streams are recorded, its steps say which is."""
        if isinstance(node, Process):
            return [wait.missing for wait in self.by_process[node]]
        if isinstance(node, WaitStep):
            return [self._by_step[node].missing] if node in self._by_step else self._own_needs(node)
        assert isinstance(node, MissingRanks)
        sure = [absent for absent in node.on if absent.certain]
        held_up = [absent for absent in sure if self._is_held_up(node, absent)]
        if node.any_of and len(held_up) < len(sure):
            return []
        found: list[object] = []
        for absent in held_up:
            found += self._held(node, absent) or [absent.process]
        return found

    def _is_held_up(self, missing: MissingRanks, absent: Absent) -> bool:
        return absent.process in self.by_process and self._held(missing, absent) != []

    def _held(self, missing: MissingRanks, absent: Absent) -> list[WaitStep] | None:
        """The steps that the rank must take before it comes, or None if that is not known."""
        if absent.process is None or not absent.process.observes("streams"):
            return None
        if absent in missing.arrivals:
            return [missing.arrivals[absent]]
        return None if self.replay.predicting else self._standing.get(absent.process, [])

    @cached_property
    def _standing(self) -> dict[Process | None, list[WaitStep]]:
        """The steps in which hosts are stuck, of the processes whose main thread does not run on."""
        steps = (step for step in self.steps if step.thread is not None and step in self.stuck)
        grouped = group_by(steps, lambda step: step.process)
        return {each: own for each, own in grouped.items() if each and not _main_is_elsewhere(each, own)}

    @cached_property
    def _by_step(self) -> dict[WaitStep, Wait]:
        return {wait.step: wait for wait in self.waits}

    def _own_needs(self, step: WaitStep) -> list[WaitStep]:
        """The steps of its own process that hold it back."""
        own = ((need, why) for need, why in step.needs if need is not step.sync_point)
        return [need for need, why in own if isinstance(need, WaitStep) and self._holds(need, why)]

    def _holds(self, need: WaitStep | Absent, why: WaitRule) -> bool:
        holding = not self.may_come(need) if isinstance(need, Absent) else need in self.stuck
        return holding and binds(why, self.condition)

    def _missing(self, sync_point: WaitStep) -> MissingRanks:
        holding = [(need, why) for need, why in sync_point.needs if self._holds(need, why)]
        on = [need if isinstance(need, Absent) else _on_its_way(need) for need, _ in holding]
        ranks = tuple(absent for absent in on if absent.rank is not None)
        arrivals = {absent: need for absent, (need, _) in zip(on, holding, strict=True) if isinstance(need, WaitStep)}
        return MissingRanks(ranks, holding[0][1], len(ranks) < len(on), sync_point.any_of, arrivals)


def _on_its_way(arrival: WaitStep) -> Absent:
    assert arrival.subject is not None
    return Absent(arrival.subject.rank, arrival.process)


def _main_is_elsewhere(process: Process, steps: Iterable[WaitStep]) -> bool:
    main = thread_waits.main_thread(process)
    if main is None or not process.samples[-1].inside or thread_kinds.is_passive(main):
        return False
    return all(step.thread not in (None, main.thread) for step in steps) and main.thread is not None
