"""Finds the call that one side inserted, from which on the ranks' calls pair off by one.

Ranks may rightly reach one collective from different lines, so this only ever explains a fault that is already known.
"""

from __future__ import annotations

from dataclasses import dataclass

from hangdoctor.analysis.knowledge import purposes
from hangdoctor.analysis.knowledge.purposes import Purpose
from hangdoctor.analysis.matching.collectives import CollectiveSequence
from hangdoctor.analysis.matching.process import CallKey, call_key
from hangdoctor.model.stacks import Stack

MOST_SIDES = 4
MOST_SHIFT = 64
MOST_TRIES = 200
CONVINCING_RUN = 4


@dataclass(frozen=True, slots=True)
class Shift:
    position: int
    extra: frozenset[int]  # the ranks that made calls there which the others did not
    calls: int


def find_shift(sequence: CollectiveSequence, position: int) -> Shift | None:
    """The first place, up to that position, from which the sides agree again once some calls are left out."""
    runs = _runs(sequence, position)
    if len(runs) < 2:
        return None
    (usual, usual_ranks), *others = sorted(runs.items(), key=lambda pair: -len(pair[1]))[:MOST_SIDES]
    shifts = []
    for run, ranks in others:
        if found := _compare(usual[1], run[1], usual[2], position - usual[0]):
            offset, count = found
            shifts.append(Shift(usual[0] + offset, frozenset(usual_ranks if count > 0 else ranks), abs(count)))
    return min(shifts, key=lambda shift: shift.position, default=None)


Run = tuple[int, tuple[int, ...], frozenset[int]]  # first position, numbered calls, the calls that pass for any


def _runs(sequence: CollectiveSequence, position: int) -> dict[Run, list[int]]:
    """Each distinct run of call sites, from the first position that all ranks still have."""
    runs = {}
    for rank in sorted(sequence.reached):
        if process := sequence.group.world.process(rank):
            rows = process.history.on(sequence.number)
            indices = process.history["index"][rows]
            breaks = [n + 1 for n in (indices[1:] != indices[:-1] + 1).nonzero()[0] if indices[n + 1] <= position]
            rows = rows[max(breaks, default=0) :]
            if len(rows) and process.history["index"][rows[0]] <= position:
                runs[rank] = int(process.history["index"][rows[0]]), process.history, rows
    start = max((first for first, _, _ in runs.values()), default=0)
    numbers: dict[CallKey, int] = {}
    by_site: dict[int, int] = {}
    numbered: dict[int, tuple[int, ...]] = {}
    for rank, (first, history, rows) in runs.items():
        sites = history.sites(rows[start - first : position - first + MOST_SHIFT])
        for site in {id(site): site for site in sites}.values():
            by_site[id(site)] = numbers.setdefault(call_key(site), len(numbers))
        numbered[rank] = tuple([by_site[id(site)] for site in sites])
    wild = frozenset(number for (_, _, stack), number in numbers.items() if _matches_any_call(stack))
    ranks_by_run: dict[Run, list[int]] = {}
    longest = {calls[: position - start + 1]: calls for calls in sorted(numbered.values(), key=len)}
    for rank, calls in numbered.items():
        ranks_by_run.setdefault((start, longest[calls[: position - start + 1]], wild), []).append(rank)
    return ranks_by_run


def _matches_any_call(stack: Stack | None) -> bool:
    """Under DDP's `Join`, a rank that has run out of data answers each of the others' calls from one line."""
    return stack is None or purposes.of_stack(stack) is Purpose.JOIN


def _compare(a: tuple[int, ...], b: tuple[int, ...], wild: frozenset[int], last: int) -> tuple[int, int] | None:
    """The offset of the first shift, and how many calls `a` has more there. `last` is the offset of the fault."""
    in_a, in_b = set(a), set(b)
    # Two sites that have met, and that neither side shares with the other, are two roles in one collective.
    met = set(zip(a[:last], b[:last], strict=False))
    roles = {(x, y) for x, y in met if x not in in_b and y not in in_a}

    def run(i: int, j: int) -> float:
        for length, (x, y) in enumerate(zip(a[i : last + 1 + max(i - j, 0)], b[j:], strict=False)):
            if x != y and (x, y) not in roles and x not in wild and y not in wild:
                return length
        return float("inf")

    offset = 0
    for _ in range(MOST_TRIES):
        agreeing = run(offset, offset)
        if agreeing == float("inf"):
            return None
        offset += int(agreeing)
        unshifted = min(run(offset + 1, offset + 1), last - offset - 1)
        for count in (sign * size for size in range(1, MOST_SHIFT) for sign in (1, -1)):
            i, j = offset + max(count, 0), offset + max(-count, 0)
            if i < len(a) and j < len(b) and a[i] == b[j] and run(i, j) >= max(unshifted + 1, CONVINCING_RUN):
                return offset, count
        offset += 1
    return None
