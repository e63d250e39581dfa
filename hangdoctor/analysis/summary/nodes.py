"""What one node can say of its own ranks, and how that combines with what was found for the whole job."""

from __future__ import annotations

from dataclasses import replace

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Membership, Process, World
from hangdoctor.analysis.summary import coverage
from hangdoctor.model.cluster import CallChecksum, Phase
from hangdoctor.model.diagnosis import Certainty, Diagnosis, Verdict

MOST_CHECKSUMS = 64
CHECKSUM_VERSION = 2  # raise it when `agreement.terms_key` changes, so that no two releases' checksums are compared


def newest_launch(replay: Replay) -> list[Membership]:
    """The memberships of the worlds with a live process, or else of the newest. The largest world comes first."""
    worlds = [world for world in replay.registry.worlds if world.is_real]
    live = [world for world in worlds if not all(process.gone for process in world.ranks)]
    processes = {process for world in live or worlds[-1:] for process in world.ranks}
    own = [world for world in reversed(worlds) if not processes.isdisjoint(world.ranks)]
    return [each for world in sorted(own, key=lambda world: -world.size) for each in world.memberships]


def has_restarts_left(replay: Replay) -> bool:
    launch = newest_launch(replay)
    if not launch:
        return False
    variable = launch[0].process.env_int
    return (variable("TORCHELASTIC_RESTART_COUNT") or 0) < (variable("TORCHELASTIC_MAX_RESTARTS") or 0)


def has_failed(process: Process) -> bool:
    if process.exiting is not None:
        return bool(process.exiting.code) or process.crash is not None
    return process.crash is not None or (process.ended is not None and process.ended.code != 0)


def phase(processes: list[Process]) -> Phase:
    if all(process.gone or process.exiting is not None for process in processes):
        return Phase.FINISHED
    return Phase.FAILING if any(map(has_failed, processes)) else Phase.RUNNING


def checksums(replay: Replay, world: World) -> tuple[CallChecksum, ...]:
    """One rank stands for each node, since the ranks of a node have been compared call by call."""
    names = {group: name for name, group in world.groups.items() if not group.is_filled}
    found = [
        CallChecksum(
            agreement.key((CHECKSUM_VERSION, world.size, names[sequence.group], sequence.device_type)),
            rank,
            calls,
            checksum,
        )
        for sequence in replay.sequences
        if sequence.group in names
        for rank, calls in sorted(sequence.reached.items())[:1]
        if (checksum := sequence.checksum(rank)) is not None
    ]
    return tuple(found[:MOST_CHECKSUMS])


def combined(whole: Diagnosis, local: Diagnosis, replay: Replay) -> Diagnosis:
    """`whole` saw the newest calls of every node, and `local` all the calls in `replay`."""
    findings = whole.findings or tuple(each for each in local.findings if each.certainty is not Certainty.LIKELY)
    elsewhere = {coverage.missing_logs(world) for world in replay.registry.worlds}
    gaps = tuple(dict.fromkeys([*whole.gaps, *(gap for gap in local.gaps if gap not in elsewhere and not findings)]))
    verdict = Verdict.FAULT if findings else Verdict.INCONCLUSIVE if gaps else Verdict.CLEAN
    notes = tuple(dict.fromkeys([*whole.notes, *local.notes]))
    return replace(whole, verdict=verdict, findings=findings, gaps=gaps, notes=notes, job=local.job)
