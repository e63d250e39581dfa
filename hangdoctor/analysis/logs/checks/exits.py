"""A rank loses a peer or the store although nobody timed out: some process left. The text does not say which."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import FIND_LINE
from hangdoctor.analysis.knowledge.stack_patterns import call_in, family
from hangdoctor.analysis.logs.context import LogContext, ranks_in
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import MessageKind
from hangdoctor.model.ranks import doing, named


def find(context: LogContext) -> Iterator[Finding]:
    other_causes = context.messages(MessageKind.CANCELLED, MessageKind.INTERRUPTED, MessageKind.HEARTBEAT_LOST)
    if context.timed_out_calls or other_causes:
        return
    exits = context.messages(MessageKind.EXITING)
    left = set(ranks_in(exits))
    # At the end of a healthy job, too, a rank's monitor can find the store gone just before its own exit.
    lost = context.messages(MessageKind.PEER_LOST) or [
        event
        for event in context.messages(MessageKind.STORE_LOST)
        if event.stack or "Error" in event.text or (exits and event.rank not in left)
    ]
    if not lost:
        return
    ranks = set(ranks_in(lost))
    call = call_in(lost[0].stack)
    what = "the store" if lost[0].message_kind is MessageKind.STORE_LOST else f"its peer {lost[0].values[0]}".rstrip()
    yield context.finding(
        Kind.RANK_EXITED,
        f"{doing(ranks, 'loses')} {what}{f' in `{call}`' if call else ''}: another process has left or died",
        f"read the other ranks' logs; wait for all async work, and leave only after a `barrier`; {FIND_LINE}",
        on=[*lost[:2], *exits[:1]],
        waiting=ranks,
        calls=[Label(tuple(sorted(ranks)), call, family(call), stack=lost[0].stack)] if call else (),
        details=[f"{named(left - ranks)} reached the end of the program" if left - ranks else ""],
    )
