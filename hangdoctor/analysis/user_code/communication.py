"""The calls in the user's files that cannot run without communicating, and so without being on a recorded stack."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from hangdoctor.analysis.user_code.effects import last_name
from hangdoctor.analysis.user_code.names import Names, Scope
from hangdoctor.analysis.user_code.outline import SCOPES

MOST_DEPTH = 16
_OF_TORCH = re.compile(
    r"torch\.distributed\.(?:distributed_c10d\.|nn\.|nn\.functional\.|_functional_collectives\.)?"
    r"(_?(?:all_gather|all_reduce|all_to_all|broadcast|gather|reduce|reduce_scatter|scatter|i?send|i?recv)"
    r"(?:_(?:into|tensor|single|base|object|list|coalesced|autograd))*|(?:monitored_)?barrier|batch_isend_irecv)"
)
_TRANSPARENT = ("no_grad", "inference_mode", "enable_grad", "autocast", "staticmethod", "record_function")
_STOPS = ("exit", "_exit", "quit")
_MAY_SKIP = (*SCOPES, ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True, slots=True)
class CommunicatingCall:
    file: str
    line: int
    last_line: int
    function: str  # of torch.distributed: the first that it reaches
    direct: bool  # or else through functions of the user's


def communicating_calls(sources: Mapping[str, str]) -> list[CommunicatingCall]:
    return _calls_in(frozenset(sources.items()))


@lru_cache(maxsize=2)  # `--provoke` judges the same files once for each accident
def _calls_in(sources: frozenset[tuple[str, str]]) -> list[CommunicatingCall]:
    reach = _Reach(Names(dict(sources)))
    return [
        CommunicatingCall(scope.file, call.lineno, call.end_lineno or call.lineno, *reached)
        for scope in reach.names.scopes
        for call in scope.calls
        if (reached := reach.of_call(call, scope, 0))
    ]


class _Reach:
    """Which function of torch.distributed a call is sure to reach."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self._of_functions: dict[Scope, str | None] = {}

    def of_call(self, call: ast.Call, scope: Scope, depth: int) -> tuple[str, bool] | None:
        called = self.names.meaning(call.func, scope)
        if isinstance(called, str):
            return (found[1], True) if (found := _OF_TORCH.fullmatch(called)) else None
        if called is None or depth > MOST_DEPTH:
            return None
        if called not in self._of_functions:
            self._of_functions[called] = None  # for a function that calls itself
            reached = (self.of_call(each, called, depth + 1) for each in _certain_calls(called.node))
            self._of_functions[called] = next((each[0] for each in reached if each), None)
        function = self._of_functions[called]
        return (function, False) if function else None


def _certain_calls(function: ast.AST) -> Iterator[ast.Call]:
    """Those that every call of the function makes. A decorator may skip or cache it, and a generator does not start."""
    if not isinstance(function, ast.FunctionDef):
        return
    decorators = (each.func if isinstance(each, ast.Call) else each for each in function.decorator_list)
    is_generator = any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(function))
    if is_generator or any(last_name(each) not in _TRANSPARENT for each in decorators):
        return
    for statement in _flattened(function.body):
        if not hasattr(statement, "body") and not isinstance(statement, (ast.Match, ast.Assert)):
            yield from _evaluated(statement)
        if not isinstance(statement, SCOPES) and any(map(_leaves, ast.walk(statement))):
            return


def _flattened(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield from _flattened(statement.body) if isinstance(statement, ast.With) else [statement]


def _evaluated(statement: ast.stmt) -> Iterator[ast.Call]:
    waiting: list[ast.AST] = [statement]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Call):
            yield node
        if not isinstance(node, _MAY_SKIP):
            waiting.extend(ast.iter_child_nodes(node))


def _leaves(node: ast.AST) -> bool:
    return isinstance(node, (ast.Return, ast.Raise)) or (isinstance(node, ast.Call) and last_name(node.func) in _STOPS)
