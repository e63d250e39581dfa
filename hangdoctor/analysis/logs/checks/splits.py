"""Ranks split the world's communicator a different number of times. Splits pair up by count alone."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import Communicator, Splits, TextRead, Topic
from hangdoctor.model.ranks import doing

_LINES_AFTER = 5  # with fewer, the log may have been cut between two ranks' lines


def find(hearing: Hearing) -> Iterator[Finding]:
    born = {
        (comm.host, comm.pid) for comm in hearing.of(Communicator) if comm.group_rank is not None and not comm.parent
    }
    splits = [said for said in hearing.of(Splits) if (said.host, said.pid) in born]
    counts: dict[int, list[Splits]] = {}
    for said in splits:
        counts.setdefault(said.as_member + said.without_color, []).append(said)
    if len(counts) < 2 or hearing.remarks(Topic.FOLDED):
        return
    most, fewest = counts[max(counts)], counts[min(counts)]
    lengths = {read.file: read.line or 0 for read in hearing.of(TextRead)}
    went_on = any(
        not said.last_word and lengths.get(said.file, 0) - (said.line or 0) >= _LINES_AFTER for said in fewest
    )
    if not any(said.last_word for said in most) or not went_on:
        return
    sides = {
        count: tuple(sorted(said.rank for said in same if said.rank is not None)) for count, same in counts.items()
    }
    yield hearing.finding(
        Kind.GROUP_CREATION_MISMATCH,
        f"{doing(sides[max(counts)], 'waits')} in split {max(counts)} of the world's communicator, "
        f"but {doing(sides[min(counts)], 'makes')} only {min(counts)}",
        "call `new_group` on every rank in the same order; if you do, drop `device_id` from `init_process_group`, "
        "which makes only the non-members of some groups split",
        on=[most[0], fewest[0]],
        waiting=sides[max(counts)],
        calls=[Label(ranks, f"{count} splits") for count, ranks in sides.items()],
    )
