"""Stacks show some ranks outside communication while the others wait, or all ranks in calls that cannot meet."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hangdoctor.analysis.knowledge import stack_patterns
from hangdoctor.analysis.logs.checks.nccl_p2p import CYCLE_HELP
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.analysis.logs.coverage import covered
from hangdoctor.analysis.logs.mismatch import disagreement
from hangdoctor.analysis.logs.rank_state import Stand, labels, ranks_at, stands, who
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import StacksDumped, TimedOut
from hangdoctor.model.ops import COLLECTIVES, RECV, SEND


def find(hearing: Hearing) -> Iterator[Finding]:
    everyone = stands(hearing)
    stopped = [stand for stand in everyone if stand.stopped]
    if 0 < len(stopped) < len(everyone):
        help = "continue it with `kill -CONT PID`, or end the debugger or the job control that stopped it"
        yield _stuck(hearing, stopped, [stand for stand in everyone if not stand.stopped], "stopped by a signal", help)
        return
    waiting = [stand for stand in everyone if stand.call or stand.hidden_wait]
    outside = [stand for stand in everyone if stand.thread and not stand.call and not stand.hidden_wait]
    if stopped or not waiting or any(stand.moving for stand in waiting):
        return
    if not outside:
        yield from _crossed(hearing, everyone)
    elif _surely_outside(outside, waiting):
        help = "find out what keeps it at that line; if it is only slow, raise the group's `timeout`"
        yield _stuck(hearing, outside, waiting, "outside communication", help)


def _surely_outside(outside: list[Stand], waiting: list[Stand]) -> bool:
    """On a GPU, any line can be the one at which a rank waits for an earlier call."""

    def plain(stand: Stand) -> bool:
        on_cpu = isinstance(stand.said, StacksDumped) and stand.said.uses_gpu is False
        return stand.thread is not None and (on_cpu or stack_patterns.activity(stand.thread.stack) is not None)

    if any(stand.moving for stand in outside):
        return False
    in_calls = any(stand.call for stand in waiting)
    return all(map(plain, outside)) or (in_calls and len(outside) < len(waiting))


def _stuck(hearing: Hearing, stuck: list[Stand], others: list[Stand], what: str, help: str) -> Finding:
    call = next((stand.call for stand in others if stand.call), None)
    message = f"{who(stuck)} {'is' if len(stuck) == 1 else 'are'} {what}"
    if call or any(stand.hidden_wait for stand in others):
        message += f" while {who(others)} {'waits' if len(others) == 1 else 'wait'}" + (f" in `{call}`" if call else "")
    unseen = (hearing.size or 0) - len(stuck) - len(others)
    return hearing.finding(
        Kind.RANK_STUCK,
        message,
        help,
        on=[stuck[0].said, others[0].said],
        culprits=ranks_at(stuck),
        waiting=ranks_at(others),
        calls=[*labels(stuck)[:4], *labels(others)],
        details=[_watched(stuck[0]), f"the stacks of {unseen} more ranks are missing" if unseen > 0 else ""],
    )


def _watched(stand: Stand) -> str:
    seconds = stand.said.watched_s if isinstance(stand.said, StacksDumped) else None
    return f"nothing moved in {seconds:.0f} s of sampling" if seconds else ""


def _crossed(hearing: Hearing, everyone: list[Stand]) -> Iterator[Finding]:
    """Ranks in different calls may all wait for one that is not heard, so this needs the whole world."""
    ranks = set(ranks_at(everyone))
    size = hearing.size or len(covered(hearing))
    if len(ranks) < 2 or ranks != set(range(size)) or not all(stand.call for stand in everyone):
        return
    if not any(isinstance(stand.said, TimedOut | StacksDumped) for stand in everyone):
        return
    ops = {stack_patterns.family(stand.call or "") for stand in everyone}
    on = [stand.said for stand in {stand.call: stand for stand in everyone}.values()]
    if ops in ({SEND}, {RECV}):
        message = f"all {size} ranks wait in `{everyone[0].call}`, so nobody makes the matching call"
        yield hearing.finding(Kind.WAIT_CYCLE, message, CYCLE_HELP, on=on, waiting=ranks, calls=labels(everyone))
    elif len(ops) > 1 and ops <= COLLECTIVES | set(stack_patterns.SET_UP):
        sides = [replace(label, text=label.op or "") for label in labels(everyone)]
        details = ["stacks do not show positions, and the calls may be on different groups"]
        yield disagreement(hearing, sides, "at the same time", size=size, on=on, proven=False, details=details)
