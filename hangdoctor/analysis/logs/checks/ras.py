"""RAS cannot reach a process, or a rank's launch counts stay behind from one answer to the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from hangdoctor.analysis.knowledge.advice import NETWORK, SAME_CALLS, WHERE_IT_IS
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.model.diagnosis import Finding, Gap, Kind, Place
from hangdoctor.model.log_events import RasCommunicator, RasRank, RasReport
from hangdoctor.model.ranks import doing, named

Lag = tuple[RasCommunicator, str, int, int, list[RasRank]]  # op, fewest and most launches, and who has the fewest


def find(context: LogContext) -> Iterator[Finding]:
    reports = context.events_of(RasReport)
    if not reports:
        return
    last = reports[-1]
    if lost := _lost(last):
        dead = all(rank.lost == "dead" for rank in lost)
        verb = ("is dead", "are dead") if dead else ("does not answer", "do not answer")
        help = "read that process's log and its host's `dmesg`; if it still exists, run `hangdoctor attach PID` there"
        yield _finding(context, Kind.RANK_CRASHED if dead else Kind.RANK_STUCK, lost, verb, ", says NCCL's RAS", help)
    elif failed := _globally(last, (member for member in _members(last) if member[1].error)):
        message = f"NCCL's RAS reports {failed[0].error} in {_processes(failed)}"
        yield context.finding(Kind.TRANSPORT, message, NETWORK, on=[last])
    elif len(reports) > 1 and _unchanged(reports[-2], last) and (lags := _lags(last)):
        yield _stalled(context, last, lags)


def gaps(context: LogContext) -> Iterator[Gap]:
    reports = context.events_of(RasReport)
    again = "ask again after a minute (`ncclras -v > second.txt`) and pass both answers"
    for comm, op, fewest, most, behind in _lags(reports[-1])[:2] if reports else ():
        ranks = _globally(reports[-1], ((comm, rank) for rank in behind))
        known = [rank.group_rank for rank in ranks if rank.group_rank is not None]
        who = (f"{named(known)}, " if known else "") + _processes(ranks) if ranks else "some ranks"
        why = "the counts still change" if len(reports) > 1 else "a running job looks the same in one answer"
        yield Gap(f"RAS shows {fewest} `{op}` launches on {who}, against {most} elsewhere, but {why}", again)
    if reports and not _lags(reports[-1]):
        yield Gap(
            "RAS shows no rank behind, which does not rule out a hang: it counts launches, and no send or receive"
        )


def _globally(report: RasReport, members: Iterable[tuple[RasCommunicator, RasRank]]) -> list[RasRank]:
    """Replaces their group ranks by global ones, taken from a communicator of the job's size, or else by None."""
    processes = {(rank.host, rank.pid) for comm in report.communicators for rank in comm.ranks if rank.pid}
    size = report.size if len(processes) <= (report.size or 0) else None
    worlds = [comm for comm in report.communicators if comm.size == size is not None]
    known: dict[object, int | None] = {
        (rank.host, rank.pid): rank.group_rank for world in worlds for rank in world.ranks if rank.pid
    }
    return [
        rank if comm.size == size is not None else replace(rank, group_rank=known.get((rank.host, rank.pid)))
        for comm, rank in members
    ]


def _members(report: RasReport) -> Iterator[tuple[RasCommunicator, RasRank]]:
    return ((comm, rank) for comm in report.communicators for rank in comm.ranks)


def _lost(report: RasReport) -> list[RasRank]:
    missing = set(_globally(report, (member for member in _members(report) if member[1].lost)))
    ranked = {rank.group_rank: rank for rank in missing if rank.group_rank is not None}
    if len(report.lost) == len(ranked) == 1:  # the text form gives the process and the rank apart
        return [replace(report.lost[0], group_rank=next(iter(ranked)))]
    if ranked and (report.lost or all(rank.pid for rank in ranked.values())):
        return [ranked[rank] for rank in sorted(ranked)]
    # The text form also calls a rank missing that has only left the communicator.
    return list(report.lost) or sorted((rank for rank in missing if rank.pid), key=lambda rank: rank.pid or 0)


def _lags(report: RasReport) -> list[Lag]:
    lags = []
    for comm in report.communicators:
        for op in dict.fromkeys(op for op, _, _ in comm.tallies):
            counts = [launches for other, launches, _ in comm.tallies if other == op]
            if min(counts) < max(counts):
                behind = [rank for rank in comm.ranks if (op, min(counts)) in rank.counts]
                lags.append((comm, op, min(counts), max(counts), behind))
    return lags


def _unchanged(before: RasReport, after: RasReport) -> bool:
    tallies = [{comm.hash: sorted(comm.tallies) for comm in report.communicators} for report in (before, after)]
    return tallies[0] == tallies[1] and (before.taken is None or before.taken != after.taken)


def _stalled(context: LogContext, report: RasReport, lags: list[Lag]) -> Finding:
    """A rank that is ahead on any communicator waits there."""
    ahead = {
        (rank.host, rank.pid)
        for comm, op, fewest, _, _ in lags
        for rank in comm.ranks
        if any(other == op and launches > fewest for other, launches in rank.counts)
    }
    all_listed = len(lags) == 1 or all(len(comm.ranks) == comm.size for comm, *_ in lags)
    for comm, op, fewest, most, behind in lags:
        if all_listed and (free := [(comm, rank) for rank in behind if (rank.host, rank.pid) not in ahead]):
            late = _globally(report, free)
            rest = f" at {fewest} `{op}` launches in two RAS answers, while others have made {most}"
            return _finding(context, Kind.MISSING_CALL, late, ("stays", "stay"), rest, WHERE_IT_IS)
    _, op, fewest, most, _ = lags[0]
    crossed = len({comm.hash for comm, *_ in lags}) < len(lags)
    message = f"ranks stay at {fewest} and {most} `{op}` launches in two RAS answers"
    kind = Kind.OP_MISMATCH if crossed else Kind.MISSING_CALL
    return context.finding(
        kind, message, f"{SAME_CALLS}; `ncclras -f json` lists every rank", on=context.events_of(RasReport)[-2:]
    )


def _processes(ranks: list[RasRank]) -> str:
    known = [f"pid {rank.pid} on {rank.host}" for rank in ranks if rank.pid]
    return ", ".join(known[:2]) + (f" and {len(known) - 2} more" if len(known) > 2 else "") or "a process"


def _finding(
    context: LogContext, kind: Kind, ranks: list[RasRank], verb: tuple[str, str], rest: str, help: str
) -> Finding:
    places = [Place(rank.group_rank, rank.host, rank.pid, rank.gpu) for rank in ranks if rank.group_rank is not None]
    culprits = [place.rank for place in places]
    who = doing(culprits, *verb) if culprits else f"{_processes(ranks)} {verb[len(ranks) > 1]}"
    on = context.events_of(RasReport)[-2:]
    return context.finding(
        kind, who + rest, help, on=on, culprits=culprits, places=tuple(places), calls=context.wait_labels()
    )
