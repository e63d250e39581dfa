"""Reads the source to find the statement that sent two sides apart. It explains a fault and never makes one."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from hangdoctor.model.stacks import Frame, Stack

_ABOUT_RANK = re.compile(r"rank|is_\w*(main|master|leader|chief|zero|primary|root)|process_index|master_process", re.I)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
Path = list[tuple[ast.AST, str]]  # the statements around a line within its function, outermost first, and which part


@dataclass(frozen=True, slots=True)
class Branch:
    """A statement that sent two sides apart. Side `maker` made a call that the other skipped, or else it is `arms`."""

    kind: str  # if, arms (each side took its own arm of an `if`), loop, break, continue, return, except
    maker: int
    file: str
    lines: tuple[int, ...]
    line: int
    about_rank: bool = False
    singles_out: bool = False  # its test picks out one rank


def find_branch(
    sources: Mapping[str, str], stacks: tuple[Stack, Stack], before: Stack | None, maker: int | None = None
) -> Branch | None:
    """`before` is the last call that both sides made; `maker` the side known to have made the extra call."""
    frames = [stack.outside_torch[::-1] for stack in stacks]
    depth = _shared_length(*frames)
    a, b = (side[depth] if depth < len(side) else None for side in frames)
    paths = [enclosing(sources, frame) if frame else [] for frame in (a, b)]
    order = [0, 1]
    previous = None
    if a and b and (a.file, a.function) == (b.file, b.function) and a.line and b.line:
        shared = _shared_length(*paths)
        paths = [path[shared:] for path in paths]
        if all(paths) and paths[0][0][0] is paths[1][0][0] and isinstance(test := paths[0][0][0], ast.If):
            body = 0 if paths[0][0][1] == "body" else 1
            return _guard("arms", body, a, test, (a.line, b.line))
        earlier = before.outside_torch[::-1] if before else ()
        if len(earlier) > depth and earlier[:depth] == frames[0][:depth] and earlier[depth].function == a.function:
            previous = earlier[depth].line
        lines = (a.line, b.line)  # the call that comes first after the last common one is the likelier extra
        order.sort(key=lambda side: (lines[side] <= (previous or 0), lines[side]))
    sides = order if maker is None else [maker]
    guards = {side: _innermost_guard(sources, side, frames[side][depth:], paths[side]) for side in sides}
    by_rank = next((guard for guard in guards.values() if guard and guard.about_rank), None)
    if by_rank or not (a and b and (a.file, a.function) == (b.file, b.function)):
        return by_rank or next((guard for guard in guards.values() if guard), None)
    for side in sides:
        if left := _left_loop(side, (a, b)[side], paths[side], previous):
            return guards[side] or left
    first = sides[0]
    skipped = guards[first] or _jump_past(sources, first, frames[first][depth:], (a, b)[1 - first], previous)
    return skipped or next((guard for guard in guards.values() if guard), None)


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _innermost_guard(sources: Mapping[str, str], side: int, frames: tuple[Frame, ...], own: Path) -> Branch | None:
    """An `if` around this side's call that is not around the other's. One about the rank wins, then the user's."""
    guards = [
        _guard("if", side, frame, node, (frame.line or 0,), taken=part == "body")
        for depth, frame in enumerate(frames)
        for node, part in (own if depth == 0 else enclosing(sources, frame))
        if isinstance(node, ast.If) and part in ("body", "orelse") and "__name__" not in ast.unparse(node.test)
        if frame.package is None or (depth == 0 and own) or _picks_one_rank(node)
    ]
    return next((guard for guard in guards if guard.about_rank), guards[0] if guards else None)


def _guard(kind: str, side: int, frame: Frame, node: ast.If, lines: tuple[int, ...], *, taken: bool = True) -> Branch:
    about_rank = bool(_ABOUT_RANK.search(ast.unparse(node.test)))
    singles_out = taken and _picks_one_rank(node)
    return Branch(kind, side, frame.file, (node.lineno, *lines), node.lineno, about_rank, singles_out)


def _picks_one_rank(node: ast.If) -> bool:
    def picks(test: ast.expr) -> bool:
        if isinstance(test, ast.BoolOp):
            return isinstance(test.op, ast.And) and any(map(picks, test.values))
        if isinstance(test, ast.Compare):
            return isinstance(test.ops[0], (ast.Eq, ast.In)) and bool(_ABOUT_RANK.search(ast.unparse(test.left)))
        text = ast.unparse(test)
        return not isinstance(test, ast.UnaryOp) and bool(_ABOUT_RANK.search(text)) and "is_" in text

    return picks(node.test)


