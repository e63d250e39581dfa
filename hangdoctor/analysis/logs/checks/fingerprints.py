"""`TORCH_DISTRIBUTED_DEBUG=DETAIL` compared the ranks' calls and found a difference."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge.advice import SAME_CALLS
from hangdoctor.analysis.logs.context import GROUP_RANKS, Hearing
from hangdoctor.analysis.logs.mismatch import disagreement
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import Fingerprint


def find(hearing: Hearing) -> Iterator[Finding]:
    prints = hearing.of(Fingerprint)
    if not prints:
        return
    is_world = all(said.rank in (None, said.group_rank) for said in prints if said.own)
    calls: dict[int, Fingerprint] = {}
    for said in sorted(prints, key=lambda said: not said.own):
        calls.setdefault(said.group_rank, said)
    one_op = len({said.op for said in calls.values()}) == 1
    one_position = len({said.seq for said in calls.values()} - {None}) <= 1
    sides: dict[str, list[Fingerprint]] = {}
    for said in calls.values():
        text = f"{said.op} {said.dtypes or ''}{said.shapes}" if one_op and said.shapes else said.op
        sides.setdefault(text if one_position else f"{text} as call {said.seq}", []).append(said)
    labels = [
        Label(
            tuple(sorted(_global(same, is_world))),
            text,
            same[0].op,
            index=same[0].seq,
            stack=same[0].stack if same[0].own else None,
        )
        for text, same in sides.items()
    ]
    own = [said for said in prints if said.own] or prints
    if len(labels) < 2 or (one_op and not one_position):
        kind = Kind.OP_MISMATCH if one_position else Kind.MISSING_CALL
        message = (
            f"the ranks' calls differ at `{own[0].op}`"
            if one_position
            else "ranks have made different numbers of calls"
        )
        yield hearing.finding(kind, message, SAME_CALLS, on=own, proven=True, calls=labels)
        return
    yield disagreement(
        hearing,
        labels,
        "at one position" if own[0].seq is None else f"at call {own[0].seq}",
        size=hearing.size,
        on=own,
        proven=True,
        details=[GROUP_RANKS if own[0].rank is None else ""],
    )


def _global(prints: list[Fingerprint], is_world: bool) -> set[int]:
    if is_world:
        return {said.group_rank for said in prints}
    return {said.rank for said in prints if said.own and said.rank is not None}
