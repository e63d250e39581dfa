"""Says how a repeat with an accident went, and makes one diagnosis of a clean run and its repeats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.provoked.plans import AccidentPlan, by_rank
from hangdoctor.analysis.summary.step_limit import RUN_TO_THE_END
from hangdoctor.model.diagnosis import Diagnosis, Ending, Finding, Gap, Kind, Note, Premise, Verdict

AGREE_FIRST = {
    "oom": "agree first: catch the error, all-reduce a flag on every rank in each step, and skip or retry on all "
    "ranks or none; or let the error end the job",
    "nan": "agree first: all-reduce a flag for a bad loss on every rank in each step, and act on all ranks or none",
    "short-data": "agree first: all-reduce a flag for the end of the data before each step, and stop on all ranks at "
    "once; or give every rank the same number of batches",
    "clock": "agree first: let one rank read its clock and broadcast what it decides; or count steps, not seconds",
}
_START_AFRESH = (
    "a repeat sees the files that the first run wrote: switch off resuming, or rehearse a shell command that first "
    "clears the job's output"
)


@dataclass(frozen=True, slots=True)
class Trial:
    accident: str
    story: str  # completes "`--provoke oom`"
    struck: bool = False
    findings: tuple[Finding, ...] = ()
    gaps: tuple[Gap, ...] = ()
    diagnosis: Diagnosis | None = None  # of its repeat

    @property
    def summary(self) -> str:
        return f"`--provoke {self.accident}` {self.story}"

    @property
    def is_harmless(self) -> bool:
        return not self.findings and not self.gaps


def impossible(accident: str, why: str) -> Trial:
    return Trial(accident, f"could not be provoked, and so is not tested: {why}")


def interrupted(accident: str) -> Trial:
    gap = Gap(f"the repeat for `--provoke {accident}` was ended by a signal from outside", "let it run to its end")
    return Trial(accident, "was interrupted, and no later accident was tried", gaps=(gap,))


def judge(plan: AccidentPlan, first: Replay, repeat: Replay, diagnosis: Diagnosis, output: str) -> Trial:
    """`output` names the file that holds what the repeat printed."""
    victim = by_rank(repeat).get(plan.rank)
    if victim is None or victim.provoked is None:
        return _not_struck(plan, diagnosis, output)
    premise = Premise(plan.accident, plan.rank, victim.provoked.step)
    where = f"on rank {plan.rank} in step {premise.step}"

    def trial(story: str, findings: Sequence[Finding] = (), gaps: Sequence[Gap] = ()) -> Trial:
        own = tuple(replace(gap, message=f"with `--provoke {plan.accident}`, {gap.message}") for gap in gaps)
        return Trial(plan.accident, f"{where}: {story}", True, tuple(findings), own, diagnosis)

    if _has_died(diagnosis):
        crashes = [each.crash for each in (victim, *repeat.processes.values()) if each.crash]
        if any(crash.type == "FileExistsError" for crash in crashes):
            return trial("not judged", gaps=[Gap("the job died of `FileExistsError`", _START_AFRESH)])
        return trial(f"the job died{f' of `{crashes[0].type}`' if crashes else ''}, and did not hang")
    if diagnosis.findings:
        findings = [replace(each, premise=premise, help=AGREE_FIRST[plan.accident]) for each in diagnosis.findings]
        return trial(f"the job did not survive it; its output is in {output}", findings, diagnosis.limits)
    if gaps := diagnosis.gaps or _out_of_step(plan.rank, first, repeat):
        return trial(f"not judged; the job's output is in {output}", gaps=gaps)
    return trial("the job survived it")


def _has_died(diagnosis: Diagnosis) -> bool:
    """Whether it ended by itself with an error, and no call was paired wrongly before."""
    job = diagnosis.job
    failed = job is not None and job.ended is Ending.EXITED and bool(job.exit_code)
    return failed and not diagnosis.limits and all(each.kind is Kind.RANK_CRASHED for each in diagnosis.findings)


def _not_struck(plan: AccidentPlan, diagnosis: Diagnosis, output: str) -> Trial:
    """A hang in such a repeat needs no accident, only the files of an earlier run."""
    story = f"could not be provoked, and so is not tested; the repeat's output is in {output}"
    if diagnosis.findings and not _has_died(diagnosis):
        detail = "it came with no accident, when the job ran again with the files that its first run had written"
        findings = tuple(replace(each, details=(*each.details, detail)) for each in diagnosis.findings)
        return Trial(plan.accident, story, findings=findings, diagnosis=diagnosis)
    what = "failed" if _has_died(diagnosis) else "went another way, and ended"
    message = f"the repeat for `--provoke {plan.accident}` {what} before rank {plan.rank} had its accident"
    return Trial(plan.accident, story, gaps=diagnosis.limits or (Gap(message, _START_AFRESH),))


def _out_of_step(victim: int, first: Replay, repeat: Replay) -> list[Gap]:
    """A rank that skips a step alone goes on making the calls that the others expect, until their loops end."""
    before, after = by_rank(first), by_rank(repeat)
    if not after[victim].finished:
        return []
    for field, unit in (("batches", "batches"), ("passes", "forward passes")):
        usual = {rank: getattr(each.steps, field, 0) for rank, each in before.items()}
        extra = {rank: getattr(each.steps, field, 0) - usual[rank] for rank, each in after.items() if usual.get(rank)}
        if victim in extra and len(extra) > 1:
            message = (
                f"rank {victim} fell out of step: it went through other {unit} than its peers for the same steps, "
                "so the job probably hangs at the end of its loop, which `--steps` cut off"
            )
            return [Gap(message, RUN_TO_THE_END)] if len(set(extra.values())) > 1 else []
    message = f"it is not known whether rank {victim} fell out of step, which hangs only at the end of the loop"
    return [Gap(message, RUN_TO_THE_END)]


def combined(clean: Diagnosis, trials: Sequence[Trial]) -> Diagnosis:
    """The ranks, calls and coverage are those of the clean run."""
    findings = tuple(dict.fromkeys(finding for trial in trials for finding in trial.findings))
    gaps = [gap for trial in trials for gap in trial.gaps]
    if not findings and not gaps and not any(trial.struck for trial in trials):
        gaps.append(Gap("no accident could be provoked", "the notes say why; choose others, or drop `--provoke`"))
    repeats = [trial.diagnosis for trial in trials if trial.diagnosis]
    shown = next((trial.diagnosis for trial in trials if trial.findings and trial.diagnosis), clean)
    accepted = (note for each in repeats for note in each.notes if note.accepted)
    stories = (Note(trial.summary) for trial in trials)
    return replace(
        clean,
        verdict=Verdict.FAULT if findings else Verdict.INCONCLUSIVE if gaps else Verdict.CLEAN,
        job=shown.job,
        findings=findings,
        gaps=tuple(gaps),
        notes=tuple(dict.fromkeys([*stories, *clean.notes, *accepted])),
        stacks=shown.stacks,
        lanes=shown.lanes,
        sources=tuple(sorted(dict(source for each in (*repeats, clean) for source in each.sources).items())),
    )
