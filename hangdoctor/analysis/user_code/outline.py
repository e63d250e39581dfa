"""The statements of the job's source files: which one a line belongs to, and which stand around it."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from hangdoctor.model.stacks import Frame

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
JUMPS = (ast.Break, ast.Continue, ast.Return)
Path = list[tuple[ast.AST, str]]  # the statements around a line within its function, outermost first, and which part


@dataclass(frozen=True, eq=False)
class Statement:
    """Its parent is the nearest `if`, `match`, loop or handler: one that decides whether it runs. `with` does not."""

    node: ast.stmt | ast.ExceptHandler
    scope: ast.AST  # its function, class or module
    parent: Statement | None = None
    arm: tuple[ast.stmt, ...] = ()  # the block of the parent that it lies in
    in_finally: bool = False

    @property
    def line(self) -> int:
        return self.node.lineno

    @cached_property
    def chain(self) -> tuple[Statement, ...]:
        """Its parents, outermost first, and itself."""
        return (*(self.parent.chain if self.parent else ()), self)

    @cached_property
    def is_loop(self) -> bool:
        return isinstance(self.node, LOOPS)

    @property
    def is_choice(self) -> bool:
        return isinstance(self.node, (ast.If, ast.Match))

    @property
    def is_endless(self) -> bool:
        return isinstance(self.node, ast.While) and isinstance(self.node.test, ast.Constant)

    @cached_property
    def inline_body(self) -> list[ast.stmt]:
        """A body on the line of its header, as in `if done: break`. A trace of lines cannot tell whether it ran."""
        node = self.node
        header = node.test if isinstance(node, (ast.If, ast.While)) else getattr(node, "iter", None)
        body: list[ast.stmt] = getattr(node, "body", [])
        return body if header is not None and body[0].lineno == header.end_lineno else []


def statement_at(sources: Mapping[str, str], file: str, line: int | None) -> Statement | None:
    return _statements(sources.get(file, "")).get(line or 0)


def statements_of(sources: Mapping[str, str], file: str) -> list[Statement]:
    return list(dict.fromkeys(_statements(sources.get(file, "")).values()))


@lru_cache(maxsize=32)
def _statements(text: str) -> dict[int, Statement]:
    by_line: dict[int, Statement] = {}
    tree = tree_of(text)
    waiting = [Statement(node, tree) for node in reversed(tree.body)] if tree else []
    while waiting:
        statement = waiting.pop()
        lines = range(statement.line, (statement.node.end_lineno or 0) + 1)
        if isinstance(statement.node, ast.ExceptHandler):
            for line in lines:  # its header also runs for an exception that it does not catch
                by_line.pop(line, None)
        else:
            by_line.update(dict.fromkeys(lines, statement))
        waiting.extend(reversed([each for each in _inner(statement) if each.node not in statement.inline_body]))
    return by_line


def _inner(outer: Statement) -> Iterator[Statement]:
    node = outer.node
    blocks = [(part, getattr(node, part, [])) for part in ("body", "handlers", "orelse", "finalbody")]
    for part, block in [*blocks, *(("case", case.body) for case in getattr(node, "cases", ()))]:
        decides = outer.is_choice or isinstance(node, ast.ExceptHandler) or (outer.is_loop and part == "body")
        arm = tuple(block)
        for child in block:
            if isinstance(node, SCOPES):
                yield Statement(child, node)
            elif decides:
                yield Statement(child, outer.scope, outer, arm, outer.in_finally)
            else:
                yield Statement(child, outer.scope, outer.parent, outer.arm, outer.in_finally or part == "finalbody")


def enclosing(sources: Mapping[str, str], frame: Frame) -> Path:
    """The statements around a frame's line, within its function."""
    node: ast.AST | None = tree_of(sources.get(frame.file, ""))
    path: Path = []
    while node is not None and frame.line:
        inside = (
            (part, child)
            for part in ("body", "orelse", "finalbody", "handlers", "cases")
            for child in getattr(node, part, ())
            if spans(child, frame.line)
        )
        part, child = next(inside, ("", None))
        if child is not None:
            path = [(node, part)] if isinstance(node, SCOPES) else [*path, (node, part)]
        node = child
    return path


def spans(node: ast.AST, line: int) -> bool:
    first, last = (node.body[0], node.body[-1]) if isinstance(node, ast.match_case) else (node, node)
    return bool(getattr(first, "lineno", 0) <= line <= (getattr(last, "end_lineno", 0) or 0))


@lru_cache(maxsize=32)
def tree_of(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
