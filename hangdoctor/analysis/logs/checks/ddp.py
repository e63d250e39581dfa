"""DistributedDataParallel says that parameters got no gradient, or that the ranks' models differ."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.logs.context import Hearing, minority
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import Remark, TimedOut, Topic
from hangdoctor.model.ranks import named

_SAME_MODEL = "build the same model, with the same frozen parameters, on every rank before wrapping it"


def find(hearing: Hearing) -> Iterator[Finding]:
    if unfinished := hearing.remarks(Topic.DDP_UNUSED, Topic.DDP_UNFINISHED):
        yield _unused(hearing, unfinished)
    elif hearing.of(TimedOut):
        return  # what DDP compares after a timeout is a buffer that was never filled
    elif counts := [remark for remark in hearing.remarks(Topic.DDP_COUNT) if int(remark.values[3]) > 0]:
        yield _counts(hearing, counts)
    elif shapes := hearing.remarks(Topic.DDP_SHAPE):
        yield _shapes(hearing, shapes)


def _rank(remark: Remark) -> int | None:
    return (
        remark.rank if remark.rank is not None or not remark.values or not remark.values[0] else int(remark.values[0])
    )


def _unused(hearing: Hearing, remarks: list[Remark]) -> Finding:
    ranks = {rank for remark in remarks if (rank := _rank(remark)) is not None}
    listed = [remark.values[1:] for remark in remarks if remark.values[1:]]
    names = max(listed, key=lambda names: not names[0].isdigit(), default=())
    shown = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
    return hearing.finding(
        Kind.DDP_UNUSED_PARAMETERS,
        f"{f'parameters {shown}' if names else 'some parameters'} get no gradient on {named(ranks)}",
        "use them in the loss, freeze them, or pass `find_unused_parameters=True`"
        + ("; TORCH_DISTRIBUTED_DEBUG=INFO prints their names" if not names or names[0].isdigit() else ""),
        on=remarks,
        proven=True,
        culprits=ranks if hearing.victims - ranks else (),  # otherwise the others may have been about to say the same
        calls=[Label(tuple(sorted(ranks)), "starts the next forward", stack=remarks[0].stack), *hearing.wait_labels()],
    )


def _counts(hearing: Hearing, remarks: list[Remark]) -> Finding:
    sides: dict[int, set[int]] = {}
    for remark in remarks:
        own, own_count, other, other_count = map(int, remark.values)
        sides.setdefault(own_count, set()).add(own)
        sides.setdefault(other_count, set()).add(other)
    is_world = all(remark.rank in (None, int(remark.values[0])) for remark in remarks)
    return hearing.finding(
        Kind.DDP_MODEL_MISMATCH,
        f"the ranks wrap models of {' and '.join(map(str, sorted(sides)[:4]))} parameters",
        _SAME_MODEL,
        on=remarks,
        proven=True,
        culprits=minority(sides, hearing.size) if is_world else (),
        calls=[
            Label(tuple(sorted(ranks)) if is_world else (), f"{count} parameters", stack=remarks[0].stack)
            for count, ranks in sides.items()
        ],
    )


def _shapes(hearing: Hearing, remarks: list[Remark]) -> Finding:
    """Each rank compares itself with rank 0, which may be the odd one."""
    _, index, sizes, aspect = remarks[0].values
    ranks = {rank for remark in remarks if (rank := _rank(remark)) is not None}
    agreeing = (hearing.victims | {0}) - ranks
    return hearing.finding(
        Kind.DDP_MODEL_MISMATCH,
        f"parameter {index} has {aspect} [{sizes.replace(',', ', ')}] on {named(ranks)}, and others on rank 0",
        _SAME_MODEL,
        on=remarks,
        proven=True,
        culprits=minority({"like rank 0": agreeing, "unlike": ranks}, hearing.size) if hearing.size else (),
        calls=[Label(tuple(sorted(ranks)), "wraps its model", stack=remarks[0].stack)] if remarks[0].stack else (),
    )
