"""Runs the checks in the order that puts a cause before its symptoms, and gives the verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from hangdoctor.analysis.checks import (
    as_nccl,
    call_mismatch,
    crashes,
    cycles,
    ddp,
    devices,
    exits,
    group_creation,
    races,
    rendezvous,
    stuck,
    tags,
    transport,
    unwaited,
    wrong_group,
)
from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import thread_kinds
from hangdoctor.analysis.matching import completion
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process, World
from hangdoctor.analysis.summary import coverage, overview
from hangdoctor.analysis.summary.accepted import AcceptanceFilter
from hangdoctor.model.diagnosis import Diagnosis, Finding, Job, Kind, Note, Verdict

Check = Callable[[CheckContext], Iterator[Finding]]

# The first of these that finds something has found why the job stopped. What the later ones would find are symptoms.
CAUSES: list[Check] = [
    rendezvous.find_conflict,
    devices.find,
    ddp.find_model_mismatch,
    ddp.find_unused,
    crashes.find,
    rendezvous.find_unfilled,
    races.find_cause,
    tags.find,
    wrong_group.find,
    call_mismatch.find,
    unwaited.find_cause,
    group_creation.find,
    group_creation.find_passed,
    exits.find,
    rendezvous.find_store_wait,
    cycles.find,
    stuck.find,
    transport.find,
]
# These spoil results without stopping anything, so they stand beside a cause.
LATENT: list[Check] = [call_mismatch.find_passed, races.find, unwaited.find]
NOTES: list[Callable[[CheckContext], Iterator[Note]]] = [group_creation.notes, races.notes, unwaited.notes]
_THROW_OUT_OF_STEP = (Kind.MISSING_CALL, Kind.OP_MISMATCH, Kind.UNEVEN_INPUTS, Kind.THREAD_UNSAFE)


def diagnose(replay: Replay, job: Job | None = None) -> Diagnosis:
    job = job or replay.job
    contexts = _contexts(replay, job)
    acceptances = AcceptanceFilter(replay.judging.accepted, job)
    found = [(context, finding) for context in contexts for finding in _findings(context, acceptances)]
    notes = [note for context in contexts for check in NOTES for note in check(context)]
    notes += [note for context in contexts if not found for note in _given_up(context)]
    notes += coverage.notes(replay)
    if replay.prediction is not None and not found:
        found = [(s, each) for s in _contexts(replay.prediction, job) for each in acceptances.sift(as_nccl.findings(s))]
        notes += as_nccl.notes(replay.prediction)
    worlds = [world for context in _all_contexts(replay, job) for world in context.worlds]
    findings = tuple(finding for _, finding in found)
    explained = bool(findings) or acceptances.explains
    gaps = tuple(dict.fromkeys([*replay.gaps, *coverage.gaps(replay, worlds, job, explained=explained)]))
    largest = max(worlds, key=lambda world: (world.size, len(world.claims)), default=None)
    context = found[0][0] if found else contexts[0] if contexts else None
    world = context and next(
        (each for each in context.worlds if found and each.id == findings[0].world), context.worlds[0]
    )
    verdict = Verdict.FAULT if findings else Verdict.INCONCLUSIVE if gaps else Verdict.CLEAN
    shown = context is not None and verdict != Verdict.CLEAN
    return Diagnosis(
        verdict=verdict,
        ranks_seen=len(largest.claims) if largest else 0,
        ranks_expected=max(largest.size if largest else 0, replay.judging.expect_ranks or 0) or None,
        calls_seen=sum(process.history.total for process in replay.processes.values()),
        job=job,
        findings=findings,
        notes=tuple(dict.fromkeys([*acceptances.notes(), *notes])),
        gaps=gaps,
        root=_root(replay),
        stacks=overview.stacks(context, world) if shown and context and world else (),
        lanes=overview.lanes(context, world, findings[0] if findings else None) if context and world else (),
        sources=tuple(sorted(replay.sources.items())),
    )


def mismatches(replay: Replay) -> Diagnosis:
    """Only the calls that disagree, which is certain while the job still runs."""
    checks = (call_mismatch.find, call_mismatch.find_passed, tags.find)
    found = (finding for context in _contexts(replay, None) for check in checks for finding in check(context))
    findings = tuple(AcceptanceFilter(replay.judging.accepted, None).sift(found))
    return Diagnosis(verdict=Verdict.FAULT if findings else Verdict.INCONCLUSIVE, findings=findings, root=_root(replay))


def anybody_waits(replay: Replay) -> bool:
    """Whether a rank is held up, and not merely computing after a call whose end we cannot see."""
    for context in _contexts(replay, None):
        live = [process for process in context.processes if not process.gone]
        starting = any(membership.opened is None for process in live for membership in process.memberships.values())
        pending = any(map(_waits_for_a_pending_call, live))
        if starting or pending or any(context.wait_graph.host_waits[each] or each.store_waits for each in live):
            return True
        if any(wait.process in live for wait in context.wait_graph.waits):
            return True
    return False


def _waits_for_a_pending_call(process: Process) -> bool:
    at_gpu = process.sample is not None and any(map(thread_kinds.gpu_wait, process.sample.threads))
    return any(completion.is_pending(call) and (at_gpu or call.holds_up) for call in completion.open_calls(process))


def _findings(context: CheckContext, acceptances: AcceptanceFilter) -> list[Finding]:
    findings = acceptances.sift(next((found for check in CAUSES if (found := list(check(context)))), []), causes=True)
    if findings and findings[0].kind in _THROW_OUT_OF_STEP:
        return findings
    places = {label.stack for finding in findings for label in finding.calls[:1]}
    for finding in (finding for check in LATENT for finding in acceptances.sift(check(context))):
        if not any(label.stack in places for label in finding.calls) or not places:
            findings.append(finding)
    return findings


def _given_up(context: CheckContext) -> Iterator[Note]:
    for process in (each for each in context.processes if each.crash is None):
        for call in (call for wait in process.failed_waits[:1] if (call := process.call(wait.call))):
            yield Note(f"{describe.title(call)} at {describe.place(call.stack)} failed, and the job caught the error")


def _contexts(replay: Replay, job: Job | None) -> list[CheckContext]:
    """Nothing is concluded where it is not known which processes belong together."""
    return [context for context in _all_contexts(replay, job) if not any(world.is_unsure for world in context.worlds)]


def _all_contexts(replay: Replay, job: Job | None) -> list[CheckContext]:
    """Worlds that share a process are looked at together. The latest attempt comes first."""
    together: list[list[World]] = []
    for world in (world for world in replay.registry.worlds if world.is_real):
        sharing = [each for each in together if any(not other.ranks.keys().isdisjoint(world.ranks) for other in each)]
        together = [each for each in together if each not in sharing]
        together.append([*(other for each in sharing for other in each), world])
    together.sort(key=lambda worlds: (-worlds[0].id.attempt, worlds[0].id.index))
    return [CheckContext(replay, worlds, job) for worlds in together]


def _root(replay: Replay) -> str | None:
    return next((each.started.cwd for each in replay.processes.values() if each.started and each.started.cwd), None)
