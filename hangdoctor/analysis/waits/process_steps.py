"""Collects one process's wait steps, and remembers the last one in which each of its host threads blocks."""

from __future__ import annotations

from hangdoctor.analysis.knowledge import rule
from hangdoctor.analysis.knowledge.rule import WaitRule
from hangdoctor.analysis.matching.worlds import Call, Membership, Process
from hangdoctor.analysis.waits.solver import WaitStep
from hangdoctor.analysis.waits.sync_points import SyncPoints

Need = tuple[WaitStep | None, WaitRule]  # None for a step that has been taken


class ProcessSteps:
    def __init__(self, process: Process, sync_points: SyncPoints) -> None:
        self.process, self.sync_points = process, sync_points
        self.predicting = sync_points.replay.predicting
        self.made: list[WaitStep] = []
        self._hosts: dict[int, WaitStep] = {}

    def host(self, thread: int) -> Need:
        """What the thread has to get past before it does anything more."""
        return self._hosts.get(thread), rule.PROGRAM

    def add(self, subject: Call | Membership | None, *needs: Need, sync_point: WaitStep | None = None) -> WaitStep:
        step = WaitStep(
            self.process, subject, [(need, why) for need, why in needs if need is not None], sync_point=sync_point
        )
        if sync_point is not None:
            step.needs.append((sync_point, rule.PROGRAM))
        self.made.append(step)
        return step

    def block(
        self, thread: int, subject: Call | Membership | None, *needs: Need, sync_point: WaitStep | None = None
    ) -> WaitStep:
        """A step in which a host thread waits, and which all its later steps follow."""
        step = self.add(subject, self.host(thread), *needs, sync_point=sync_point)
        step.thread, self._hosts[thread] = thread, step
        return step

    def forget_taken(self) -> None:
        self.made = [step for step in self.made if not step.taken]

    def arrive(self, key: object, thread: int, subject: Call | Membership) -> None:
        """The thread comes to a sync point."""
        self.sync_points.arrive(key, subject.rank, self.add(subject, self.host(thread)))
