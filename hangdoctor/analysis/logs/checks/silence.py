"""All ranks but one time out, and the log is known to cover the one that says nothing."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import WHERE_IT_IS
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.analysis.logs.coverage import covered, unheard
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.dumped import Dumped
from hangdoctor.model.log_events import GroupProgress, Reaped, Signalled, StacksDumped, TextRead, Threw, TimedOut, Topic

_CALM_LINES = 3  # a log that starts with fewer may have lost the silent rank's lines with its head
_TIME_TO_SPEAK_S = 3


def find(hearing: Hearing) -> Iterator[Finding]:
    silent = unheard(hearing)
    if len(silent) != 1 or not hearing.waits or not silent <= covered(hearing):
        return
    rank = min(silent)
    if _may_have_spoken(hearing, rank) or not _had_its_chance(hearing, rank):
        return
    wait = hearing.waits[0]
    call = f"`{wait.op}`" if wait.op else "a call"
    position = "" if wait.said.seq is None else f" at call {wait.said.seq} of {wait.group_text.replace('its', 'their')}"
    roots = {said.rank for said in hearing.of(Reaped) if said.first} - {None, rank}
    ends = [said for said in (*hearing.of(Reaped), *hearing.of(Signalled)) if said.rank in (rank, None)]
    yield hearing.finding(
        Kind.MISSING_CALL,
        f"rank {rank} is the only one that never reports a wait, while the others time out in {call}{position}",
        WHERE_IT_IS,
        on=[wait.said, *[said for said in ends if isinstance(said, Signalled) or said.rank == rank][:1]],
        culprits=[rank],
        calls=[Label((rank,), "silent to the end"), *hearing.wait_labels()],
        details=[
            "this rests on its silence: a rank that was ended just before its own timeout looks the same",
            "the launcher's `Root Cause` is only the first process that it saw die" if roots else "",
        ],
    )


def _may_have_spoken(hearing: Hearing, rank: int) -> bool:
    if hearing.remarks(Topic.FOLDED, Topic.HEARTBEAT_LOST):
        return True
    known = {(said.rank, getattr(said, "seq", None)) for said in hearing.of(TimedOut)}
    for said in hearing.symptoms:  # a wait without a speaker could be this rank's, unless it is another's echo
        group_rank = getattr(said, "group_rank", None)
        echo = group_rank is not None and (group_rank, getattr(said, "seq", None)) in known
        if said.rank is None and not echo and (isinstance(said, TimedOut) or said.stack or not hearing.victims):
            return True
    if any(threw.rank is None and threw.known for threw in hearing.of(Threw)):
        return True
    own = (*hearing.of(Threw), *hearing.of(StacksDumped), *hearing.of(Dumped), *hearing.remarks(Topic.DAMAGED))
    pending = (said for said in hearing.of(GroupProgress) if said.enqueued != said.completed)
    died = (said for said in hearing.of(Reaped) if said.signal not in ("SIGTERM", "SIGKILL"))
    return any(said.rank == rank for said in (*own, *pending, *died))


def _had_its_chance(hearing: Hearing, rank: int) -> bool:
    """The launcher ends the others once one has died, and users cut logs."""
    files = {said.file for said in hearing.symptoms}
    whole = all(read.calm_lines >= _CALM_LINES for read in hearing.of(TextRead) if read.file in files)
    signalled = [said for said in hearing.of(Signalled) if said.rank in (rank, None)]
    timeouts = [wait.said.clock_s for wait in hearing.waits if wait.said.clock_s is not None]
    ends = [said.clock_s for said in signalled if said.clock_s is not None]
    had_time = bool(timeouts and ends) and min(ends) - min(timeouts) >= _TIME_TO_SPEAK_S
    if not whole:
        return had_time and len({said.pid for said in hearing.of(Signalled)}) == 1
    # Gloo closes its connections at a timeout, which wakes every rank that waits.
    return had_time or hearing.waits[0].said.backend == "gloo" or (not (timeouts and ends) and len(hearing.victims) > 1)
