"""The COLL lines of one communicator differ between its ranks, or stop early on some."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.knowledge.advice import WHERE_IT_IS
from hangdoctor.analysis.logs.communicators import joined, lines_lost
from hangdoctor.analysis.logs.context import LogContext, ranks_in
from hangdoctor.analysis.logs.mismatch import disagreement
from hangdoctor.model.diagnosis import Citation, Finding, Kind, Label
from hangdoctor.model.log_events import Communicator, NcclCall
from hangdoctor.model.ranks import doing

Calls = dict[int, tuple[NcclCall, int]]  # by position: the call and its line


def find(context: LogContext) -> Iterator[Finding]:
    damaged = lines_lost(context)
    comms = [(members, calls) for members in joined(context) if (calls := _aligned(members, damaged))]
    for members, calls in comms:
        for position in sorted({position for some in calls for position in some}):
            if len({some[position][0] for some in calls if position in some}) > 1:
                yield _mismatch(context, members, calls, position)
                return
    if not damaged:
        yield from _behind(context, comms)


def _aligned(members: list[Communicator], damaged: bool) -> list[Calls] | None:
    """By `opCount` where it rises with every call, as a lost line then shifts nothing; else counted from creation."""
    counted = not damaged and all(comm.group_rank is not None for comm in members)
    rising = all(len(set(comm.collectives.op_counts)) == len(comm.collectives.op_counts) for comm in members)
    by_op_count = rising and not any(comm.messages.total for comm in members)
    if not counted and not by_op_count:
        return None
    aligned = []
    for comm in members:
        tail = comm.collectives
        first = tail.total - len(tail.calls) + 1
        positions = tail.op_counts if by_op_count else range(first, tail.total + 1)
        aligned.append(dict(zip(positions, zip(map(_comparable, tail.calls), tail.lines, strict=True), strict=True)))
    return aligned


def _comparable(call: NcclCall) -> NcclCall:
    return replace(call, root=0) if call.root and call.op not in agreement.ROOTED else call


def _text(call: NcclCall) -> str:
    extras = [f"root {call.root}"] * (call.op in ("broadcast", "reduce")) + [call.reduce_op] * (call.reduce_op != "sum")
    return " ".join([f"{call.op} {call.dtype}[{call.count}]", *extras])


def _mismatch(context: LogContext, members: list[Communicator], calls: list[Calls], position: int) -> Finding:
    sides: dict[NcclCall, list[Communicator]] = {}
    cited: dict[NcclCall, Citation] = {}
    for comm, some in zip(members, calls, strict=True):
        if position in some:
            call, line = some[position]
            sides.setdefault(call, []).append(comm)
            cited.setdefault(call, Citation(comm.file, line, f"pid {comm.pid} on {comm.host}: {_text(call)}"))
    labels = [Label(ranks_in(same), _text(call), call.op) for call, same in sides.items()]
    where = f"at one position of a communicator of {members[0].size}"
    return disagreement(context, labels, where, size=members[0].size, on=cited.values(), proven=False)


def _behind(context: LogContext, comms: list[tuple[list[Communicator], list[Calls]]]) -> Iterator[Finding]:
    """Ranks that never enqueue a call in which others time out, and that are ahead of nobody anywhere."""
    ahead = {comm.rank for comm in context.events_of(Communicator) if comm.messages.total} | set(context.victims)
    lags = []
    for members, calls in comms:
        last = [max(some, default=-1) for some in calls]
        leaders = [index for index, position in enumerate(last) if position > min(last)]
        ahead |= {members[index].rank for index in leaders}
        if leaders and len(members) == members[0].size and {members[index].rank for index in leaders} & context.victims:
            missed = min(position for position in calls[leaders[0]] if position > min(last))
            lags.append((members, [members[index] for index in leaders], calls[leaders[0]][missed]))
    for members, leading, (call, line) in lags:
        if late := set(ranks_in(members)) - ahead:
            yield context.finding(
                Kind.MISSING_CALL,
                f"{doing(late, 'never enqueues')} the `{call.op}` in which the others time out",
                WHERE_IT_IS,
                on=[Citation(leading[0].file, line, _text(call)), *context.symptoms[:1]],
                culprits=late,
                calls=[Label(tuple(sorted(late)), "no call"), Label(ranks_in(leading), _text(call), call.op)],
            )
            return
