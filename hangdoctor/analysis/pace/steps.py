"""Cuts one rank's calls into steps, and splits each step into work and waits. Only that rank's own clocks are used."""

from __future__ import annotations

import os
import zlib
from functools import lru_cache

import numpy as np

from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.matching.history import State
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.analysis.pace import timeline
from hangdoctor.model.diagnosis import Label
from hangdoctor.model.evidence import Table
from hangdoctor.model.facts import NATIVE_THREAD
from hangdoctor.model.ops import BARRIERS
from hangdoctor.model.stacks import Stack
from hangdoctor.model.status import RankSteps, Stretch
from hangdoctor.model.traces import PointKind, Trace

FEWEST_STEPS = 3
PLENTY_OF_STEPS = 20
MOST_STRETCHES = 6
_STEPS = (PointKind.OPTIMIZER_STEP, PointKind.SKIPPED_STEP)


def of(process: Process, rank: int, most: int, *, stretches: bool = True) -> RankSteps | None:
    """Up to `most` of its newest whole steps. None if it has too few."""
    history = process.history
    rows = _training_rows(process)
    if len(rows) <= FEWEST_STEPS:
        return None
    starts = _after_optimizer_steps(process, rows)
    if len(starts) > most + 1 and not history["gpu_wait_s"].any():  # a GPU's newest steps may not have been timed
        rows, starts = rows[starts[-most - 1] :], starts[-most - 1 :] - starts[-most - 1]
    codes, examples = _sites(process, rows)
    starts = starts if len(starts) else _repeats(codes, examples)
    if len(starts) <= FEWEST_STEPS:
        return None
    count = len(starts) - 1
    steps = np.searchsorted(starts, np.arange(len(rows)), "right") - 1  # -1 before the first, `count` after the last
    whole = slice(starts[0], starts[-1])
    made = np.bincount(steps[whole] * len(examples) + codes[whole], minlength=count * len(examples)).reshape(count, -1)
    usual = [code for code in np.flatnonzero(2 * np.count_nonzero(made, axis=0) > count).tolist() if examples[code]]
    calls = {code: call for code in usual if (call := examples[code])}
    if not calls:
        return None
    keys = {code: site_key(call) for code, call in calls.items()}
    anchor = max(calls, key=lambda code: (np.count_nonzero(made[:, code]), keys[code]))
    at_anchor = starts[0] + np.flatnonzero(codes[whole] == anchor)[::-1]
    positions = np.zeros(count, np.int64)
    positions[steps[at_anchor]] = history["index"][rows[at_anchor]]

    queued = np.array([bool(call and call.rules.queued) for call in examples])[codes]
    times = timeline.of(process, rows, codes, steps, count, queued)
    timed = ~np.isnan(times.work_s)
    kept = np.flatnonzero((positions > 0) & (timed if timed.any() else True))[-most:]
    return RankSteps(
        rank=rank,
        host=process.host,
        utc_offset_s=process.utc_offset_s,
        sites=tuple(sorted(set(keys.values()))),
        anchor=keys[anchor],
        message_peers=tuple(sorted({call.peer for call in calls.values() if call.peer is not None})),
        positions=_packed(positions, kept, "<i8"),
        began_ns=history["entered_ns"][rows[starts[kept]]].astype("<i8").tobytes(),
        step_s=_packed(times.step_s, kept),
        work_s=_packed(times.work_s, kept),
        with_host_s=_packed(times.with_host_s, kept),
        gpu_bound=_packed(times.gpu_bound, kept, "?"),
        stretches=_stretches(times.gaps, codes, examples, count, kept) if stretches else (),
    )


def site_key(call: Call) -> int:
    """Equal for ranks that do the same work, though in different groups and on different hosts."""
    return _site_key(call.signature.op, call.signature.label, len(call.group.members), call.stack)


@lru_cache(maxsize=4096)
def _site_key(op: str, label: str | None, group_size: int, stack: Stack | None) -> int:
    lines = [(os.path.basename(frame.file), frame.line) for frame in stack.outside_torch] if stack else []
    return zlib.crc32(ascii((op, label, group_size, lines)).encode())


def label(call: Call) -> Label:
    """Without its arguments, and with only the line to show."""
    text = describe.title(call)
    return Label((), text, op=call.signature.op, stack=innermost(call.stack))


@lru_cache(maxsize=4096)
def innermost(stack: Stack | None) -> Stack | None:
    return stack and Stack((stack.user or stack.outside_torch)[:1])


def _training_rows(process: Process) -> Table:
    """The calls of the busiest thread and of autograd's, since the newest loss. Another thread may wait for days."""
    history = process.history
    threads = history["thread"]
    native = [thread for thread, name in process.thread_names.items() if name == NATIVE_THREAD]
    counts = np.bincount(threads, minlength=max(native, default=0) + 1)
    counts[native] = 0
    wanted = np.zeros(len(counts), bool)
    wanted[[int(counts.argmax()), *native]] = True
    whole = history["id"] >= max(process.lost_before, history.whole_from)
    return np.flatnonzero(wanted[threads] & whole & ~history.having(State.REJECTED))


