"""Finds the ranks that work longer, and so wait less, than their peers, step after step.

A rank that is only held up, through whatever group, works no longer than usual: its time goes into its waits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np

from hangdoctor.analysis.pace import peers
from hangdoctor.analysis.pace.peers import AlikeRanks
from hangdoctor.model.diagnosis import Label, StepWork, Straggler
from hangdoctor.model.evidence import Table
from hangdoctor.model.status import RankSteps
from hangdoctor.model.times import time_of_day

# A step is late if the rank's work exceeds its peers' by all of these.
SHARE_OF_WORK, SHARE_OF_STEP, LEAST_DELAY_S = 0.08, 0.02, 0.001
# A late step scores 1 and any other this, so only a rank that is late in over three steps of four can add up a score.
ON_TIME = -3
LEAST_SCORE = 16
FEW_STEPS = 256  # of all ranks together. Chance has more tries in a larger job, so the score rises with each doubling
PASSING_STEPS = 40  # a slow spell that is over, and was shorter, is warm-up or noise
MOST_POINTS = 240
MOST_STRAGGLERS = 16
SIMILAR = 1.3  # ranks whose delays are within this factor are listed together


def find(everyone: Sequence[RankSteps], steps_seen: int = 0) -> list[Straggler]:
    """Also the spells that are over. `steps_seen` counts those of all ranks, where there were more than are given."""
    tries = max(steps_seen, sum(len(each.work_s) // 4 for each in everyone), FEW_STEPS)
    needed = LEAST_SCORE + math.log2(tries / FEW_STEPS)
    found = [each for alike in peers.alike(everyone) for each in _among(alike, needed)]
    return _together(sorted(found, key=lambda each: -each.delay_s))


def worth_telling(stragglers: Iterable[Straggler]) -> tuple[Straggler, ...]:
    """Those that last come first, and then the worst."""
    kept = [each for each in stragglers if each.until is None or _steps_in(each, each.until) >= PASSING_STEPS]
    return tuple(sorted(kept, key=lambda each: (each.until is not None, -each.delay_s))[:MOST_STRAGGLERS])


def continued(earlier: Sequence[Straggler], newer: Sequence[Straggler]) -> list[Straggler]:
    """A live job is judged by its newest steps, so a spell that began before those gets its start from `earlier`."""
    found, taken = [], set()
    for new in newer:
        old = next((each for each in earlier if set(each.ranks) & set(new.ranks) and _reaches(each, new)), None)
        taken.add(id(old))
        found.append(new if old is None else _joined(old, new))
    gone = [each for each in earlier if id(each) not in taken]
    return [*found, *worth_telling(replace(each, until=each.until or _last_seen(each)) for each in gone)]


def _among(alike: AlikeRanks, needed: float) -> Iterator[Straggler]:
    if alike.work_s.shape[1] < needed:
        return
    delay_s, waits_s = _delays(alike), alike.step_s - alike.work_s
    usual_s = alike.work_s - delay_s
    step_s = np.median(alike.step_s, axis=0)
    late = delay_s > np.maximum(SHARE_OF_WORK * usual_s, np.maximum(SHARE_OF_STEP * step_s, LEAST_DELAY_S))
    totals = np.pad(np.where(late, 1, ON_TIME).cumsum(axis=1), ((0, 0), (1, 0)))
    scores = totals - np.minimum.accumulate(totals, axis=1)
    for row in np.flatnonzero(scores.max(axis=1) >= needed).tolist():
        spell, lasts = _newest_spell(scores[row], needed)
        delay = float(np.median(delay_s[row, spell]))
        others_wait_s = np.median(np.delete(waits_s[:, spell], row, axis=0)) - np.median(waits_s[row, spell])
        if 2 * others_wait_s < delay:  # it holds nobody up
            continue
        own = alike.ranks[row]
        began_ns = peers.integers(own.began_ns)[alike.places[row]]
        at_s = (began_ns - began_ns[spell.start]) / 1e9
        between, between_s = _longest_stretch(alike, row, spell)
        yield Straggler(
            ranks=(own.rank,),
            hosts=(own.host,) if own.host else (),
            delay_s=delay,
            share=min(delay / float(np.median(step_s[spell])), 1.0),
            since=time_of_day(int(began_ns[spell.start]), own.utc_offset_s),
            until=None if lasts else time_of_day(int(began_ns[spell.stop]), own.utc_offset_s),
            between=between,
            between_share=min(between_s / delay, 1.0),
            plot=_thinned(list(map(StepWork, at_s.tolist(), alike.work_s[row].tolist(), usual_s[row].tolist()))),
        )


def _delays(alike: AlikeRanks) -> Table:
    """A host that its GPU waits for may merely have fallen behind once. It is late only by what it works longer."""
    delay_s = alike.work_s - _median_of_others(alike.work_s)
    return np.where(
        alike.gpu_bound, delay_s, np.minimum(delay_s, alike.with_host_s - _median_of_others(alike.with_host_s))
    )


def _median_of_others(values: Table) -> Table:
    """For each cell, the median of the rest of its column."""
    order = np.argsort(values, axis=0)
    ordered, places = np.take_along_axis(values, order, 0), np.argsort(order, axis=0)
    middles = (len(values) - 2) // 2, (len(values) - 1) // 2
    low, high = (np.where(places <= middle, ordered[middle + 1], ordered[middle]) for middle in middles)
    return np.asarray((low + high) / 2)


def _newest_spell(scores: Table, needed: float) -> tuple[slice, bool]:
    """`scores[n]` is that after n steps. A few steps on time do not end a spell."""
    start = int(np.flatnonzero(scores[: np.flatnonzero(scores >= needed)[-1]] == 0)[-1])
    zeros = np.flatnonzero(scores[start + 1 :] == 0)
    peak = start + int(scores[start : start + 1 + zeros[0] if len(zeros) else None].argmax())
    return slice(start, peak), bool(not len(zeros) and scores[peak] - scores[-1] < LEAST_SCORE)


def _longest_stretch(alike: AlikeRanks, row: int, spell: slice) -> tuple[tuple[Label, ...], float]:
    """The two calls between which the rank loses most, and how much. A stretch that a peer does not list is short."""
    by_gpu = 2 * alike.gpu_bound[row, spell].sum() > spell.stop - spell.start

    def usual_s(at: int) -> dict[int, float]:
        steps, found = alike.places[at, spell], {}
        for stretch in alike.ranks[at].stretches:
            seconds = peers.seconds(stretch.seconds if by_gpu else stretch.with_host or stretch.seconds)
            found[stretch.key] = float(np.median(np.nan_to_num(seconds[steps])))
        return found

    others = [at for at in range(len(alike.ranks)) if at != row]
    own, sample = usual_s(row), [usual_s(at) for at in others[:: len(others) // 8 + 1]]
    lost_s = {key: own[key] - float(np.median([each.get(key, 0) for each in sample])) for key in own}
    worst = max(alike.ranks[row].stretches, key=lambda stretch: lost_s[stretch.key], default=None)
    return ((worst.after, worst.before), lost_s[worst.key]) if worst and lost_s[worst.key] > 0 else ((), 0.0)


def _together(worst_first: list[Straggler]) -> list[Straggler]:
    """A slow node is one straggler, and not eight."""
    merged: list[Straggler] = []
    for each in worst_first:
        for place, first in enumerate(merged):
            if first.until is None and each.until is None and first.delay_s < SIMILAR * each.delay_s:
                ranks, hosts = sorted({*first.ranks, *each.ranks}), sorted({*first.hosts, *each.hosts})
                merged[place] = replace(first, ranks=tuple(ranks), hosts=tuple(hosts))
                break
        else:
            merged.append(each)
    return merged


def _steps_in(straggler: Straggler, until: datetime) -> float:
    return (until - straggler.since).total_seconds() * straggler.share / straggler.delay_s


def _last_seen(straggler: Straggler) -> datetime:
    return straggler.since + timedelta(seconds=straggler.plot[-1].at_s)


def _reaches(old: Straggler, new: Straggler) -> bool:
    return old.until is None or _steps_in(old, new.since) - _steps_in(old, old.until) < PASSING_STEPS


def _joined(old: Straggler, new: Straggler) -> Straggler:
    """Of a spell that is over, ever fewer steps are in sight, so its earlier figures stay."""
    since = min(old.since, new.since)
    old_s, new_s = ((each.since - since).total_seconds() for each in (old, new))
    points = [replace(point, at_s=point.at_s + old_s) for point in old.plot]
    points += [replace(p, at_s=p.at_s + new_s) for p in new.plot if p.at_s + new_s > points[-1].at_s + 1e-4]
    return replace(old if new.until else new, since=since, until=new.until, plot=_thinned(points))


def _thinned(points: list[StepWork]) -> tuple[StepWork, ...]:
    """One point for each equal span of time, and the newest."""
    span_s = (points[-1].at_s - points[0].at_s) / (MOST_POINTS - 2)
    if len(points) <= MOST_POINTS or span_s <= 0:
        return tuple(points[-MOST_POINTS:])
    kept = {(point.at_s - points[0].at_s) // span_s: point for point in reversed(points[:-1])}
    return (*list(kept.values())[::-1][: MOST_POINTS - 1], points[-1])
