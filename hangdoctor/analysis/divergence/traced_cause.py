"""Names the statement at which two ranks' traces went apart, so that one made calls which the other did not."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice

from hangdoctor.analysis.divergence import differences, slips
from hangdoctor.analysis.divergence.cause import Cause, MarkedLine, Reason, at, end_of_loop, ordinal
from hangdoctor.analysis.divergence.differences import Difference
from hangdoctor.analysis.divergence.execution import Execution, TreeNode
from hangdoctor.analysis.divergence.window import Window, Windows
from hangdoctor.analysis.matching.worlds import Call
from hangdoctor.analysis.user_code import conditions
from hangdoctor.analysis.user_code.outline import JUMPS, Statement, statement_at
from hangdoctor.model.facts import NATIVE_THREAD
from hangdoctor.model.traces import OF_CODE, TracePoint


class TracedPaths:
    """Of two ranks, through the user's functions that lead to their calls on one group."""

    def __init__(self, sources: Mapping[str, str], windows: Windows) -> None:
        self.sources, self.windows = sources, windows
        self.ranks = [window.position.rank for window in windows]
        self.untraced = [each for window in windows for each in window.position.process.traces.untraced]

    @cached_property
    def executions(self) -> list[Execution]:
        sites = {id(site): site for each in self.windows for site in each.position.process.history.sites(each.rows)}
        stacks = {site.stack for site in sites.values()} | {window.position.stack for window in self.windows}
        callers = {(frame.file, frame.function) for stack in stacks if stack for frame in stack.user}

        def wanted(point: TracePoint) -> bool:
            return point.kind not in OF_CODE or ((point.file, point.function) in callers and self.is_traced(point))

        return [Execution(self.sources, window, wanted) for window in self.windows]

    def is_traced(self, point: TracePoint) -> bool:
        own = (each for each in self.untraced if (each.file, each.function) == (point.file, point.function))
        return not any(each.first <= point.line <= each.last for each in own)

    @cached_property
    def cleared(self) -> set[object]:
        """The functions, by file and name, in which the trace would have shown the cause."""
        seen = {node.key for each in self.executions for node in each.nodes if isinstance(node.key, tuple)}
        is_whole = not any(window.start for window in self.windows)
        return {*(seen - {(each.file, each.function) for each in self.untraced})} if is_whole else set()

    @cached_property
    def _unsettled(self) -> list[Difference]:
        return [] if any(map(_has_several_threads, self.windows)) else differences.unsettled(*self.executions)

    def first_unmatched(self) -> tuple[int, Call] | None:
        """The side and the call from which on calls pair up wrongly, if both ranks ran the same lines there."""
        first = next(iter(self._unsettled), None)
        if first is None or first.is_open or not first.in_steps:
            return None
        if self.windows[0].start and not (_began_in_step(first) and slips.were_in_step(self.windows, first)):
            return None
        maker = 0 if first.surplus > 0 else 1
        call = self._first_call(first, maker)
        return (maker, call) if call else None

    def cause(self) -> Cause | None:
        found = self._unsettled
        if not found:
            return None
        if self.windows[0].start and not _began_in_step(found[0]):
            return slips.cause(self.sources, self.windows, found[0])
        # A rank that lags may stop anywhere, also in one of two branches that make equally many calls.
        chosen = found[-1] if found[-1].is_open and not all(map(found[-1].calls, (0, 1))) else found[0]
        cause = self._explain(chosen)
        if cause is None or cause.mark is None:
            return None
        is_local = cause.about_rank or cause.reason in (Reason.EXCEPT, Reason.RETURN, Reason.CONTINUE)
        if self.windows[0].start and not is_local and not slips.were_in_step(self.windows, chosen):
            return slips.cause(self.sources, self.windows, chosen)
        if not chosen.is_open and cause.maker is not None:
            cause = replace(cause, extra_call=self._first_call(chosen, cause.maker))
        earlier = self._explain(found[0]) if found[0] is not chosen else None
        if earlier is not None and earlier.mark is not None and earlier.mark != cause.mark:
            note = f"their numbers of calls already differed, from {at(earlier.mark.file, earlier.mark.line)} on"
            cause = replace(cause, details=(*cause.details, note))
        return cause

    def _explain(self, difference: Difference) -> Cause | None:
        surplus = difference.surplus
        maker = None if not surplus else 0 if surplus > 0 else 1
        if difference.is_open and not all(map(difference.calls, (0, 1))):
            maker = 0 if difference.calls(0) else 1
        for explain in (self._loop, self._choice, self._one_line_if, self._exception):
            if cause := explain(difference, maker):
                return cause
        return None

    def _loop(self, difference: Difference, maker: int | None) -> Cause | None:
        if maker is None:
            return None
        going_on, ended = difference.after[maker], difference.after[1 - maker]
        loop, statement, point = ended.parent, ended.statement, ended.point
        if not (ended.is_iteration and loop and statement and point) or statement.is_endless or ended.children:
            return None
        if not going_on.children or ended.is_unfinished or self._handler(difference, 1 - maker):
            return None
        reason = end_of_loop(statement.node, loop.passed, self.executions[1 - maker].root.passed)
        count = f" after {len(loop.children) - 1} of them" if self._saw_start(loop) else ""
        detail = (
            f"rank {self.ranks[maker]} began another iteration of the loop at {at(point.file, statement.line)}; "
            f"on rank {self.ranks[1 - maker]} it ended{count}"
        )
        return Cause(reason, maker, self._mark(point.file, statement.line, (), difference, maker), (detail,))

    def _choice(self, difference: Difference, maker: int | None) -> Cause | None:
        statement, point = difference.inside[0].statement, difference.inside[0].point
        if statement is None or point is None or not statement.is_choice or difference.in_steps:
            return None
        if differences.arm_of(difference.inside[0]) is differences.arm_of(difference.inside[1]):
            return None
        calls = [sum(each.calls for each in node.children) for node in difference.inside]
        for side in (0, 1) if maker is None else (1 - maker, maker):
            jump = self._last_jump(difference.inside[side])
            if jump is not None and not (side == maker and calls[side]):
                return self._jump(difference, side, jump, maker)
        if not any(calls):
            return None
        return self._branch(difference, statement, maker, both=all(calls))

    def _one_line_if(self, difference: Difference, maker: int | None) -> Cause | None:
        node = difference.after[0]
        statement = node.statement
        if statement is None or maker is None or not statement.is_choice or not statement.inline_body:
            return None
        if difference.in_steps and difference.inside[0] is node:
            return self._branch(difference, statement, maker, both=False)
        last = statement.inline_body[-1]
        jump = Statement(last, statement.scope, statement)
        is_taken = isinstance(last, JUMPS) and not _runs_into_handler(difference, 1 - maker)
        return self._jump(difference, 1 - maker, jump, maker) if is_taken else None

    def _branch(self, difference: Difference, statement: Statement, maker: int | None, *, both: bool) -> Cause:
        taker = maker or 0
        node, (rank, other) = difference.inside[taker], (self.ranks[taker], self.ranks[1 - taker])
        file = node.point.file if node.point else ""
        lines = [line for side in (0, 1) if (line := self._line_of_call(difference, side, statement))]
        first = node.children[0].statement if node.children else None
        in_body = first is None or first.arm == tuple(getattr(statement.node, "body", ()))
        what = f"went into the branch at {at(file, statement.line)}{self._when(node)}; rank {other} did not"
        if both or not in_body:
            what = f"and rank {other} went different ways at {at(file, statement.line)}{self._when(node)}"
        is_singled_out = not both and in_body and conditions.picks_one_rank(statement.node)
        return Cause(
            Reason.ARMS if both else Reason.IF,
            maker,
            MarkedLine(file, statement.line, tuple(lines)),
            (f"rank {rank} {what}",),
            about_rank=conditions.is_about_rank(statement.node),
            deviant=maker if is_singled_out else None,
        )

    def _last_jump(self, choice: TreeNode) -> Statement | None:
        """That in which the branch that it took ends. Python may report a jump out of a `with` under another line."""
        ran = [each for each in choice.children if each.statement and not each.statement.in_finally]
        if not ran or ran[-1].statement is None or ran[-1].point is None or choice.is_unfinished:
            return None
        if ran[-1].statement.is_choice and (inner := self._last_jump(ran[-1])):
            return inner
        last = ran[-1].statement.arm[-1]
        return statement_at(self.sources, ran[-1].point.file, last.lineno) if isinstance(last, JUMPS) else None

    def _jump(self, difference: Difference, side: int, jump: Statement, maker: int | None) -> Cause:
        """`side` took the jump. That is the side with fewer calls, unless the jump led to the extra ones."""
        maker, node = 1 - side if maker is None else maker, difference.after[side]
        keyword, file = type(jump.node).__name__.lower(), node.point.file if node.point else ""
        guard = next(each for each in reversed(jump.chain) if each.is_choice)
        about_rank = conditions.is_about_rank(guard.node)
        detail = (
            f"rank {self.ranks[side]} took the `{keyword}` at {at(file, jump.line)}{self._when(node)}; "
            f"rank {self.ranks[1 - side]} did not"
        )
        mark = self._mark(file, jump.line, (guard.line,), difference, maker)
        is_news = keyword != "break" and not about_rank and self._is_first(side, node, jump)
        return Cause(Reason(keyword), maker, mark, (detail,), about_rank=about_rank, deviant=side if is_news else None)

    def _exception(self, difference: Difference, maker: int | None) -> Cause | None:
        handlers = [self._handler(difference, side) for side in (0, 1)]
        side = 0 if handlers[0] else 1
        handler = handlers[side]
        if all(handlers) or handler is None or handler.statement is None or handler.point is None:
            return None
        file, line = handler.point.file, handler.statement.line
        lines = [line, *(each.statement.line for each in handler.children[-1:] if each.statement)]
        exception, before = handler.point.exception or "an exception", self.executions[side].nodes[handler.time - 1]
        what = f"caught {exception} at {at(file, line)}{self._when(handler)}"
        if before.statement and isinstance(before.statement.node, ast.Raise) and before.point:
            lines += [before.statement.line] if before.point.file == file else []
            what = f"raised {exception} at {at(before.point.file, before.statement.line)}{self._when(before)}"
        detail = f"rank {self.ranks[side]} {what}; rank {self.ranks[1 - side]} did not"
        maker = 1 - side if maker is None or difference.calls(1 - side) else maker
        mark = self._mark(file, line, tuple(lines), difference, maker)
        if exception == "StopIteration" and maker != side:
            return Cause(Reason.DATA_ENDED, maker, mark, (detail,))
        return Cause(Reason.EXCEPT, maker, mark, (detail,), deviant=side)

    def _handler(self, difference: Difference, side: int) -> TreeNode | None:
        """If that side's next statement lies in a handler, or is a `raise` that leads to one."""
        later = islice(self.executions[side].nodes, difference.since[side] + 1, None)
        own = {id(node) for node in difference.own[side]}
        for node in (node for node in later if node.statement is not None and not node.statement.in_finally):
            assert node.statement is not None
            if isinstance(node.statement.node, ast.ExceptHandler):
                return node
            arm = next((each.statement.arm for each in node.upwards() if id(each) in own and each.statement), ())
            if not (difference.inside[side].children and arm and isinstance(arm[-1], ast.Raise)):
                return None
        return None

    def _mark(self, file: str, line: int, lines: tuple[int, ...], difference: Difference, maker: int) -> MarkedLine:
        near = next(filter(None, (statement_at(self.sources, file, each) for each in (line, *lines))), None)
        call_line = self._line_of_call(difference, maker, near)
        return MarkedLine(file, line, (*lines, *([call_line] if call_line else [])))

    def _first_call(self, difference: Difference, side: int) -> Call | None:
        first = next((node.first_call for node in difference.own[side] if node.calls), None)
        return self.windows[side].position.process.call(first) if first else None

    def _line_of_call(self, difference: Difference, side: int, near: Statement | None) -> int | None:
        """Of that side's first call in the difference, in the function of that statement."""
        call = self._first_call(difference, side)
        for frame in call.stack.user if call and call.stack and near else ():
            statement = statement_at(self.sources, frame.file, frame.line)
            if statement is not None and near is not None and statement.scope is near.scope:
                return frame.line
        return None

    def _when(self, node: TreeNode) -> str:
        """The counts are the loops' own, so each is given only if the trace holds that loop's start."""
        counted = []
        for each in (each for each in node.upwards() if each.is_iteration):
            if each.parent and each.statement and each.point and node.point and self._saw_start(each.parent):
                line, number = each.statement.line, each.parent.children.index(each) + 1
                counted.append(
                    (number, f"line {line}" if each.point.file == node.point.file else at(each.point.file, line))
                )
        shown = [each for each in counted if each[0] > 1][-2:] or counted[-1:]
        return "".join(f", in the {ordinal(number)} iteration of the loop at {loop}" for number, loop in shown)

    def _saw_start(self, loop: TreeNode) -> bool:
        """Tracing begins with the first group, which a loop that is running at that time began before."""
        first = next(iter(self.windows[0].position.process.world_memberships), None)
        frames = first.stack.user if first and first.stack else ()
        running = [each for frame in frames if (each := statement_at(self.sources, frame.file, frame.line))]
        return not self.windows[0].start and not any(loop.statement in each.chain for each in running)

    def _is_first(self, side: int, choice: TreeNode, jump: Statement) -> bool:
        """Whether the rank had always gone past that branch before, and the other rank has never taken it."""
        own = self.executions[side].nodes[: choice.time]
        arms = (each.statement.arm for each in (*own, *self.executions[1 - side].nodes) if each.statement)
        was_tested = any(each.statement is choice.statement for each in own)
        return was_tested and bool(jump.arm) and not any(arm is jump.arm for arm in arms)


def _runs_into_handler(difference: Difference, side: int) -> bool:
    """As it would not after a jump, though it may after an exception in the lines that follow the `if`."""
    first = next((node.statement for node in difference.own[side] if node.statement), None)
    return first is not None and isinstance(first.node, ast.ExceptHandler)


def _began_in_step(first: Difference) -> bool:
    """Ranks whose calls had slipped before the window begin it at different places of the program."""
    return any(node.is_iteration and node.key != 0 for node in first.after[0].upwards())


def _has_several_threads(window: Window) -> bool:
    process, last = window.position.process, window.position.call
    threads = {*process.history["thread"][window.rows].tolist(), *([last.thread] if last else [])}
    return sum(process.thread_names.get(thread) != NATIVE_THREAD for thread in threads) > 1
