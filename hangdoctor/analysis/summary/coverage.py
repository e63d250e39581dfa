"""Says what the evidence lacks. A verdict is clean only if this finds nothing."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.checks.stuck import unseen_library
from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.knowledge import advice
from hangdoctor.analysis.knowledge.exceptions import is_of_communication, wants_a_gpu
from hangdoctor.analysis.matching import rescaling
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process, World
from hangdoctor.model.diagnosis import Ending, Gap, Job, Note
from hangdoctor.model.facts import Raised
from hangdoctor.model.ranks import doing, named

NOTHING_RECORDED = Gap(
    "no rank was recorded",
    "the job must call `init_process_group` in a Python that keeps our PYTHONPATH: not under `python -I`, `-E` or "
    "`-S`, `srun --export=NONE`, or a script or container that replaces the variable",
)
ONLY_PRETENDED = Gap("no rank was recorded, apart from those of a test backend", "run real ranks, on `gloo` or `nccl`")


def gaps(replay: Replay, worlds: list[World], job: Job | None, *, explained: bool) -> Iterator[Gap]:
    """`explained` says that there is a finding, next to which a job's failure needs no word."""
    if not worlds and not replay.unreadable and not _failed_before_any_group(replay, job):
        yield ONLY_PRETENDED if replay.registry.worlds else NOTHING_RECORDED
    yield from _incomplete(replay)
    rescaled = _rescaled(replay)
    for world in worlds:
        yield from [_unsure(world)] if world.is_ambiguous else _of_world(world, explained or world in rescaled)
    expected, seen = replay.judging.expect_ranks, max((len(world.claims) for world in worlds), default=0)
    if expected is not None and worlds and seen < expected:
        yield Gap(f"{seen} of the {expected} expected ranks were recorded", "check the launcher's number of processes")
    if job is not None and not explained:
        yield from _of_job(replay, job, rescaled)


def _failed_before_any_group(replay: Replay, job: Job | None) -> bool:
    """Whether its failure is known to say better than `NOTHING_RECORDED` why there is no world."""
    has_failed = job is not None and job.ended is Ending.EXITED and bool(job.exit_code)
    crashes = (process.crash for process in replay.processes.values() if process.crash)
    return has_failed and (replay.judging.rehearsed or any(map(wants_a_gpu, crashes)))


def notes(replay: Replay) -> Iterator[Note]:
    if started := next((each.started for each in replay.processes.values() if each.observes("python-only")), None):
        unseen = "DDP's single buckets, functional collectives and other calls from C++ were not seen"
        yield Note(f"on torch {started.torch} only calls from Python and DDP's steps are recorded: {unseen}")
    if any(process.observes("excerpt") and process.lost_before for process in replay.processes.values()):
        yield Note("between nodes only the newest calls were compared one by one; `analyze` on their folders does all")
    for world in _rescaled(replay):
        yield Note(f"torchrun ended a world of {world.size} and started its ranks anew, as it does when nodes change")


def _rescaled(replay: Replay) -> list[World]:
    ended = rescaling.ended_by_launcher(replay.processes.values())
    return [world for world in replay.registry.worlds if not ended.isdisjoint(world.ranks)]


def _unsure(world: World) -> Gap:
    store = (world.store or "").removeprefix("class:")
    return Gap(
        f"it is not known which processes belong together in the store `{store}`, so their calls are not compared",
        "give each world's store a prefix of its own, with `PrefixStore`",
    )


def _rank(process: Process) -> int | None:
    return next((membership.rank for membership in process.memberships.values() if membership.world), None)


def _incomplete(replay: Replay) -> Iterator[Gap]:
    reasons: dict[str, list[int]] = {}
    for process in replay.processes.values():
        rank = _rank(process)
        if process.recording_ended is not None:
            reasons.setdefault(process.recording_ended.reason, []).extend([] if rank is None else [rank])
        elif process.history.total and rank is None:
            reasons.setdefault("its log does not say which world it is in", [])
    for reason, ranks in reasons.items():
        message = f"the recording of {named(ranks)} is incomplete: {reason}"
        yield Gap(message, "run the job again once that is put right")


