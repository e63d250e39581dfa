"""A rank loses a peer or the store although nobody timed out: some process left. The text does not say which."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import FIND_LINE
from hangdoctor.analysis.knowledge.stack_patterns import call_in, family
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import Topic
from hangdoctor.model.ranks import doing, named


def find(hearing: Hearing) -> Iterator[Finding]:
    if hearing.waits or hearing.remarks(Topic.CANCELLED, Topic.INTERRUPTED, Topic.HEARTBEAT_LOST):
        return
    exits = hearing.remarks(Topic.EXITING)
    left = {said.rank for said in exits if said.rank is not None}
    # At the end of a healthy job, too, a rank's monitor can find the store gone just before its own exit.
    lost = hearing.remarks(Topic.PEER_LOST) or [
        said
        for said in hearing.remarks(Topic.STORE_LOST)
        if said.stack or "Error" in said.text or (exits and said.rank not in left)
    ]
    if not lost:
        return
    ranks = {said.rank for said in lost if said.rank is not None}
    call = call_in(lost[0].stack)
    what = "the store" if lost[0].topic is Topic.STORE_LOST else f"its peer {lost[0].values[0]}".rstrip()
    yield hearing.finding(
        Kind.RANK_EXITED,
        f"{doing(ranks, 'loses')} {what}{f' in `{call}`' if call else ''}: another process has left or died",
        f"read the other ranks' logs; wait for all async work, and leave only after a `barrier`; {FIND_LINE}",
        on=[*lost[:2], *exits[:1]],
        waiting=ranks,
        calls=[Label(tuple(sorted(ranks)), call, family(call), stack=lost[0].stack)] if call else (),
        details=[f"{named(left - ranks)} reached the end of the program" if left - ranks else ""],
    )