def _left_loop(side: int, frame: Frame, own: Path, previous: int | None) -> Branch | None:
    """This side is still in a loop that the other has left."""
    loops = [node for node, part in own if isinstance(node, _LOOPS) and part == "body"]
    loops = [loop for loop in loops if previous is not None and loop.lineno <= previous <= (loop.end_lineno or 0)]
    if not loops:
        return None
    for jump, guard in _jumps(loops[0].body, None):
        if isinstance(jump, (ast.Break, ast.Return)):
            return _jump(side, frame, jump, guard)
    return Branch("loop", side, frame.file, (loops[-1].lineno, frame.line or 0), loops[-1].lineno)


def _jump_past(
    sources: Mapping[str, str], side: int, frames: tuple[Frame, ...], other: Frame, previous: int | None
) -> Branch | None:
    """An `except`, `continue` or `return` by which the other side may have got round this side's call."""
    for depth, frame in enumerate(frames):
        path = enclosing(sources, frame) if frame.package is None or depth == 0 else []
        line = frame.line or 0
        for node, part in reversed(path):
            handlers = node.handlers if isinstance(node, ast.Try) and part == "body" else []
            for handler in (each for each in handlers if not isinstance(each.body[-1], ast.Raise)):
                if depth or not node.lineno <= (other.line or 0) <= handler.lineno or (other.line or 0) < line:  # type: ignore[attr-defined]
                    lines = (line, handler.lineno, handler.body[-1].lineno)
                    return Branch("except", side, frame.file, lines, handler.lineno)
        start = previous if depth == 0 and previous and previous < line else 0
        for node, part in reversed(path):
            earlier = [each for each in getattr(node, part, []) if (each.end_lineno or 0) < line]
            for jump, guard in _jumps(earlier, None):
                if jump.lineno > start:
                    return _jump(side, frame, jump, guard)
    return None


def _jump(side: int, frame: Frame, jump: ast.stmt, guard: ast.If | ast.ExceptHandler | None) -> Branch:
    kind = "except" if isinstance(guard, ast.ExceptHandler) else type(jump).__name__.lower()
    about_rank = isinstance(guard, ast.If) and bool(_ABOUT_RANK.search(ast.unparse(guard.test)))
    lines = (jump.lineno, frame.line or 0, *([guard.lineno] if guard else []))
    return Branch(kind, side, frame.file, lines, jump.lineno, about_rank)


def _jumps(
    statements: list[ast.stmt], guard: ast.If | ast.ExceptHandler | None, *, in_inner_loop: bool = False
) -> Iterator[tuple[ast.stmt, ast.If | ast.ExceptHandler | None]]:
    for statement in statements:
        leaves_loop = isinstance(statement, (ast.Break, ast.Continue)) and not in_inner_loop
        if leaves_loop or isinstance(statement, ast.Return):
            yield statement, guard
        elif not isinstance(statement, _SCOPES):
            inner = in_inner_loop or isinstance(statement, _LOOPS)
            for part in ("body", "orelse", "finalbody"):
                near = statement if isinstance(statement, ast.If) else guard
                yield from _jumps(getattr(statement, part, []), near, in_inner_loop=inner)
            for handler in getattr(statement, "handlers", ()):
                yield from _jumps(handler.body, handler, in_inner_loop=inner)


def enclosing(sources: Mapping[str, str], frame: Frame) -> Path:
    """The statements around a frame's line, within its function."""
    node: ast.AST | None = _tree(sources.get(frame.file, ""))
    path: Path = []
    while node is not None and frame.line:
        inside = (
            (part, child)
            for part in ("body", "orelse", "finalbody", "handlers", "cases")
            for child in getattr(node, part, ())
            if _spans(child, frame.line)
        )
        part, child = next(inside, ("", None))
        if child is not None:
            path = [(node, part)] if isinstance(node, _SCOPES) else [*path, (node, part)]
        node = child
    return path


def _spans(node: ast.AST, line: int) -> bool:
    first, last = (node.body[0], node.body[-1]) if isinstance(node, ast.match_case) else (node, node)
    return bool(getattr(first, "lineno", 0) <= line <= (getattr(last, "end_lineno", 0) or 0))


@lru_cache(maxsize=32)
def _tree(text: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
