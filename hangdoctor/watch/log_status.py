"""The status of a run folder for which no supervisor keeps one, from the newest part of each log."""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.pace import node_status
from hangdoctor.analysis.pace.step_time import SAMPLED_RANKS
from hangdoctor.model.diagnosis import Label
from hangdoctor.model.status import NodeStatus, RankPhase, RankStatus
from hangdoctor.rundir import Run
from hangdoctor.sources.recording import outline
from hangdoctor.sources.recording.tail import TailReader

MOST_STEPS = 256
EVENTS = 1 << 20  # of all logs together
FEWEST_EVENTS = 2048  # of each
MOST_COMPARED = 256  # of more logs we read too few steps to find a straggler, so only some are timed
LOGS_PER_WORKER = 128
MOST_WORKERS = 4  # the job may need the other cores


def of(run: Run, nodes: int = 1) -> NodeStatus:
    """`nodes` counts the job's run folders, which share what may be read."""
    logs: list[Path] = []
    with suppress(OSError):
        logs = outline.logs(run)
    total = max(len(logs) * nodes, 1)
    every = total // SAMPLED_RANKS if total > MOST_COMPARED else 1
    read = partial(_of_some, run, max(EVENTS // total, FEWEST_EVENTS), every)
    workers = min(len(logs) // LOGS_PER_WORKER, MOST_WORKERS, multiprocessing.cpu_count())
    if workers < 2 or sys.platform != "linux":
        return read(logs)[1]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        parts = list(pool.map(read, [logs[first::workers] for first in range(workers)]))
    newest = max(attempt for attempt, _ in parts)
    own = [status for attempt, status in parts if attempt == newest]
    return structs.replace(
        own[0],
        ranks=tuple(rank for status in own for rank in status.ranks),
        members=tuple(dict(each for status in own for each in status.members).items()),
        steps=tuple(sorted((each for status in own for each in status.steps), key=lambda each: each.rank)),
    )


def _of_some(run: Run, events: int, every: int, logs: Sequence[Path]) -> tuple[int, NodeStatus]:
    """With the number of the attempt that it is about."""
    replay = Replay(pairs=False)
    for evidence in TailReader(run, logs, events).read():
        replay.advance(evidence)
    status = node_status.of(replay, run.path.name, time.time_ns(), with_channels=True)
    attempt = next((each.world.id.attempt for each in node_status.newest_world(replay) if each.world), -1)
    return attempt, structs.replace(status, steps=node_status.steps_of(replay, MOST_STEPS, every=every))


def gone(rank: RankStatus) -> RankStatus:
    """Of a rank whose process no longer exists, though its log does not say so."""
    if rank.state not in (RankPhase.STARTING, RankPhase.RUNNING):
        return rank
    where: Label = replace(rank.where, text=f"gone; last seen {rank.where.text}")
    return structs.replace(rank, state=RankPhase.FAILED, where=where)
