"""The watcher's clock and timeouts. Time for which we are suspended does not count, nor do jumps of the wall clock."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable

from hangdoctor.analysis.waits.progress import Progress
from hangdoctor.model.cluster import NodeProgress
from hangdoctor.model.diagnosis import Gap
from hangdoctor.settings import Settings

LONGEST_STEP_S = 2.0


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self.rate = 1.0  # below 1, it runs slow
        self._real_s = time.monotonic()

    def advance(self) -> None:
        earlier, self._real_s = self._real_s, time.monotonic()
        self.now_s += min(self._real_s - earlier, LONGEST_STEP_S) * self.rate


class Ages:
    """How long each key has been present in every `update`."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._since: dict[Hashable, float] = {}

    def update(self, present: Iterable[Hashable]) -> None:
        self._since = {thing: self._since.get(thing, self._clock.now_s) for thing in present}

    def restart(self) -> None:
        self._since = dict.fromkeys(self._since, self._clock.now_s)

    @property
    def oldest_s(self) -> float:
        return self._clock.now_s - min(self._since.values(), default=self._clock.now_s)


class SlowExit:
    """When to look at a job whose ranks are done with communication and do not exit."""

    def __init__(self, clock: Clock) -> None:
        self._lingering, self._looked_at_s = Ages(clock), 0.0

    def due_s(self, progress: Progress, first_s: float | None) -> float | None:
        """Call this on every tick. How long it has lasted, if a look is due: at `first_s`, then ever more rarely."""
        lingers = progress.winding_up and not progress.pending
        self._lingering.update([(progress.progress, progress.winding_up)] if lingers else [])
        lasted_s = self._lingering.oldest_s
        self._looked_at_s = self._looked_at_s if lasted_s else 0.0
        if first_s is None or lasted_s <= max(first_s, 2 * self._looked_at_s):
            return None
        self._looked_at_s = lasted_s
        return lasted_s


class Timeouts:
    """`--timeout` and `--startup-timeout`."""

    def __init__(self) -> None:
        self.clock = clock = Clock()
        self.silence, self.no_world, self.collectives = Ages(clock), Ages(clock), Ages(clock)

    def update(self, own: Progress, others: list[NodeProgress], settings: Settings) -> None:
        self.clock.advance()
        nodes: list[Progress | NodeProgress] = [own, *others]
        has_world = any(node.has_world for node in nodes)
        is_timed = settings.gate or all(node.sees_progress for node in nodes)  # a gate always ends
        counters = [tuple(node.progress for node in nodes)] if is_timed else []
        self.silence.update(counters if has_world else [])
        self.no_world.update([] if has_world else counters)
        self.collectives.update(own.collectives)

    def without_progress_s(self, others: list[NodeProgress]) -> float:
        return max(self.silence.oldest_s, self.collectives.oldest_s, *(node.collective_s for node in others))

    def restart(self) -> None:
        for ages in (self.silence, self.no_world, self.collectives):
            ages.restart()

    def overdue(self, settings: Settings, others: list[NodeProgress]) -> Gap | None:
        """What the report is to say, if the job must be stopped."""
        limit_s, startup_s = settings.timeout_s, settings.startup_timeout_s
        if limit_s is not None and self.without_progress_s(others) >= limit_s:
            message = f"the job was stopped after {limit_s:g} s without progress"
            return Gap(message, "if it was only slow, raise `--timeout`")
        if startup_s is not None and self.no_world.oldest_s >= startup_s:
            message = f"the job was stopped after {startup_s:g} s with no process group"
            return Gap(message, "if it was only slow, raise `--startup-timeout`")
        return None
