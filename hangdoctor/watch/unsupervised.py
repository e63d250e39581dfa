"""Reaches the ranks that record into our run folder from nodes with no supervisor, as under `run srun python`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.probe import spool
from hangdoctor.rundir import Run
from hangdoctor.supervisor.collector import Collector

ANSWER_S = 5.0
LOOK_S = 0.15


class UnsupervisedRanks:
    def __init__(self, run: Run, collector: Collector, poll: Callable[[], None]) -> None:
        self.run, self.collector, self.poll = run, collector, poll

    @contextlib.contextmanager
    def round(self, replay: Replay, number: int, thorough: bool) -> Iterator[None]:
        """They answer while the block samples this node's own ranks."""
        asked = self._ask(replay, str(number + spool.WITH_DUMPS * thorough))
        yield
        self._await(asked, lambda process: bool(process.vitals) and process.vitals[-1].round == number)

    def stop(self, replay: Replay) -> None:
        if asked := self._ask(replay, spool.STOP):
            self._await(asked, lambda process: process.stopped)
            with contextlib.suppress(OSError):
                (self.run.path / spool.REQUEST).unlink()

    def _ask(self, replay: Replay, request: str) -> dict[Process, int]:
        with self.collector.ranks() as ranks:
            near = {rank.name for rank in ranks}
        self.poll()  # a rank of this node that has just ended is not an unsupervised one
        far = [
            each
            for each in replay.processes.values()
            if each.name not in near and not each.gone and not each.recording_ended
        ]
        with contextlib.suppress(OSError):
            if far:
                self.run.save(spool.REQUEST, request)
                return {process: process.last_id for process in far}
        return {}

    def _await(self, asked: dict[Process, int], done: Callable[[Process], bool]) -> None:
        """A rank that has moved since is busy, and will not answer."""
        deadline = time.monotonic() + ANSWER_S
        while time.monotonic() < deadline:
            if all(done(process) or process.gone or process.last_id != at for process, at in asked.items()):
                return
            time.sleep(LOOK_S)
            self.poll()
