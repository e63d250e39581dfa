"""The clocks behind `--timeout` and `--startup-timeout`."""

from __future__ import annotations

from hangdoctor.analysis.waits.progress import Progress
from hangdoctor.model.diagnosis import Gap
from hangdoctor.settings import Settings
from hangdoctor.watch.clock import Ages, Clock


class Timeouts:
    def __init__(self, clock: Clock) -> None:
        self.silence, self.no_world, self.collectives = Ages(clock), Ages(clock), Ages(clock)

    def update(self, progress: Progress, settings: Settings) -> None:
        timed = [progress.progress] if progress.sees_progress or settings.gate else []  # a gate always ends
        self.silence.update(timed if progress.has_world else [])
        self.no_world.update([] if progress.has_world else timed)
        self.collectives.update(progress.collectives)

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
