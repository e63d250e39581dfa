"""Two ranks of one communicator use one GPU."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.logs.context import GROUP_RANKS, Hearing
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import Topic
from hangdoctor.model.ranks import named


def find(hearing: Hearing) -> Iterator[Finding]:
    remarks = hearing.remarks(Topic.DUPLICATE_GPU)
    if not remarks:
        return
    pairs = [(remark, int(remark.values[0]), int(remark.values[1])) for remark in remarks if remark.values[0]]
    if all(remark.rank in (None, own) for remark, own, _ in pairs):
        ranks = {rank for _, *pair in pairs for rank in pair}
    else:  # a subgroup, whose numbers are its own
        ranks = {remark.rank for remark, _, _ in pairs if remark.rank is not None}
    buses = sorted({remark.values[2] for remark in remarks} - {""})
    who = named(ranks) if len(ranks) > 1 else "two ranks"
    yield hearing.finding(
        Kind.DEVICE_CONFLICT,
        f"{who} use the same GPU" + (f" (bus id {', '.join(buses[:4])})" if buses else ""),
        'call `torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))` before the first call, '
        "and start no more ranks on a node than it has visible GPUs",
        on=remarks,
        proven=True,
        culprits=ranks,
        details=[GROUP_RANKS if any(remark.rank is None for remark, _, _ in pairs) else ""],
    )
