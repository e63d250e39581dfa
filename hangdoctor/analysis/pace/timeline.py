"""Lays one rank's waits end to end. What lies between them is its work.

Where calls are queued the host runs ahead, so the waits of the GPU's streams count, by the GPU's clock. Work then
includes the time for which the GPU idles for want of a kernel, so a slow host shows as a slow GPU does. But a host that
has got ahead works while its GPU waits, and would seem to do nothing. A second measure therefore adds that work.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from hangdoctor.analysis.matching.history import State
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.model.evidence import CallFlag, Table

OFTEN_AHEAD = 0.25  # of the gaps between one pair of calls
STEADIER = 0.8


def _none() -> Table:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, slots=True, eq=False)
class Gaps:
    """Each gap between two waits, with its step and the places of the calls that it follows and precedes."""

    began_s: Table = field(default_factory=_none)
    seconds: Table = field(default_factory=_none)
    step: Table = field(default_factory=_none)
    after: Table = field(default_factory=_none)
    before: Table = field(default_factory=_none)
    with_host_s: Table | None = None


@dataclass(frozen=True, slots=True, eq=False)
class StepTimes:
    """`RankSteps` explains the fields."""

    step_s: Table
    work_s: Table
    gaps: Gaps = field(default_factory=Gaps)
    with_host_s: Table | None = None
    gpu_bound: Table | None = None


def of(process: Process, rows: Table, sites: Table, steps: Table, count: int, queued: Table) -> StepTimes:
    """Each row has a site, a step, and whether the host runs ahead there. Steps 0 to `count` - 1 are whole."""
    history = process.history
    entered_s = (history["entered_ns"][rows] - history["entered_ns"][rows[0]]) / 1e9
    began_s, ended_s = history["wait_began_s"][rows], history["wait_ended_s"][rows]
    synchronous = history["state"][rows] & State.SYNCHRONOUS.value != 0
    began_s = np.where(synchronous | (ended_s == 0), 0, began_s)
    on_host = _joined(np.arange(len(rows)), entered_s + began_s, entered_s + ended_s, steps, count)
    unknown = StepTimes(on_host.step_s, np.full(count, np.nan))
    if not queued[(steps >= 0) & (steps < count)].any():
        unseen = not process.observes("times") and (history["flags"][rows] & CallFlag.INTERNAL.value).any()
        return unknown if unseen or not ended_s.any() else on_host
    timed = np.flatnonzero(history["gpu_wait_s"][rows])
    if len(timed) < 2 or process.captures:
        return unknown
    on_gpu = _on_gpu(process, rows, timed, steps, count)
    gaps, ahead = on_gpu.gaps, history["host_ahead"][rows[on_gpu.gaps.before]]
    queued_at_s = entered_s + began_s
    host_s = np.maximum(queued_at_s[gaps.before] - queued_at_s[gaps.after], 0)
    runs_on = _host_runs_on(gaps, host_s, queued_at_s[gaps.before] - gaps.began_s, ahead, sites)
    with_host_s = np.where(runs_on, np.maximum(host_s, gaps.seconds), gaps.seconds)
    host_waits_s = _by_step(steps, np.where(queued, 0, ended_s - began_s), count)
    work_s = np.maximum(on_gpu.work_s - host_waits_s, 0)
    return StepTimes(
        np.where(np.isnan(work_s), on_host.step_s, on_gpu.step_s),
        work_s,
        replace(gaps, with_host_s=with_host_s),
        np.maximum(_by_step(gaps.step, with_host_s, count) - host_waits_s, 0),
        2 * _by_step(gaps.step, gaps.seconds * ahead, count) > on_gpu.work_s,
    )


def _host_runs_on(gaps: Gaps, host_s: Table, after_wait_s: Table, ahead: Table, sites: Table) -> Table:
    """For each gap, whether the host works through the wait before it, and is not held by an `.item()` or the like.

    We do not see those. But a host that is held comes to its next call a steady time after the wait has ended, and one
    that runs on a steady time after its previous call. `after_wait_s` spans two clocks, so only its spread counts.
    """
    pairs = sites[gaps.after] * (sites.max() + 1) + sites[gaps.before]
    order = np.argsort(pairs, kind="stable")
    runs_on = np.zeros(len(pairs), bool)
    for same in np.split(order, np.flatnonzero(np.diff(pairs[order])) + 1) if len(order) else ():
        often_ahead = ahead[same].mean() >= OFTEN_AHEAD
        runs_on[same] = often_ahead or _spread(host_s[same]) < STEADIER * _spread(after_wait_s[same])
    return runs_on


def _spread(values: Table) -> float:
    """Without the tenth that lies furthest out, such as the steps with a checkpoint."""
    distances = np.sort(np.abs(values - np.median(values)))
    return float(distances[: len(values) - len(values) // 10 - (len(values) > 4)].mean())


def _on_gpu(process: Process, rows: Table, timed: Table, steps: Table, count: int) -> StepTimes:
    history = process.history
    clock_us = history["gpu_began_us"][rows[timed]]
    began_s = np.diff(clock_us, prepend=clock_us[:1]).view(np.int32).cumsum(dtype=np.int64) / 1e6
    times = _joined(timed, began_s, began_s + history["gpu_wait_s"][rows[timed]], steps, count)
    # A step counts only if timing has run from before it until after it.
    resumed = np.flatnonzero(history["after_pause"][rows[timed]])
    edges = timed[np.concatenate((resumed, resumed - 1, [0, -1]))]
    broken = (_by_step(steps[edges], np.ones(len(edges)), count) > 0) | (times.step_s == 0)
    times.work_s[broken] = np.nan
    return times


def _joined(places: Table, began_s: Table, ended_s: Table, steps: Table, count: int) -> StepTimes:
    """Waits that overlap, as those of different streams do, count once."""
    order = np.argsort(began_s, kind="stable")
    places, busy_until_s = places[order], np.maximum.accumulate(ended_s[order])
    gap_s, step = np.maximum(began_s[order][1:] - busy_until_s[:-1], 0), steps[places[1:]]
    whole = (step >= 0) & (step < count)
    step_s, work_s = _by_step(step, np.diff(busy_until_s), count), _by_step(step, gap_s, count)
    return StepTimes(
        step_s, work_s, Gaps(busy_until_s[:-1][whole], gap_s[whole], step[whole], places[:-1][whole], places[1:][whole])
    )


def _by_step(steps: Table, values: Table, count: int) -> Table:
    return np.bincount(steps + 1, values, count + 2)[1:-1].astype(np.float64)
