"""What the watcher of a rehearsal does besides: it ends the job after `--steps`, and says how far it has come."""

from __future__ import annotations

import time

from hangdoctor.analysis.summary import nodes
from hangdoctor.model.diagnosis import Diagnosis, Ending, Job
from hangdoctor.model.ranks import doing
from hangdoctor.rundir import Run
from hangdoctor.settings import Settings
from hangdoctor.supervisor.collector import Collector
from hangdoctor.supervisor.hold import Hold
from hangdoctor.supervisor.load import Load
from hangdoctor.watch.clock import Ages
from hangdoctor.watch.cluster.watcher import JobWatcher
from hangdoctor.watch.outcome import StatusListener
from hangdoctor.watch.step_limit import StepLimit

LEAST_SHARE = 0.1  # ranks that spin for ever must still run into the timeout
OWN_SHARE = 0.05  # of a core, for reading the logs; the ranks need the rest
LONGEST_PAUSE_S = 2.0
COPY_PERIOD_PER_RANK_S = 0.005
STILL_S = 0.5
BETWEEN_LOOKS_S = 5.0  # at a job that moves, where some ranks may be deadlocked all the same


class RehearsalWatcher(JobWatcher):
    def __init__(
        self, run: Run, settings: Settings, collector: Collector, listener: StatusListener, hold: Hold | None
    ) -> None:
        super().__init__(run, settings, collector, listener)
        collector.period_per_rank_s = COPY_PERIOD_PER_RANK_S
        self._show, self._load = listener.status, Load()
        self._still, self._poll_cost_s, self._look_at_s = Ages(self._clock), 0.0, 0.0
        steps = settings.rehearsal.steps if settings.rehearsal else None
        self._limit = StepLimit(steps, hold, self.timeouts.clock, settings.timeout_s) if steps and hold else None

    @property
    def pause_s(self) -> float:
        return max(super().pause_s, min(self._poll_cost_s / OWN_SHARE, LONGEST_PAUSE_S))

    def poll(self, *, last: bool = False) -> None:
        began_s = time.thread_time()
        self._load.update(self.collector.processes())
        self.timeouts.clock.rate = max(self._load.share, LEAST_SHARE)  # waiting for a core is no hang
        super().poll(last=last)
        self._still.update([sum(process.last_id for process in self.replay.processes.values())])
        self._show(self._status())
        self._poll_cost_s = time.thread_time() - began_s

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

    def _is_worth_a_look(self) -> bool:
        """Where many ranks share a core, some are always waiting, and a look at all of them is dear."""
        now_s = self.timeouts.clock.now_s
        if self._still.oldest_s < STILL_S and now_s < self._look_at_s:
            return False
        self._look_at_s = now_s + BETWEEN_LOOKS_S
        return True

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