def missing_logs(world: World) -> Gap:
    help = "run every node under hangdoctor, and analyze the nodes' folders or output together"
    return Gap(f"there is no log of {named(world.missing)} of {world.size}", help)


def _of_world(world: World, explained: bool) -> Iterator[Gap]:
    if len(world.claims) < world.size and any(membership.ready or not explained for membership in world.memberships):
        yield missing_logs(world)
    whole = [process for process in world.ranks if process.observes("exit") and not process.observes("excerpt")]
    if lossy := [world.ranks[process] for process in whole if process.lost_before]:
        help = "a log keeps only its newest calls, and loses some if `--dir` is slow or hangdoctor gets no CPU"
        yield Gap(f"some calls of {named(lossy)} are not in the recording", help)
    for process, rank in world.ranks.items():
        if library := unseen_library(process):
            yield Gap(f"rank {rank} is inside {library}, whose communication is not recorded", "look at its stack")
    unended = [
        rank for process, rank in world.ranks.items() if not process.log_is_complete and not process.recording_ended
    ]
    if unended:
        help = "the job may still be running, or its node was lost; analyze the folder again later"
        yield Gap(f"the log of {named(unended)} does not say how it ended", help)
    elif not explained and (cut := [rank for process, rank in world.ranks.items() if _was_cut(process, world)]):
        yield Gap(f"{doing(cut, 'was')} ended before finishing, and no call shows why", "see the job's own output")


def _was_cut(process: Process, world: World) -> bool:
    running = not process.gone and not process.stopped and process.exiting is None
    if running or process.finished or any(membership.closed for membership in world.claims[world.ranks[process]]):
        return False
    well = process.exiting is not None and not process.exiting.code and process.crash is None
    return not well and not (process.ended is not None and process.ended.code == 0)


def _of_job(replay: Replay, job: Job, rescaled: list[World]) -> Iterator[Gap]:
    restarted = {process for world in rescaled for process in world.ranks}
    crash = next((each.crash for each in replay.processes.values() if each.crash and each not in restarted), None)
    reasons = {each.completions.reason for each in replay.processes.values() if not each.is_rehearsed} - {None}
    if reasons and job.ended == Ending.TIMEOUT:
        help = "run it with `NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL`, and pass that log too"
        yield Gap(f"it is not known which NCCL calls have completed, since {min(map(str, reasons))}", help)
    if job.ended is None and any(not p.gone and not p.stopped and not p.exiting for p in replay.processes.values()):
        yield Gap("the job has not ended", "analyze its folder again when it has")
    elif job.ended in (Ending.TIMEOUT, Ending.DEADLOCK) and not replay.gaps:
        yield Gap("the job was stopped before it finished", "if it was only slow, raise `--timeout`")
    elif job.ended == Ending.SIGNAL:
        yield Gap("the job was ended by a signal from outside", "let it run to its end")
    elif job.exit_code or crash:
        why = f": {crash.type}: {describe.first_line(crash.message)}" if crash else ""
        code = f" with exit code {job.exit_code}" if job.exit_code else ""
        cause = "in communication" if crash and is_of_communication(crash) else "for reasons of its own"
        yield Gap(f"the job failed{code} {cause}{why}", _after_a_failure(replay, crash))


def _after_a_failure(replay: Replay, crash: Raised | None) -> str:
    if replay.judging.rehearsed:
        return f"see the job's own output; {advice.ON_STAND_INS}"
    if crash is not None and wants_a_gpu(crash):
        return advice.REHEARSE
    unseen = "" if replay.processes else "; if it wants a GPU and this machine has none, use `hangdoctor rehearse`"
    return f"see the job's own output{unseen}"