def _sites(process: Process, rows: Table) -> tuple[Table, list[Call | None]]:
    """A number for each row that is equal for the repeats of a call, whatever their sizes, and one call for each."""
    history = process.history
    firsts = rows[history.first_of_each_site(rows)]
    numbers: dict[object, int] = {}
    examples: list[Call | None] = []
    of_site = np.zeros(len(history.site_table), np.int64)
    for row, number, site in zip(firsts.tolist(), history["site"][firsts].tolist(), history.sites(firsts), strict=True):
        key = site.signature.op, site.signature.group, site.signature.peer, site.signature.label, site.stack
        if key not in numbers:
            numbers[key] = len(examples)
            examples.append(process.call_at(row))
        of_site[number] = numbers[key]
    return of_site[history["site"][rows]], examples


@lru_cache(maxsize=4096)
def _training_points(trace: Trace | None) -> tuple[bool, ...]:
    """In order: True for an optimizer's step, False for a backward pass."""
    return tuple(point.kind in _STEPS for point in trace or () if point.kind in (*_STEPS, PointKind.BACKWARD))


def _after_optimizer_steps(process: Process, rows: Table) -> Table:
    """The places in `rows` at which steps start. Of several optimizers, the first after a backward pass counts."""
    traces = process.traces.rows
    if not len(traces):
        return np.zeros(0, np.int64)
    objects = traces["trace"].tolist()
    of_trace = {
        key: _training_points(trace) for key, trace in dict(zip(map(id, objects), objects, strict=True)).items()
    }
    chosen = np.flatnonzero(np.isin(np.fromiter(map(id, objects), np.int64), [k for k, v in of_trace.items() if v]))
    points = [(at, is_step) for at in chosen.tolist() for is_step in of_trace[id(objects[at])]]
    at, is_step = np.array(points, np.int64).reshape(-1, 2).T
    after_backward = np.diff(is_step, prepend=1) > 0
    ends = at[after_backward if 4 * after_backward.sum() >= is_step.sum() else is_step > 0]
    starts = np.unique(process.history["id"][rows].searchsorted(traces["id"][ends]))
    return np.asarray(starts[(starts > 0) & (starts < len(rows))])


def _repeats(codes: Table, examples: list[Call | None]) -> Table:
    """With no optimizer, a step ends with the rarest call that keeps recurring. Barriers often mark rarer events."""
    counts = np.bincount(codes)
    last = np.zeros(len(counts), np.int64)
    last[codes] = np.arange(len(codes))
    first = np.zeros(len(counts), np.int64)
    first[codes[::-1]] = np.arange(len(codes))[::-1]
    candidates = [
        (counts[code] < PLENTY_OF_STEPS, _is_occasional(call), counts[code], -last[code], code)
        for code, call in enumerate(examples)
        if call and counts[code] > FEWEST_STEPS and 2 * (last[code] - first[code]) > len(codes)
    ]
    ends = np.flatnonzero(codes == min(candidates)[-1]) if candidates else np.zeros(0, np.int64)
    return np.asarray(ends[ends + 1 < len(codes)] + 1)


def _is_occasional(call: Call) -> bool:
    return call.signature.op in BARRIERS or "object" in describe.api(call)


def _stretches(
    gaps: timeline.Gaps, codes: Table, examples: list[Call | None], count: int, kept: Table
) -> tuple[Stretch, ...]:
    if not len(gaps.seconds):
        return ()
    _, firsts, of_code = np.unique([site_key(call) if call else -1 for call in examples], True, True)
    codes = firsts[of_code][codes]  # calls that other ranks could not tell apart become one
    pairs, inverse = np.unique(codes[gaps.after] * len(examples) + codes[gaps.before], return_inverse=True)
    lengths_s = gaps.seconds if gaps.with_host_s is None else gaps.seconds + gaps.with_host_s
    longest = np.argsort(-np.bincount(inverse, np.nan_to_num(lengths_s)), kind="stable")[:MOST_STRETCHES]
    found = []
    for pair in longest.tolist():
        after, before = (examples[code] for code in divmod(int(pairs[pair]), len(examples)))
        if after and before:
            seconds, with_host = (
                _packed(None if each is None else np.bincount(gaps.step, each * (inverse == pair), count), kept)
                for each in (gaps.seconds, gaps.with_host_s)
            )
            key = site_key(after) * 3 + site_key(before)
            found.append(Stretch(key, label(after), label(before), seconds, with_host))
    return tuple(found)


def _packed(by_step: Table | None, kept: Table, dtype: str = "<f4") -> bytes:
    return b"" if by_step is None else by_step[kept].astype(dtype).tobytes()
