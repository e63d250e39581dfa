"""`--steps`: says when every rank has taken its steps.

Ranks that have taken them are held. If the job then stands still, the others may need them, or be in a hang that only
shows with them, so all are let go for good.
"""

from __future__ import annotations

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.analysis.summary import nodes
from hangdoctor.supervisor.hold import Hold
from hangdoctor.watch.clock import Ages, Clock

IDLE_S = 1.5
BUSY_S = 10.0  # a rank that computes gets longer, but it may be one that polls for a held rank


class StepLimit:
    def __init__(self, steps: int, hold: Hold, clock: Clock, timeout_s: float | None) -> None:
        self.steps, self._hold, self._quiet = steps, hold, Ages(clock)
        self._longest_s = min(BUSY_S, timeout_s / 2) if timeout_s else BUSY_S

    def is_reached(self, replay: Replay) -> bool:
        """A rank that has ended well needs no more steps. If one has failed, the job is left to end by itself."""
        launch = nodes.newest_launch(replay)
        if not launch or not launch[0].world or launch[0].world.missing:
            return False
        ranks = {membership.process for membership in launch}
        running = [each for each in ranks if not each.gone and each.exiting is None]
        done = all(each.steps and each.steps.count >= self.steps for each in running)
        return bool(running) and done and not any(map(nodes.has_failed, ranks))

    def releases(self, replay: Replay, *, busy: bool) -> bool:
        """Call this after each poll. It is true once, when the held ranks are let go."""
        live = [process for process in replay.processes.values() if not process.gone]
        holds = not self._hold.is_released and any(process.held_at for process in live)
        self._quiet.update([sum(map(_activity, live))] if holds else [])
        if self._quiet.oldest_s < min(BUSY_S if busy else IDLE_S, self._longest_s):
            return False
        self._hold.close()
        return True


def _activity(process: Process) -> int:
    return max(process.last_id, process.steps.at if process.steps else 0)
