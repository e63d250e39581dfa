"""Diagnoses recorded calls, of a live job or a dead one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hangdoctor.analysis.checks import as_nccl, call_mismatch, forks, transport
from hangdoctor.analysis.diagnose import further, order
from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.findings.context import CheckContext
from hangdoctor.analysis.knowledge import thread_kinds
from hangdoctor.analysis.knowledge.rule import BlockingCondition
from hangdoctor.analysis.matching import completion
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process, World
from hangdoctor.analysis.pace import stall_time
from hangdoctor.analysis.summary import coverage, limits, overview, rehearsed, step_limit
from hangdoctor.analysis.summary.accepted import AcceptanceFilter
from hangdoctor.model.diagnosis import Certainty, Diagnosis, Finding, Gap, Job, Note, Verdict


def diagnose(replay: Replay, job: Job | None = None, *, interim: bool = False) -> Diagnosis:
    """An `interim` diagnosis leaves out the prediction of `--as nccl`, which takes long after a long run."""
    job = job or replay.job
    acceptances = AcceptanceFilter(replay.judging.accepted, job)
    every_context = _contexts(replay, job)
    contexts = _sure(every_context)
    if limits_met := limits.met(replay, contexts):
        return _up_to_a_limit(replay, job, every_context, limits_met)
    found = [(context, finding) for context in contexts for finding in _findings(context, acceptances)]
    notes = [note for context in contexts for check in order.NOTES for note in check(context)]
    if not found:
        notes += [note for context in contexts for note in _caught_failures(context)]
    notes += [*coverage.notes(replay), *rehearsed.notes(replay), *step_limit.notes(replay)]
    if replay.recording is not None and not found and not interim:
        prediction = replay.prediction(replay.judging)
        predicted = [(each, order.first_findings(order.AS_NCCL, each)) for each in _sure(_contexts(prediction, job))]
        found = [(context, each) for context, own in predicted for each in acceptances.sift(own)]
        groups = as_nccl.left_on_gloo(prediction)
        hang = _hang_with_all_groups(replay, job) if groups and not any(own for _, own in predicted) else None
        notes = [*as_nccl.notes(groups, hang), *notes] if hang else [*notes, *as_nccl.notes(groups, None)]

    findings = tuple(finding for _, finding in found)
    worlds = [world for context in every_context for world in context.worlds]
    if killed := limits.of_killed_job(replay, job, findings):
        return _diagnosis(replay, job, worlds, (), [killed], [])
    explained = bool(findings) or acceptances.explains
    gaps = [*limits.without_stand_in(replay), *replay.gaps, *coverage.gaps(replay, worlds, job, explained=explained)]
    if not explained:
        gaps = [*(gap for context in contexts for gap in transport.gaps(context)), *gaps]
    if not findings:
        gaps = gaps or step_limit.gaps(replay)
    diagnosis = _diagnosis(replay, job, worlds, findings, gaps, [*acceptances.notes(), *notes])
    diagnosis = stall_time.added_to(diagnosis, replay)
    return overview.added_to(diagnosis, found[0][0] if found else contexts[0]) if contexts else diagnosis


def _hang_with_all_groups(replay: Replay, job: Job | None) -> Finding | None:
    """One that would always happen if no group were left on Gloo."""
    contexts = _sure(_contexts(replay.prediction(replace(replay.judging, as_all_groups=True)), job))
    hangs = (as_nccl.hang_under(BlockingCondition.ALWAYS, context, order.PREDICTED_HANGS) for context in contexts)
    return next(filter(None, hangs), None)


def _up_to_a_limit(
    replay: Replay, job: Job | None, contexts: list[CheckContext], met: list[limits.LimitMet]
) -> Diagnosis:
    """Of a rehearsal that needed more than the stand-ins have. Its other gaps only follow from that."""
    acceptances = AcceptanceFilter(replay.judging.accepted, job)
    found = [
        (each, finding) for each in _sure(contexts) for finding in acceptances.sift(limits.findings_before(each, met))
    ]
    worlds = [world for context in contexts for world in context.worlds]
    diagnosis = _diagnosis(replay, job, worlds, tuple(finding for _, finding in found), limits.gaps(met), [])
    return overview.added_to(diagnosis, found[0][0]) if found else diagnosis


def _diagnosis(
    replay: Replay,
    job: Job | None,
    worlds: list[World],
    findings: tuple[Finding, ...],
    gaps: list[Gap],
    notes: list[Note],
) -> Diagnosis:
    largest = max(worlds, key=lambda world: (world.size, len(world.claims)), default=None)
    return Diagnosis(
        verdict=Verdict.FAULT if findings else Verdict.INCONCLUSIVE if gaps else Verdict.CLEAN,
        ranks_seen=len(largest.claims) if largest else 0,
        ranks_expected=max(largest.size if largest else 0, replay.judging.expect_ranks or 0) or None,
        calls_seen=sum(process.history.total for process in replay.processes.values()),
        job=job,
        findings=findings,
        notes=tuple(dict.fromkeys(notes)),
        gaps=tuple(dict.fromkeys(gaps)),
        root=_root(replay),
        sources=tuple(sorted(replay.sources.items())),
        coverage=rehearsed.coverage(replay, clean=not findings and not gaps),
    )


def mismatches(replay: Replay) -> Diagnosis:
    """Only the calls that disagree, which is certain while the job still runs."""
    contexts = _sure(_contexts(replay, None))
    found = (finding for context in contexts for finding in _mismatches(context))
    findings = tuple(AcceptanceFilter(replay.judging.accepted, None).sift(found))
    return Diagnosis(verdict=Verdict.FAULT if findings else Verdict.INCONCLUSIVE, findings=findings, root=_root(replay))


def anybody_waits(replay: Replay) -> bool:
    """Whether a rank is held up, and not merely computing after a call whose end we cannot see."""
    for context in _sure(_contexts(replay, None)):
        live = [process for process in context.processes if not process.gone]
        starting = any(membership.opened is None for process in live for membership in process.memberships.values())
        pending = any(map(_waits_for_a_pending_call, live))
        if starting or pending or any(context.wait_graph.host_waits[each] or each.store_waits for each in live):
            return True
        if any(wait.process in live for wait in context.wait_graph.waits) or any(forks.find(context)):
            return True
    return False


def _waits_for_a_pending_call(process: Process) -> bool:
    at_gpu = process.sample is not None and any(map(thread_kinds.gpu_wait, process.sample.threads))
    return any(completion.is_pending(call) and (at_gpu or call.is_awaited) for call in completion.open_calls(process))


def _findings(context: CheckContext, acceptances: AcceptanceFilter) -> list[Finding]:
    causes = order.CAUSES_WHILE_MOVING if any(each.finished for each in context.processes) else order.CAUSES
    findings = acceptances.sift(order.first_findings(causes, context), causes=True)
    if findings and context.was_rescaled:  # a rank that was awaited just then may only have been slow
        findings = [finding for finding in findings if finding.certainty is not Certainty.LIKELY]
    findings += acceptances.sift(further.find(context, findings, order.FURTHER_CAUSES), causes=True)
    if kind := next((finding.kind for finding in findings if finding.kind in order.LATENT_AFTER), None):
        return findings + [each for check in order.LATENT_AFTER[kind] for each in acceptances.sift(check(context))]
    places = {label.stack for finding in findings for label in finding.calls[:1]}
    in_step = list(call_mismatch.find_passed_in_step(context)) if places else []
    for finding in (finding for check in order.LATENT for finding in acceptances.sift(check(context))):
        if finding in in_step or not any(label.stack in places for label in finding.calls):
            findings.append(finding)
    return findings


def _mismatches(context: CheckContext) -> Iterator[Finding]:
    first = list(call_mismatch.find(context))
    yield from (*first, *further.find(context, first, [call_mismatch.find]))
    yield from (finding for check in order.WHILE_RUNNING for finding in check(context))


def _caught_failures(context: CheckContext) -> Iterator[Note]:
    for process in context.processes:
        call = process.call(process.failed_waits[0].call) if process.failed_waits else None
        if call and process.crash is None:
            yield Note(f"{describe.title(call)} at {describe.place(call.stack)} failed, and the job caught the error")


def _sure(contexts: list[CheckContext]) -> list[CheckContext]:
    """Nothing is concluded where it is not known which processes belong together."""
    return [context for context in contexts if not any(world.is_ambiguous for world in context.worlds)]


def _contexts(replay: Replay, job: Job | None) -> list[CheckContext]:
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
