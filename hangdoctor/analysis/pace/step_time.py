"""How long a step of the job takes now, and how long it took earlier."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hangdoctor.analysis.pace import peers
from hangdoctor.model.status import RankSteps, StepTime

RECENT_STEPS = 9
WARM_UP_STEPS = 3
SAMPLED_RANKS = 32


def of(everyone: Sequence[RankSteps], before: StepTime | None = None) -> StepTime | None:
    """`before` is an earlier answer, which has seen older steps."""
    sample = [each for each in everyone[:: len(everyone) // SAMPLED_RANKS + 1] if peers.is_sound(each)]
    if not sample:
        return before
    lengths_s = [np.nan_to_num(peers.seconds(each.step_s), posinf=0, neginf=0) for each in sample]
    recent_s = [float(np.median(each[-RECENT_STEPS:])) for each in lengths_s]
    long_enough = [each[WARM_UP_STEPS:] for each in lengths_s if len(each) >= WARM_UP_STEPS + 2 * RECENT_STEPS]
    earlier_s = float(np.median([np.median(each[:RECENT_STEPS]) for each in long_enough])) if long_enough else None
    work_s = [float(np.median(peers.seconds(each.work_s)[-RECENT_STEPS:])) for each in sample]
    shares = [1 - work / step for work, step in zip(work_s, recent_s, strict=True) if step > 0 and work >= 0]
    waiting = float(np.clip(np.median(shares), 0, 1)) if shares else None
    return StepTime(float(np.median(recent_s)), (before and before.earlier_s) or earlier_s, waiting)
