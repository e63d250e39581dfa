"""Why two sides diverged, as far as that is known."""

from __future__ import annotations

import ast
import os
from collections.abc import Mapping, Set
from dataclasses import dataclass
from enum import Enum

from hangdoctor.analysis.findings import labels
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.analysis.user_code import conditions
from hangdoctor.model.diagnosis import Excerpt
from hangdoctor.model.traces import PointKind


class Reason(Enum):
    UNKNOWN = "unknown"
    IN_FRAMEWORK = "in framework"  # its own loop sent them different ways
    FRAMEWORK_ENDED = "framework ended"  # its own loop ended sooner on one side
    IF = "if"  # one side made its call in a branch
    ARMS = "arms"  # each side made a call in its own branch
    BREAK = "break"
    CONTINUE = "continue"
    RETURN = "return"
    EXCEPT = "except"
    # A loop ended sooner on one side.
    DATA_ENDED = "data ended"
    STEPS_ENDED = "steps ended"
    ACCUMULATION_ENDED = "accumulation ended"
    LOOP_ENDED = "loop ended"
    # What the steps of training show.
    SKIPPED_STEP = "skipped step"
    NO_BACKWARD = "no backward"
    NO_SYNC = "no sync"
    CUT_GRAPH = "cut graph"
    LEFT_EARLY = "left early"  # one call of a library's function made fewer calls on one side
    DECISION = "decision"  # a branch with no call in it, which changed what a later line does


UNEVEN = (Reason.DATA_ENDED, Reason.STEPS_ENDED)
LOOP_ENDS = (*UNEVEN, Reason.ACCUMULATION_ENDED, Reason.LOOP_ENDED)
JUMPED = (Reason.BREAK, Reason.CONTINUE, Reason.RETURN, Reason.EXCEPT)


@dataclass(frozen=True, slots=True)
class MarkedLine:
    """The line to change, and the lines to show with it."""

    file: str
    line: int
    lines: tuple[int, ...] = ()
    observed: bool = True  # or else it is only a candidate


@dataclass(frozen=True, slots=True)
class Cause:
    reason: Reason = Reason.UNKNOWN  # never a guess
    maker: int | None = None  # the side that made a call which the other did not
    mark: MarkedLine | None = None
    details: tuple[str, ...] = ()
    extra_call: Call | None = None  # the first of them, where the calls went on pairing after it
    is_old: bool = False  # the extra calls are no longer known
    about_rank: bool = False  # the condition tests the rank
    bound: str = ""  # the variable that ends the loop, if the marked branch sets it
    deviant: int | None = None  # the side at fault, where the kind of cause says so without a majority


def end_of_loop(loop: ast.AST, inside: Set[PointKind], anywhere: Set[PointKind]) -> Reason:
    """From the steps of training that were passed inside the loop, and those that the job has at all."""
    if PointKind.DATA_END in inside and not conditions.counts(loop):
        return Reason.DATA_ENDED
    trains = PointKind.BACKWARD in inside
    if trains and PointKind.OPTIMIZER_STEP in anywhere - inside:
        return Reason.ACCUMULATION_ENDED
    if trains or conditions.is_over_data(loop) or conditions.is_over_steps(loop):
        return Reason.STEPS_ENDED if conditions.counts(loop) else Reason.DATA_ENDED
    return Reason.LOOP_ENDED


def excerpts_of(sources: Mapping[str, str], cause: Cause) -> tuple[Excerpt, ...]:
    mark = cause.mark
    return labels.excerpt(sources, mark.file, (mark.line, *mark.lines), mark.line, mark.observed) if mark else ()


def at(file: str, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}"


def ordinal(number: int) -> str:
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"
