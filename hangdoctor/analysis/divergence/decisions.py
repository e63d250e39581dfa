"""Finds a branch with no call in it that one rank took and the other did not, and that led to their divergence.

Such a branch sets a flag or a loop's bound, leaves a metric empty or cuts the graph, and later calls then differ.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from hangdoctor.analysis.divergence.cause import Cause, MarkedLine, Reason, at
from hangdoctor.analysis.divergence.window import Window, Windows
from hangdoctor.analysis.user_code import bounds, conditions, effects
from hangdoctor.analysis.user_code.outline import Statement, statement_at
from hangdoctor.model.traces import PointKind, TracePoint

COMPARED_CALLS = 400
RECENT_CALLS = 16
MOST_LISTED = 3
Arm = tuple[ast.stmt, ...]


@dataclass(slots=True)
class _TestResult:
    at: int  # the id of its trace
    file: str
    arm: Arm = ()  # empty if no branch was taken


@dataclass(frozen=True, slots=True)
class _TakenBranch:
    choice: Statement
    side: int  # the one that took the branch
    outcome: _TestResult


def find(sources: Mapping[str, str], windows: Windows, is_traced: Callable[[TracePoint], bool]) -> Cause | None:
    """One that was taken shortly before."""
    outcomes = [_outcomes(sources, window, is_traced) for window in windows]
    frames = [frame for each in windows if each.position.stack for frame in each.position.stack.user[:1]]
    names = {name for frame in frames for name in effects.names_in(statement_at(sources, frame.file, frame.line))}
    recent = [_start_of_recent(window) for window in windows]
    new = _new_decisions(outcomes, recent)
    found = {each.choice: each for each in new if effects.may_matter(each.choice, each.outcome.arm, names)}
    if not found:
        return None
    *others, last = sorted(found.values(), key=lambda each: each.outcome.at - windows[each.side].position.at)
    rank, other = windows[last.side].position.rank, windows[1 - last.side].position.rank
    file, line = last.outcome.file, last.choice.line
    details = [f"shortly before, rank {rank} went into the branch at {at(file, line)}; rank {other} did not"]
    if others:
        listed = ", ".join(at(each.outcome.file, each.choice.line) for each in others[::-1][:MOST_LISTED])
        details.append(f"their paths also differed at {listed}")
    about_rank = conditions.is_about_rank(last.choice.node)
    may_be_routine = about_rank and not recent[last.side]  # so early in the job, every errand of rank 0 is new
    lines = tuple(each.lineno for each in last.outcome.arm[:2])
    mark = MarkedLine(file, line, lines, observed=not others and not may_be_routine)
    return Cause(Reason.DECISION, None, mark, tuple(details), about_rank=about_rank)


def behind_loop(
    sources: Mapping[str, str], windows: Windows, is_traced: Callable[[TracePoint], bool], cause: Cause
) -> Cause:
    """Moves the mark from a loop that ended sooner on one rank to the one branch of the start-up that set its bound."""
    mark = cause.mark
    loop = statement_at(sources, mark.file, mark.line) if mark else None
    variables = bounds.of(loop.node) if loop else []
    if mark is None or loop is None or not variables or windows[0].start:
        return cause
    outcomes = [_outcomes(sources, window, is_traced) for window in windows]
    once = [choice for choice in outcomes[0] if all(len(each.get(choice, ())) == 1 for each in outcomes)]
    found = {
        choice: (side, variable)
        for choice in once
        if outcomes[0][choice][0].arm != outcomes[1][choice][0].arm
        for side in (1, 0)
        for variable in variables
        if bounds.is_set_by(sources, variable, loop, choice, outcomes[side][choice][0].arm)
    }
    if len(found) != 1:
        return cause
    [(choice, (side, variable))] = found.items()
    taken, name = outcomes[side][choice][0], ast.unparse(variable)
    rank, other = windows[side].position.rank, windows[1 - side].position.rank
    detail = f"rank {rank} set `{name}` in the branch at {at(taken.file, choice.line)}; rank {other} went another way"
    lines = (*(each.lineno for each in taken.arm[:2]), *([loop.line] if taken.file == mark.file else []))
    return replace(cause, mark=MarkedLine(taken.file, choice.line, lines), details=(detail, *cause.details), bound=name)


def _outcomes(
    sources: Mapping[str, str], window: Window, is_traced: Callable[[TracePoint], bool]
) -> dict[Statement, list[_TestResult]]:
    """For each `if`, what came of it each time."""
    outcomes: dict[Statement, list[_TestResult]] = {}
    statements: dict[TracePoint, Statement | None] = {}
    previous: dict[ast.AST, Statement | None] = {}  # by function, since a condition may span lines
    for trace_id, point in window.points():
        if point.kind is PointKind.ENTER:
            previous = {scope: each for scope, each in previous.items() if getattr(scope, "name", "") != point.function}
        if point.kind is not PointKind.LINE:
            continue
        if point not in statements:
            statements[point] = statement_at(sources, point.file, point.line) if is_traced(point) else None
        statement = statements[point]
        if statement is None or previous.get(statement.scope) is statement:
            continue
        previous[statement.scope] = statement
        if statement.parent in outcomes:
            outcomes[statement.parent][-1].arm = statement.arm
        if statement.is_choice:
            outcomes.setdefault(statement, []).append(_TestResult(trace_id, point.file))
    return outcomes


def _start_of_recent(window: Window) -> int:
    """The id from which on the last training step or two, or else the last few calls, were made."""
    passes = [trace_id for trace_id, point in window.training if point.kind is PointKind.BACKWARD]
    calls = window.position.process.history["id"][window.rows]
    return min(passes[-2] if len(passes) > 1 else window.end, calls[-RECENT_CALLS] if len(calls) > RECENT_CALLS else 0)


def _new_decisions(outcomes: list[dict[Statement, list[_TestResult]]], recent: list[int]) -> Iterator[_TakenBranch]:
    """A branch that ranks have long taken differently, as they do to log, has done no harm."""
    for side in (0, 1):
        for choice, own in outcomes[side].items():
            theirs = outcomes[1 - side].get(choice)
            if theirs is None and _has_come_near(choice, outcomes[1 - side]):
                theirs = [_TestResult(0, "")] * len(own)
            seen: set[Arm] = set()
            for mine, other in zip(own, theirs or (), strict=False):
                if mine.arm and mine.arm != other.arm and mine.arm not in seen:
                    seen.add(mine.arm)
                    if mine.at >= recent[side]:
                        yield _TakenBranch(choice, side, mine)


def _has_come_near(choice: Statement, theirs: Mapping[Statement, list[_TestResult]]) -> bool:
    """Whether an earlier branch kept the other rank from this `if`, rather than its not being that far yet."""
    earlier = (each for each in theirs if each.scope is choice.scope and each.line < choice.line)
    return any(each in choice.chain or _returns(theirs[each][-1].arm) for each in earlier)


def _returns(arm: Arm) -> bool:
    return bool(arm) and isinstance(arm[-1], ast.Return)
