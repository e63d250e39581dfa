"""Ranks split the world's communicator a different number of times. Splits pair up by count alone."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.logs.context import LogContext, ranks_in
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.grouping import group_by
from hangdoctor.model.log_events import Communicator, MessageKind, Splits, TextRead
from hangdoctor.model.ranks import doing

_LINES_AFTER = 5  # with fewer, the log may have been cut between two ranks' lines


def find(context: LogContext) -> Iterator[Finding]:
    seen_from_start = {
        (comm.host, comm.pid)
        for comm in context.events_of(Communicator)
        if comm.group_rank is not None and not comm.parent
    }
    splits = [event for event in context.events_of(Splits) if (event.host, event.pid) in seen_from_start]
    counts = group_by(splits, lambda event: event.as_member + event.without_color)
    if len(counts) < 2 or context.messages(MessageKind.FOLDED):
        return
    most, fewest = counts[max(counts)], counts[min(counts)]
    lengths = {read.file: read.line or 0 for read in context.events_of(TextRead)}
    went_on = any(
        not event.last_word and lengths.get(event.file, 0) - (event.line or 0) >= _LINES_AFTER for event in fewest
    )
    if not any(event.last_word for event in most) or not went_on:
        return
    sides = {count: ranks_in(same) for count, same in counts.items()}
    yield context.finding(
        Kind.GROUP_CREATION_MISMATCH,
        f"{doing(sides[max(counts)], 'waits')} in split {max(counts)} of the world's communicator, "
        f"but {doing(sides[min(counts)], 'makes')} only {min(counts)}",
        "call `new_group` on every rank in the same order; if you do, drop `device_id` from `init_process_group`, "
        "which makes only the non-members of some groups split",
        on=[most[0], fewest[0]],
        waiting=sides[max(counts)],
        calls=[Label(ranks, f"{count} splits") for count, ranks in sides.items()],
    )
