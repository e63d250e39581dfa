"""Which side of a divergence deviated. Where that is in doubt, none is named."""

from __future__ import annotations

from collections.abc import Sequence

from hangdoctor.analysis.divergence.cause import Cause, Reason
from hangdoctor.analysis.divergence.position import Side
from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.matching.collectives import CollectiveSequence
from hangdoctor.analysis.matching.process import CallKey, call_key
from hangdoctor.analysis.matching.worlds import Call, Process


def find_culprits(sequence: CollectiveSequence, sides: list[Side], cause: Cause, extra: Call | None) -> Sequence[int]:
    ranks = [[each.rank for each in side] for side in sides]
    away = [each.call for side in sides for each in side if each.call and not each.is_on(sequence)]
    made_by_most = extra is not None and _is_made_by_most(sequence, extra)
    # In a cycle of waits, those who are in the collective may be the only ones who did right.
    has_messages = any(call.signature.is_p2p for call in away)
    if away and (cause.mark is None or (has_messages and cause.deviant is None)) and not made_by_most:
        return []
    # The extra call is no fault if most of the job makes it, or if something befell the others.
    skippers_at_fault = made_by_most or (cause.maker is not None and cause.deviant == 1 - cause.maker)
    if minority := agreement.minority(ranks, len(sequence.group.members)):
        # As when their data ran out first.
        most_have_left = sides[0][0].call is None and cause.reason not in (Reason.IF, Reason.DECISION)
        return [] if cause.maker == 1 and (skippers_at_fault or most_have_left) else minority
    if cause.maker is None or len(ranks) != 2:
        return []
    deviant = 1 - cause.maker if skippers_at_fault else cause.deviant
    return [] if deviant is None else ranks[deviant]


def _is_made_by_most(sequence: CollectiveSequence, call: Call) -> bool:
    """Whether most ranks of the world make the extra call too, in their own groups."""
    key, world = call_key(call.site), sequence.group.world
    count = _times_made(call.process, key, call.id + 1)
    makers = [rank for process, rank in world.ranks.items() if count and process.counts[key] >= count]
    return len(makers) > world.size / 2 and any(rank not in sequence.group.members for rank in makers)


def _times_made(process: Process, key: CallKey, before: int) -> int | None:
    """Below that id; None if some of its calls are missing."""
    if process.lost_before or key not in process.counts:
        return None
    later = process.history.sites(process.history["id"] >= before)
    return process.counts[key] - sum(call_key(site) == key for site in later)
