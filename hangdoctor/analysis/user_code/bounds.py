"""Whether a branch sets a bound of a counting loop, as a resume from a checkpoint sets the first epoch."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence

from hangdoctor.analysis.user_code.effects import last_name, returned, unconditional
from hangdoctor.analysis.user_code.outline import Statement, statements_of

Variable = ast.Name | ast.Attribute


def of(loop: ast.AST) -> list[Variable]:
    """The variables of a `range` or a `while`. Empty if a value such as `len(data)` has a say, as it may differ too."""
    parts = [loop.test] if isinstance(loop, ast.While) else []
    if isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call) and last_name(loop.iter.func) == "range":
        parts = loop.iter.args
    nodes = [node for part in parts for node in ast.walk(part)]
    if any(isinstance(node, (ast.Call, ast.Subscript)) for node in nodes):
        return []
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    return [node for node in nodes if isinstance(node, Variable) and node not in owners]


def is_set_by(
    sources: Mapping[str, str], bound: Variable, loop: Statement, choice: Statement, arm: Sequence[ast.stmt]
) -> bool:
    """`arm` is the branch of `choice` that a rank took. No other assignment may come between it and the loop."""
    name, ran = last_name(bound), list(unconditional(arm))
    before = [each for each in _assignments(loop.scope, name) if each.lineno < loop.line]
    if choice.scope is loop.scope:
        return _end(choice) < loop.line and _has_last_word(choice, before) and _sets(sources, bound, ran)
    if before:
        return getattr(choice.scope, "name", "") in _called(ast.walk(before[-1])) and _sets_result(choice, ran)
    is_last = _has_last_word(choice, _assignments(choice.scope, name))
    return isinstance(bound, ast.Attribute) and is_last and _sets(sources, bound, ran)


def _sets(sources: Mapping[str, str], bound: Variable, ran: list[ast.AST]) -> bool:
    """An attribute may also be set by a function that the branch calls."""
    called = _called(ran) if isinstance(bound, ast.Attribute) else set()
    statements = (each.node for file in (sources if called else ()) for each in statements_of(sources, file))
    functions = (each for each in statements if isinstance(each, ast.FunctionDef) and each.name in called)
    inside = (node for function in functions for node in unconditional(function.body))
    return any(type(node) is type(bound) and _stored(node) == last_name(bound) for node in (*ran, *inside))


def _sets_result(choice: Statement, ran: list[ast.AST]) -> bool:
    """Whether the branch decides what its function returns."""
    names = {name for name in returned(choice.scope) if _has_last_word(choice, _assignments(choice.scope, name))}
    return any(isinstance(node, ast.Return) or _stored(node) in names for node in ran)


def _has_last_word(choice: Statement, assignments: Iterable[ast.stmt]) -> bool:
    """Whether none of them comes after the branch."""
    return all(each.lineno <= _end(choice) for each in assignments)


def _end(choice: Statement) -> int:
    return choice.node.end_lineno or 0


def _called(nodes: Iterable[ast.AST]) -> set[str | None]:
    return {last_name(node.func) for node in nodes if isinstance(node, ast.Call)}


def _assignments(scope: ast.AST, name: str | None) -> list[ast.stmt]:
    """In the order of their lines."""
    found = (node for node in ast.walk(scope) if isinstance(node, (ast.Assign, ast.AnnAssign)))
    return sorted((node for node in found if name in map(_stored, ast.walk(node))), key=lambda node: node.lineno)


def _stored(node: ast.AST) -> str | None:
    return last_name(node) if isinstance(node, Variable) and isinstance(node.ctx, ast.Store) else None
