"""The status of a run folder for which no supervisor keeps one, from the newest part of each log."""

from __future__ import annotations

import time
from dataclasses import replace

from msgspec import structs

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.pace import node_status
from hangdoctor.model.diagnosis import Label
from hangdoctor.model.status import NodeStatus, RankState, RankStatus
from hangdoctor.rundir import Run
from hangdoctor.sources.recording import reader

MOST_STEPS = 256


def of(run: Run) -> NodeStatus:
    replay = Replay()
    for evidence in reader.read(run):
        replay.advance(evidence)
    status = node_status.of(replay, run.path.name, time.time_ns(), with_channels=True)
    return structs.replace(status, steps=node_status.steps_of(replay, MOST_STEPS))


def gone(rank: RankStatus) -> RankStatus:
    """Of a rank whose process no longer exists, though its log does not say so."""
    if rank.state not in (RankState.STARTING, RankState.RUNNING):
        return rank
    where: Label = replace(rank.where, text=f"gone; last seen {rank.where.text}")
    return structs.replace(rank, state=RankState.FAILED, where=where)
