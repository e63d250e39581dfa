"""Two ranks use one GPU."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.knowledge import gpu_memory
from hangdoctor.analysis.knowledge.advice import OWN_GPU
from hangdoctor.analysis.logs import own_errors, reasons
from hangdoctor.analysis.logs.context import GROUP_RANKS, LogContext
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import MessageKind
from hangdoctor.model.ranks import named

_MOST_ERRORS = 64


def find_crowded(context: LogContext) -> Iterator[Finding]:
    """A rank runs out of memory, and its GPU's other holder is a worker of the same launcher."""
    if len(context.nodes) != 1:  # another node's worker may have that pid by chance
        return
    workers = context.nodes[0].pids
    for error in own_errors.fatal(context)[:_MOST_ERRORS]:
        if pids := workers.intersection(gpu_memory.holders(error.message)):
            yield context.finding(
                Kind.DEVICE_CONFLICT,
                f"two workers use the same GPU, and one dies of {reasons.headline(error)}",
                OWN_GPU,
                on=[error],
                calls=[Label((), f"raises {reasons.name(error)}", stack=error.stack)],
                details=[f"process {min(pids)}, which holds much of that GPU, is another worker of this job"],
            )
            return


def find(context: LogContext) -> Iterator[Finding]:
    """NCCL refuses two ranks of one communicator on one GPU."""
    messages = context.messages(MessageKind.DUPLICATE_GPU)
    if not messages:
        return
    pairs = [(each, int(each.values[0]), int(each.values[1])) for each in messages if each.values[0]]
    if all(each.rank in (None, own) for each, own, _ in pairs):
        ranks = {rank for _, *pair in pairs for rank in pair}
    else:  # a subgroup, whose numbers are its own
        ranks = {each.rank for each, _, _ in pairs if each.rank is not None}
    buses = sorted({each.values[2] for each in messages} - {""})
    who = named(ranks) if len(ranks) > 1 else "two ranks"
    yield context.finding(
        Kind.DEVICE_CONFLICT,
        f"{who} use the same GPU" + (f" (bus id {', '.join(buses[:4])})" if buses else ""),
        OWN_GPU,
        on=messages,
        proven=True,
        culprits=ranks,
        details=[GROUP_RANKS if any(each.rank is None for each, _, _ in pairs) else ""],
    )
