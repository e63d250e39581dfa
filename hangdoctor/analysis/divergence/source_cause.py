"""What the source and two stacks say about a divergence: a cause if only one statement fits, and else candidates."""

from __future__ import annotations

import ast
from collections.abc import Container, Mapping

from hangdoctor.analysis.divergence.cause import Cause, MarkedLine, Reason, at, end_of_loop
from hangdoctor.analysis.divergence.position import Pair
from hangdoctor.analysis.divergence.window import Windows
from hangdoctor.analysis.knowledge import purposes
from hangdoctor.analysis.user_code import candidates
from hangdoctor.analysis.user_code.branches import Branch, find_branch
from hangdoctor.analysis.user_code.candidates import Candidate
from hangdoctor.analysis.user_code.outline import enclosing, spans, statement_at
from hangdoctor.model.stacks import Stack, package_of
from hangdoctor.model.traces import PointKind

MOST_LISTED = 5


def find(
    sources: Mapping[str, str], pair: Pair, maker: int | None, windows: Windows | None, cleared: Container[object]
) -> Cause:
    """`maker` is the side known to have made the extra call. In the `cleared` functions both took the same path."""
    first, second = (each.stack for each in pair)
    if first is None or second is None or first == second:
        return Cause(maker=maker)
    branch = find_branch(sources, (first, second), pair[0].previous_stack(), maker)
    if branch is None or _is_cleared(sources, branch, cleared):
        return Cause(maker=maker)
    maker = maker if branch.kind == "arms" else branch.maker
    stack, other = (first, second) if branch.maker == 0 else (second, first)
    rivals = _rivals(sources, branch, stack, other, cleared)
    is_in_handler = branch.kind == "except" and _is_in_handler(sources, branch, other)
    if is_in_handler or (branch.kind in ("if", "arms", "loop") and (branch.about_rank or not rivals)):
        reason = _end_of_loop(sources, branch, pair, windows) if branch.kind == "loop" else Reason(branch.kind)
        mark = MarkedLine(branch.file, branch.line, branch.lines)
        deviant = 1 - branch.maker if is_in_handler else None
        if reason is Reason.IF and branch.singles_out:
            deviant = branch.maker
        return Cause(reason, maker, mark, about_rank=branch.about_rank, deviant=deviant)
    if package_of(branch.file) is not None or not stack.user:
        return Cause(maker=maker)
    if not rivals or branch.about_rank:
        mark = MarkedLine(branch.file, branch.line, branch.lines, observed=False)
        return Cause(maker=maker, mark=mark, about_rank=branch.about_rank)
    suspects = [
        Candidate(branch.file, branch.line, {"arms": "if", "loop": "for"}.get(branch.kind, branch.kind)),
        *rivals,
    ]
    listed = ", ".join(f"{_name(each)} at {at(each.file, each.line)}" for each in suspects[:MOST_LISTED])
    more = f" and {len(suspects) - MOST_LISTED} more" if len(suspects) > MOST_LISTED else ""
    call = MarkedLine(stack.user[0].file, stack.user[0].line or 0, observed=False)
    return Cause(maker=maker, mark=call, details=(f"what may have sent them different ways: {listed}{more}",))


def _name(candidate: Candidate) -> str:
    return "the end of the loop" if candidate.keyword == "for" else f"the `{candidate.keyword}`"


def _rivals(
    sources: Mapping[str, str], branch: Branch, stack: Stack, other: Stack, cleared: Container[object]
) -> list[Candidate]:
    """The other statements that could have done it, by taking either rank round the other's call."""
    frames = [frame for frame in (*stack.user, *other.user) if (frame.file, frame.function) not in cleared]
    found = [each for each in candidates.around(sources, frames) if not _is_same(each, branch)]
    return [each for each in found if each.keyword != "if" or not _holds_both(sources, each, stack, other)]


def _is_cleared(sources: Mapping[str, str], branch: Branch, cleared: Container[object]) -> bool:
    statement = next(filter(None, (statement_at(sources, branch.file, line) for line in branch.lines)), None)
    return statement is not None and (branch.file, getattr(statement.scope, "name", "<module>")) in cleared


def _is_same(candidate: Candidate, branch: Branch) -> bool:
    return candidate.file == branch.file and candidate.line in (branch.line, *branch.lines)


def _holds_both(sources: Mapping[str, str], candidate: Candidate, stack: Stack, other: Stack) -> bool:
    """An `if` whose one branch both ranks are in has not parted them."""

    def arms(of: Stack) -> set[str]:
        paths = (enclosing(sources, frame) for frame in of.user if frame.file == candidate.file)
        return {part for path in paths for node, part in path if getattr(node, "lineno", 0) == candidate.line}

    return bool(arms(stack) & arms(other))


def _is_in_handler(sources: Mapping[str, str], branch: Branch, stack: Stack) -> bool:
    paths = (enclosing(sources, frame) for frame in stack.user if frame.file == branch.file)
    return any(
        isinstance(node, ast.ExceptHandler) and node.lineno in branch.lines for path in paths for node, _ in path
    )


def _end_of_loop(sources: Mapping[str, str], branch: Branch, pair: Pair, windows: Windows | None) -> Reason:
    loop = statement_at(sources, branch.file, branch.line)
    if loop is None:
        return Reason.LOOP_ENDED
    points = {point for _, point in windows[1 - branch.maker].training} if windows else set()
    inside = {point.kind for point in points if point.file == branch.file and spans(loop.node, point.line)}
    is_all_here = all(point.file == branch.file and spans(loop.scope, point.line) for point in points)
    call = pair[branch.maker].call
    if call and purposes.is_of_backward(call.site):
        inside.add(PointKind.BACKWARD)
    return end_of_loop(loop.node, inside, {point.kind for point in points} if is_all_here else inside)
