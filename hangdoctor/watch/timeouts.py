"""The clocks behind `--timeout` and `--startup-timeout`."""

from __future__ import annotations

from hangdoctor.analysis.waits.progress import Progress
from hangdoctor.model.cluster import NodeProgress
from hangdoctor.model.diagnosis import Gap
from hangdoctor.settings import Settings
from hangdoctor.watch.clock import Ages, Clock


class Timeouts:
    def __init__(self, clock: Clock) -> None:
        self.silence, self.no_world, self.collectives = Ages(clock), Ages(clock), Ages(clock)

    def update(self, own: Progress, others: list[NodeProgress], settings: Settings) -> None:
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

    def overdue(self, settings: Settings, without_progress_s: float) -> Gap | None:
        """What the report is to say, if the job must be stopped."""
        limit_s, startup_s = settings.timeout_s, settings.startup_timeout_s
        if limit_s is not None and without_progress_s >= limit_s:
            message = f"the job was stopped after {limit_s:g} s without progress"
            return Gap(message, "if it was only slow, raise `--timeout`")
        if startup_s is not None and self.no_world.oldest_s >= startup_s:
            message = f"the job was stopped after {startup_s:g} s with no process group"
            return Gap(message, "if it was only slow, raise `--startup-timeout`")
        return None
