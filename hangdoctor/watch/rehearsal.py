"""What the watcher of a rehearsal does besides: it ends the job after `--steps`, and says how far it has come."""

from __future__ import annotations

from hangdoctor.analysis.summary import nodes
from hangdoctor.model.diagnosis import Diagnosis, Ending, Job
from hangdoctor.model.ranks import doing
from hangdoctor.rundir import Run
from hangdoctor.settings import Settings
from hangdoctor.supervisor.collector import Collector
from hangdoctor.supervisor.hold import Hold
from hangdoctor.supervisor.load import Load
from hangdoctor.watch.cluster.watcher import JobWatcher
from hangdoctor.watch.outcome import StatusListener
from hangdoctor.watch.step_limit import StepLimit

LEAST_SHARE = 0.1  # ranks that spin for ever must still run into the timeout


class RehearsalWatcher(JobWatcher):
    def __init__(
        self, run: Run, settings: Settings, collector: Collector, listener: StatusListener, hold: Hold | None
    ) -> None:
        super().__init__(run, settings, collector, listener)
        self._show, self._load = listener.status, Load()
        steps = settings.rehearsal.steps if settings.rehearsal else None
        self._limit = StepLimit(steps, hold, self.timeouts.clock, settings.timeout_s) if steps and hold else None

    def poll(self, *, last: bool = False) -> None:
        self._load.update(self.collector.processes())
        self.timeouts.clock.rate = max(self._load.share, LEAST_SHARE)  # waiting for a core is no hang
        super().poll(last=last)
        self._show(self._status())

    def tick(self) -> Ending | None:
        ended, limit = super().tick(), self._limit
        if ended or limit is None or self.confirmation is not None:
            return ended
        if limit.is_reached(self.replay):
            return Ending.EXITED
        if limit.releases(self.replay, busy=self._load.is_busy):
            self.timeouts.restart()
            if behind := [rank for rank, count in self._steps().items() if count < limit.steps]:
                self.listener.say(f"{doing(behind, 'has')} not got through step {limit.steps}, so the others run on")
        return None

    def final_diagnosis(self, ended: Ending) -> Diagnosis:
        if ended is not Ending.EXITED:
            return super().final_diagnosis(ended)
        self.collector.note_all({"type": "stopped", "finished": True})
        self.poll(last=True)
        return self.role.diagnose(Job(ended, 0))

    def _steps(self) -> dict[int, int]:
        """By rank, in the largest world."""
        launch = nodes.newest_launch(self.replay)
        own = (each for each in launch if each.world is launch[0].world)
        return {each.rank: each.process.steps.count if each.process.steps else 0 for each in own}

    def _status(self) -> str:
        steps = self._steps()
        worlds = (world.size for world in self.replay.registry.worlds)
        size = max(worlds, default=self.settings.judging.expect_ranks)
        if not steps or len(steps) < (size or 0):
            return f"{len(steps)} of {size} ranks have started" if size else "waiting for the first rank"
        step = min(filter(None, steps.values()), default=0)
        calls = sum(process.history.total for process in self.replay.processes.values())
        return f"{len(steps)} ranks, step {step}{f' of {self._limit.steps}' if self._limit else ''}, {calls:,} calls"
