"""Two ranks of one communicator use one GPU."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.logs.context import GROUP_RANKS, LogContext
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.log_events import MessageKind
from hangdoctor.model.ranks import named


def find(context: LogContext) -> Iterator[Finding]:
    known_messages = context.known_messages(MessageKind.DUPLICATE_GPU)
    if not known_messages:
        return
    pairs = [(known, int(known.values[0]), int(known.values[1])) for known in known_messages if known.values[0]]
    if all(known.rank in (None, own) for known, own, _ in pairs):
        ranks = {rank for _, *pair in pairs for rank in pair}
    else:  # a subgroup, whose numbers are its own
        ranks = {known.rank for known, _, _ in pairs if known.rank is not None}
    buses = sorted({known.values[2] for known in known_messages} - {""})
    who = named(ranks) if len(ranks) > 1 else "two ranks"
    yield context.finding(
        Kind.DEVICE_CONFLICT,
        f"{who} use the same GPU" + (f" (bus id {', '.join(buses[:4])})" if buses else ""),
        'call `torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))` before the first call, '
        "and start no more ranks on a node than it has visible GPUs",
        on=known_messages,
        proven=True,
        culprits=ranks,
        details=[GROUP_RANKS if any(known.rank is None for known, _, _ in pairs) else ""],
    )
