"""Tells a block that can change which calls come later from one that only prints, logs or saves."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence, Set

from hangdoctor.analysis.user_code.outline import JUMPS, SCOPES, Statement, spans

_MODE_CHANGES = frozenset({"eval", "train", "requires_grad_", "detach_", "no_sync", "no_grad", "set_grad_enabled"})
_ADDITIONS = frozenset({"append", "extend", "insert", "add", "update", "pop", "remove", "clear", "setdefault"})


def may_matter(choice: Statement, arm: Sequence[ast.stmt], names_at_call: Set[str]) -> bool:
    """`names_at_call` are the names on the user's lines that led to the call."""
    read_elsewhere = {
        node.id
        for node in ast.walk(choice.scope)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and not spans(choice.node, node.lineno)
    }
    arguments = getattr(choice.scope, "args", None)
    parameters = {each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)} if arguments else set()
    for node in unconditional(arm):
        if isinstance(node, (*JUMPS, ast.Raise)):
            return True
        is_target = isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))
        if is_target and _root(node) in (read_elsewhere if isinstance(node, ast.Name) else read_elsewhere | parameters):
            return True
        if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            is_passed_on = method.attr in _ADDITIONS and _root(method) in returned(choice.scope)
            if method.attr in _MODE_CHANGES or last_name(method.value) in names_at_call or is_passed_on:
                return True
    return False


def names_in(statement: Statement | None) -> set[str]:
    """Of a simple statement. `self` and the modules that every line uses say nothing."""
    is_simple = statement is not None and not hasattr(statement.node, "body")
    nodes = ast.walk(statement.node) if statement and is_simple else ()
    return {name for node in nodes if (name := last_name(node))} - {"self", "torch", "dist", "distributed"}


def unconditional(block: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """An inner `if` is judged by itself, and only if it was taken."""
    waiting = list(block)
    while waiting:
        node = waiting.pop()
        if not isinstance(node, (ast.If, ast.Match, *SCOPES)):
            yield node
            waiting.extend(ast.iter_child_nodes(node))


def returned(scope: ast.AST) -> set[str]:
    returns = (node for node in ast.walk(scope) if isinstance(node, ast.Return))
    return {node.id for each in returns for node in ast.walk(each) if isinstance(node, ast.Name)}


def _root(node: ast.AST) -> str | None:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def last_name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
