"""One diagnosis from our own recordings and from foreign evidence. Records of calls outrank what text lets us infer."""

from __future__ import annotations

from dataclasses import replace

from hangdoctor.analysis.diagnose import hardware, order, recordings
from hangdoctor.analysis.diagnose.logs import LogFindings, analyze_logs, observed, stall
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.summary import endings
from hangdoctor.model.diagnosis import Certainty, Citation, Diagnosis, Finding, Gap, Job, Kind, Note, Verdict
from hangdoctor.model.dump_summary import DumpSummary
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.log_events import LogEvent
from hangdoctor.settings import Judging


class ForeignEvidence:
    """Gathers everything but our own recordings: what text states, and the calls in Flight Recorder dumps."""

    def __init__(self, expect_ranks: int | None = None) -> None:
        self.log_events: list[LogEvent] = []
        self.notes: list[Note] = []
        self.dumps = Replay(Judging(expect_ranks=expect_ranks))

    @property
    def gaps(self) -> list[Gap]:
        return self.dumps.gaps

    def add(self, evidence: Evidence) -> None:
        self.log_events += evidence.log_events
        self.dumps.advance(evidence)
        self.notes += evidence.notes


def of_recording(replay: Replay, job: Job | None = None) -> Diagnosis:
    """Of a job that has ended. Ranks that were killed where they stood, with nobody watching, are judged as they stood.

    That is how a time limit leaves a job when it takes the supervisor too. `replay` then forgets their deaths.
    """
    diagnosis = recordings.diagnose(replay, job)
    unwatched = diagnosis.job is None or diagnosis.job.exit_code is None
    guesses = all(each.kind is Kind.RANK_CRASHED and each.certainty is Certainty.LIKELY for each in diagnosis.findings)
    if diagnosis.limits or (diagnosis.findings and not (unwatched and guesses)):
        return diagnosis
    killed = endings.killed_while_stalled(replay)
    for process in killed:
        process.ended, process.stopped = None, True
    before = recordings.diagnose(replay, job) if killed else diagnosis
    return replace(before, notes=(*before.notes, endings.note(None))) if killed and before.findings else diagnosis


def diagnose(recorded: Diagnosis | None, foreign: ForeignEvidence, replay: Replay | None = None) -> Diagnosis:
    """`replay` is that of the recording."""
    if recorded is not None and recorded.limits:  # the job's output would only show the crash that followed
        return recorded
    expect_ranks = foreign.dumps.judging.expect_ranks
    of_jobs, of_nodes = hardware.apart(foreign.log_events)
    from_logs = analyze_logs(of_jobs, expect_ranks)
    findings = _with_matcher(from_logs, foreign)
    base = recorded or Diagnosis(verdict=Verdict.INCONCLUSIVE)
    base, findings, node_gaps, node_notes = hardware.weigh(of_nodes, base, findings, from_logs, replay)
    notes, gaps = [*from_logs.notes, *node_notes, *foreign.notes], list(foreign.gaps)
    observations, last_step = observed(from_logs, findings)
    # The logs of several attempts do not say which of them was recorded.
    same_job = recorded is None or (recorded.verdict is not Verdict.CLEAN and len(from_logs.contexts) == 1)
    stalled = base.stall or (stall(from_logs, findings) if same_job else None)
    if base.findings:
        news = [each for each in from_logs.stated if each.message not in {known.message for known in base.findings}]
        notes += [Note(f"the logs add: {finding.message}") for finding in news[:2]]
        findings = []
    elif not findings:
        settled = recorded or (node_gaps and not from_logs.contexts)  # what to collect is said already
        gaps = [*node_gaps, *from_logs.gaps, *gaps, *([] if settled else [last_step])]
    elif not {finding.world for finding in findings}.issuperset(from_logs.unexplained):
        gaps += from_logs.gaps
    found, missing = (*base.findings, *findings), (*base.gaps, *gaps)
    return replace(
        base,
        verdict=Verdict.FAULT if found else Verdict.INCONCLUSIVE if missing else base.verdict,
        ranks_seen=max(base.ranks_seen, from_logs.ranks_seen),
        ranks_expected=base.ranks_expected or from_logs.ranks_expected or expect_ranks,
        calls_seen=base.calls_seen or sum(process.history.total for process in foreign.dumps.processes.values()),
        findings=found,
        notes=(*base.notes, *notes),
        gaps=missing,
        observations=() if recorded else tuple(observations),
        stacks=base.stacks or tuple(from_logs.stacks),
        stall=stalled,
    )


def _with_matcher(from_logs: LogFindings, foreign: ForeignEvidence) -> list[Finding]:
    """The matcher compares all the collectives in the dumps, and so finds the first that differs."""
    stores = {world.id: world.store for world in foreign.dumps.registry.worlds}
    files = {(dump.job, dump.rank): dump.file for dump in foreign.log_events if isinstance(dump, DumpSummary)}
    matched = []
    for finding in recordings.mismatches(foreign.dumps).findings if stores else ():
        store = stores[finding.world] or ""
        ranks = [label.ranks[0] for label in finding.calls if label.ranks]
        cited = tuple(Citation(files[store, rank]) for rank in ranks[:4] if (store, rank) in files)
        if store in from_logs.worlds:
            matched.append(replace(finding, world=from_logs.worlds[store], citations=cited))
    out_of_step = {
        finding.world for finding in matched if finding.kind is not Kind.ARGUMENT_MISMATCH or finding.waiting
    }
    earlier = [each for each in from_logs.stated if each.kind in order.BEFORE_A_MISMATCH]
    explained = {finding.world for finding in earlier}
    others = [each for each in (*from_logs.stated, *from_logs.inferred) if each.world not in explained | out_of_step]
    findings = [*earlier, *others, *(finding for finding in matched if finding.world not in explained)]
    return sorted(findings, key=lambda finding: (finding.world.index, -finding.world.attempt))
