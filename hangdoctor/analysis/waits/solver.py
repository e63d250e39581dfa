"""Steps that need other steps. The solver knows nothing of backends: each need carries the rule that demands it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from hangdoctor.analysis.knowledge.rule import BlockingCondition, WaitRule
from hangdoctor.analysis.matching.worlds import Call, Membership, Process
from hangdoctor.model.stacks import Stack


@dataclass(frozen=True, slots=True)
class Absent:
    """A call that a rank has not made, or that can never complete."""

    rank: int | None  # None where no call of any rank would help
    process: Process | None = None  # None where the rank was not recorded
    certain: bool = True  # false where its log may have lost the call
    never_comes: bool = False  # it is destroying the group or has ended well, and a backend that queues waits on
    unread: bool = False  # it does make the call, but a prediction has not got that far yet


@dataclass(eq=False, slots=True)
class WaitStep:
    """Something that must happen, such as a call's start or its completion, and what has to happen before it."""

    process: Process | None = None  # None for a sync point of several ranks
    subject: Call | Membership | None = None
    needs: list[tuple[WaitStep | Absent, WaitRule]] = field(default_factory=list)
    any_of: bool = False  # one of its needs is enough
    sync_point: WaitStep | None = None  # what it needs of other ranks
    thread: int | None = None  # set where a host thread stands in it
    stack: Stack | None = None
    unrecorded: bool = False  # the wait shows only in its thread's stack
    on_gpu: bool = False  # its thread waits for the GPU, and may spin as it does
    on_stream: bool = False  # a stream waits, as the line in `stack` has asked
    callback: bool = False  # a future's callback runs once it is taken
    failed: bool = False
    timeout_s: float | None = None
    taken: bool = False  # a prediction has got past it, so it holds nothing up

    @property
    def place(self) -> Stack | None:
        """Where its thread stands, or else where its call was made."""
        return self.stack or (self.subject.stack if self.subject else None)


def unfinished(
    steps: Iterable[WaitStep],
    may_come: Callable[[Absent], bool],
    condition: BlockingCondition,
    *,
    trust_inferred: bool = True,
) -> set[WaitStep]:
    """The steps that can never be taken. Linear in the steps and their needs."""
    open_needs: dict[WaitStep, int] = {}
    waiters: dict[WaitStep, list[WaitStep]] = defaultdict(list)
    for step in steps:
        holding = [
            need
            for need, rule in step.needs
            if binds(rule, condition, trust_inferred)
            and not (may_come(need) if isinstance(need, Absent) else need.taken)
        ]
        open_needs[step] = int(len(holding) == len(step.needs) > 0) if step.any_of else len(holding)
        for need in holding:
            if isinstance(need, WaitStep):
                waiters[need].append(step)
    ready = [step for step, count in open_needs.items() if not count]
    while ready:
        for step in waiters.pop(ready.pop(), ()):
            open_needs[step] -= 1
            if not open_needs[step]:
                ready.append(step)
    return {step for step, count in open_needs.items() if count > 0}


def binds(rule: WaitRule, condition: BlockingCondition, trust_inferred: bool = True) -> bool:
    return rule.condition <= condition and (trust_inferred or not rule.inferred)
