"""Stacks show some ranks outside communication while the others wait, or all ranks in calls that cannot meet."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hangdoctor.analysis.knowledge import activities, stack_patterns
from hangdoctor.analysis.knowledge.activities import Activity
from hangdoctor.analysis.knowledge.advice import TAKE_TURNS
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.analysis.logs.coverage import covered
from hangdoctor.analysis.logs.mismatch import disagreement
from hangdoctor.analysis.logs.rank_state import RankState, labels, ranks_at, states, who
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import StacksDumped, TimedOut
from hangdoctor.model.ops import COLLECTIVES, RECV, SEND


def find(context: LogContext) -> Iterator[Finding]:
    everyone = states(context)
    stopped = [state for state in everyone if state.stopped]
    if 0 < len(stopped) < len(everyone):
        help = Activity.STOPPED.help.format(pid=stopped[0].event.pid or "PID")
        yield _stuck(context, stopped, [state for state in everyone if not state.stopped], Activity.STOPPED.text, help)
        return
    waiting = [state for state in everyone if state.call or state.hidden_wait]
    outside = [state for state in everyone if state.thread and not state.call and not state.hidden_wait]
    if stopped or not waiting or any(state.moving for state in waiting):
        return
    if not outside:
        yield from _all_in_calls(context, everyone)
    elif _surely_outside(outside, waiting):
        activity = activities.of_stack(outside[0].thread.stack) if outside[0].thread else None
        yield _stuck(context, outside, waiting, "outside communication", (activity or Activity.ASLEEP).help)


def _surely_outside(outside: list[RankState], waiting: list[RankState]) -> bool:
    """On a GPU, any line can be the one at which a rank waits for an earlier call."""

    def plain(state: RankState) -> bool:
        on_cpu = isinstance(state.event, StacksDumped) and state.event.uses_gpu is False
        return state.thread is not None and (on_cpu or activities.of_stack(state.thread.stack) is not None)

    if any(state.moving for state in outside):
        return False
    in_calls = any(state.call for state in waiting)
    return all(map(plain, outside)) or (in_calls and len(outside) < len(waiting))


def _stuck(context: LogContext, stuck: list[RankState], others: list[RankState], what: str, help: str) -> Finding:
    call = next((state.call for state in others if state.call), None)
    message = f"{who(stuck)} {'is' if len(stuck) == 1 else 'are'} {what}"
    if call or any(state.hidden_wait for state in others):
        message += f" while {who(others)} {'waits' if len(others) == 1 else 'wait'}" + (f" in `{call}`" if call else "")
    unseen = (context.size or 0) - len(stuck) - len(others)
    return context.finding(
        Kind.RANK_STUCK,
        message,
        help,
        on=[stuck[0].event, others[0].event],
        culprits=ranks_at(stuck),
        waiting=ranks_at(others),
        calls=[*labels(stuck)[:4], *labels(others)],
        details=[_watched(stuck[0]), f"the stacks of {unseen} more ranks are missing" if unseen > 0 else ""],
    )


def _watched(state: RankState) -> str:
    seconds = state.event.watched_s if isinstance(state.event, StacksDumped) else None
    return f"nothing moved in {seconds:.0f} s of sampling" if seconds else ""


def _all_in_calls(context: LogContext, everyone: list[RankState]) -> Iterator[Finding]:
    """Ranks in different calls may all wait for one whose stack is missing, so this needs the whole world."""
    ranks = set(ranks_at(everyone))
    size = context.size or len(covered(context))
    if len(ranks) < 2 or ranks != set(range(size)) or not all(state.call for state in everyone):
        return
    if not any(isinstance(state.event, TimedOut | StacksDumped) for state in everyone):
        return
    ops = {stack_patterns.family(state.call or "") for state in everyone}
    on = [state.event for state in {state.call: state for state in everyone}.values()]
    if ops in ({SEND}, {RECV}):
        message = f"all {size} ranks wait in `{everyone[0].call}`, so nobody makes the matching call"
        yield context.finding(Kind.WAIT_CYCLE, message, TAKE_TURNS, on=on, waiting=ranks, calls=labels(everyone))
    elif len(ops) > 1 and ops <= COLLECTIVES | set(stack_patterns.SET_UP):
        sides = [replace(label, text=label.op or "") for label in labels(everyone)]
        details = ["stacks do not show positions, and the calls may be on different groups"]
        yield disagreement(context, sides, "at the same time", size=size, on=on, proven=False, details=details)
