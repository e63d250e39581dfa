"""Turns one rank's trace into a tree of what it executed: functions, statements, iterations of loops, and calls."""

from __future__ import annotations

import ast
import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from hangdoctor.analysis.divergence.window import Window
from hangdoctor.analysis.user_code.outline import JUMPS, Statement, statement_at
from hangdoctor.model.evidence import Site
from hangdoctor.model.traces import PointKind, Trace, TracePoint

# Python reports these lines again on the way out of their blocks.
_REPORTED_AGAIN = (ast.With, ast.Try, *JUMPS)


@dataclass(eq=False, slots=True)
class TreeNode:
    """A loop's children are its iterations. Its last iteration is empty if the loop came to its end."""

    key: Hashable  # equal for the nodes of two ranks that do the same
    parent: TreeNode | None
    time: int  # its place in `Execution.nodes`
    statement: Statement | None = None
    point: TracePoint | None = None
    is_iteration: bool = False
    # Only the first line of a straight run of code is traced, so these may belong to the lines after it.
    steps: list[TreeNode] = field(default_factory=list)  # the functions and calls that it made
    children: list[TreeNode] = field(default_factory=list)  # the statements that ran inside it
    # The rest includes its steps and children.
    calls: int = 0
    first_call: int = 0  # an id
    is_unfinished: bool = False  # the rank is still in it at the divergence
    passed: frozenset[PointKind] = frozenset()  # of training

    def upwards(self) -> Iterator[TreeNode]:
        node: TreeNode | None = self
        while node is not None:
            yield node
            node = node.parent


@dataclass(slots=True)
class _RunningFunction:
    node: TreeNode
    current: TreeNode


class Execution:
    def __init__(self, sources: Mapping[str, str], window: Window, wanted: Callable[[TracePoint], bool]) -> None:
        self.sources, self.window = sources, window
        self.root = TreeNode(None, None, 0)
        self.nodes = [self.root]
        self._frames = [_RunningFunction(self.root, self.root)]
        history, last = window.position.process.history, window.position.call
        calls = zip(history["id"][window.rows].tolist(), history.sized_sites(window.rows), strict=True)
        kept: dict[int, Trace] = {}
        events: Iterable[tuple[int, Site | Trace]] = heapq.merge(window.traces, calls, key=lambda each: each[0])
        for call_id, event in events:
            if isinstance(event, Site):
                self._call(call_id, event)
                continue
            if id(event) not in kept:
                kept[id(event)] = tuple(filter(wanted, event))
            for point in kept[id(event)]:
                self._point(point)
        if last is not None:
            for node in self._call(last.id, last.site).upwards():
                node.is_unfinished = True

    def _new(self, key: Hashable, parent: TreeNode, into: list[TreeNode]) -> TreeNode:
        node = TreeNode(key, parent, len(self.nodes))
        into.append(node)
        self.nodes.append(node)
        return node

    def _call(self, call_id: int, site: Site) -> TreeNode:
        current = self._frames[-1].current
        call = self._new(_place_of(site), current, current.steps)
        for node in call.upwards():
            node.calls += 1
            node.first_call = node.first_call or call_id
        return call

    def _point(self, point: TracePoint) -> None:
        if point.kind is PointKind.LINE:
            if statement := statement_at(self.sources, point.file, point.line):
                self._move(self._frame_of(point), statement, point)
        elif point.kind is PointKind.ENTER:
            self._enter(point)
        elif point.kind is PointKind.LEAVE:
            self._frame_of(point)
            self._frames.pop()
        else:
            for node in self._frames[-1].current.upwards():
                if point.kind in node.passed:
                    break
                node.passed |= {point.kind}

    def _enter(self, point: TracePoint) -> _RunningFunction:
        current = self._frames[-1].current
        node = self._new((point.file, point.function), current, current.steps)
        self._frames.append(_RunningFunction(node, node))
        return self._frames[-1]

    def _frame_of(self, point: TracePoint) -> _RunningFunction:
        """A function that was running when the window began is entered at its first point."""
        key = point.file, point.function
        for depth in range(len(self._frames) - 1, 0, -1):
            if self._frames[depth].node.key == key:
                del self._frames[depth + 1 :]
                return self._frames[depth]
        return self._enter(point)

    def _move(self, frame: _RunningFunction, target: Statement, point: TracePoint) -> None:
        node = frame.node
        for statement in target.chain:
            last = node.children[-1] if node.children else None
            if last is not None and _goes_back(last, statement, target):
                return self._go_back(frame, node, target, point)
            if last is None or last.statement is not statement:
                last = self._new(statement, node, node.children)
                last.statement, last.point = statement, point
            node = last
            if statement.is_loop:
                is_header = statement is target
                if is_header and _has_broken_out(frame.current, node):
                    return None
                if not node.children or (is_header and node.children[-1].children):
                    self._iterate(node)
                node = node.children[-1]
        frame.current = node
        return None

    def _go_back(self, frame: _RunningFunction, node: TreeNode, target: Statement, point: TracePoint) -> None:
        """`while True` tests nothing, so its next iteration may begin with no report of its header."""
        while node is not frame.node and not node.is_iteration and node.parent is not None:
            node = node.parent
        is_endless = node.is_iteration and node.statement is not None and node.statement.is_endless
        if is_endless and node.parent is not None and not isinstance(target.node, _REPORTED_AGAIN):
            self._iterate(node.parent)
            self._move(frame, target, point)

    def _iterate(self, loop: TreeNode) -> None:
        iteration = self._new(len(loop.children), loop, loop.children)
        iteration.statement, iteration.point, iteration.is_iteration = loop.statement, loop.point, True


def _place_of(site: Site) -> Hashable:
    return site.stack and hash(site.stack.user)


def _goes_back(last: TreeNode, statement: Statement, target: Statement) -> bool:
    if last.statement is statement:
        return statement is target and not statement.is_loop and bool(last.children)
    return last.statement is not None and statement.line < last.statement.line


def _has_broken_out(current: TreeNode, loop: TreeNode) -> bool:
    is_break = current.statement is not None and isinstance(current.statement.node, ast.Break)
    return is_break and next(node.parent for node in current.upwards() if node.is_iteration) is loop
