"""Finds the training loop in a process's calls, and counts its steps."""

from __future__ import annotations

from collections import Counter

from hangdoctor.analysis.knowledge import purposes
from hangdoctor.analysis.matching.process import CallKey, call_key
from hangdoctor.analysis.matching.worlds import Process

WINDOW = 2000


def anchor(process: Process, before: int) -> CallKey | None:
    """A call that the loop makes once in each step, judged by the calls below that id."""
    history = process.history
    call_keys = [call_key(site) for site in history["site"][history["id"] < before][-WINDOW:].tolist()]
    first_bucket = next((each for each in reversed(call_keys) if each[1] == purposes.FIRST_BUCKET), None)
    if first_bucket is not None:
        return first_bucket
    for end in range(len(call_keys), max(len(call_keys) - 4, 0), -1):  # the last few calls may lie outside the loop
        for period in range(1, end // 2 + 1):
            if call_keys[end - period] != call_keys[end - 2 * period]:
                continue
            step = call_keys[end - period : end]
            if step == call_keys[end - 2 * period : end - period] and (once := _once(step, call_keys[:end])):
                return once
    return None


def _once(step: list[CallKey], call_keys: list[CallKey]) -> CallKey | None:
    """Of the calls that come once in the step, the one that the loop made first."""
    counts = Counter(step)
    if len(step) == 1 and len(set(call_keys[-200:])) > 1 and _is_inner_loop(step[0], call_keys):
        return None
    return next((each for each in call_keys if counts[each] == 1), None)


def _is_inner_loop(only: CallKey, call_keys: list[CallKey]) -> bool:
    """Whether one call repeats in runs of equal length between others, as it does in a loop over parameters."""
    breaks = [number for number, each in enumerate(call_keys) if each != only and call_keys[number - 1] == only]
    return len(breaks) >= 3


def made(process: Process, mark: CallKey, before: int) -> int | None:
    """How often it made that call below that id; None if some of its calls are missing."""
    if process.lost_before or mark not in process.counts:
        return None
    later = process.history["site"][process.history["id"] >= before].tolist()
    return process.counts[mark] - sum(call_key(site) == mark for site in later)
