"""Keeps the events of nodes apart from those of jobs, and then weighs each job's findings against them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hangdoctor.analysis.diagnose.logs import LogFindings
from hangdoctor.analysis.logs.hardware import faults, jobs, remarks
from hangdoctor.analysis.logs.hardware.jobs import PlacedJob
from hangdoctor.analysis.logs.hardware.joins import JobIndex, Joined
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.model.diagnosis import Diagnosis, Finding, Gap, Note, Verdict, WorldId
from hangdoctor.model.hardware_events import GpuQueried, HardwareEvent, NodeReportRead, XidLogged
from hangdoctor.model.log_events import LogEvent, TextRead
from hangdoctor.model.output_events import LastOutput

_MOST_JOBS = 64
_MOST_NAMED = 3
_NO_JOB = PlacedJob(WorldId(), (), failed=False)


def apart(events: Sequence[LogEvent]) -> tuple[list[LogEvent], list[HardwareEvent]]:
    """The jobs' events and the nodes'. A file with only the latter leaves no trace among the former."""
    of_jobs = {event.file for event in events if not isinstance(event, HardwareEvent | TextRead | LastOutput)}
    hardware = [event for event in events if isinstance(event, HardwareEvent)]
    hardware = [event for event in hardware if not (isinstance(event, NodeReportRead) and event.file in of_jobs)]
    of_nodes = {event.file for event in hardware} - of_jobs
    return [each for each in events if not isinstance(each, HardwareEvent) and each.file not in of_nodes], hardware


def weigh(
    events: Sequence[HardwareEvent],
    recorded: Diagnosis,
    logged: list[Finding],
    from_logs: LogFindings,
    replay: Replay | None,
) -> tuple[Diagnosis, list[Finding], list[Gap], list[Note]]:
    """The recording's diagnosis and the logs' findings as the events leave them, and what the other events say."""
    if not events:
        return recorded, logged, [], []
    placed = [
        jobs.of_logs(
            world,
            context,
            from_logs.endings[world],
            _of(world, logged) or _of(world, from_logs.unfolded),
            from_logs.names.get(world),
        )
        for world, context in from_logs.contexts.items()
    ]
    if replay is None or not (recorded.findings or recorded.verdict is Verdict.CLEAN or not placed):
        return recorded, *_weighed(events, placed, logged, may_ask=True)
    placed = jobs.of_recording(replay, recorded.findings, placed)[-_MOST_JOBS:]
    findings, gaps, notes = _weighed(events, placed, recorded.findings, may_ask=False)
    return replace(recorded, findings=tuple(findings)), logged, gaps, notes


def _weighed(
    events: Sequence[HardwareEvent], placed: Sequence[PlacedJob], findings: Sequence[Finding], may_ask: bool
) -> tuple[list[Finding], list[Gap], list[Note]]:
    """With `may_ask` there can be gaps, which would keep a recording from being clean."""
    errors = [event for event in events if _is_error(event)]
    result, counted, unsettled = list(findings), [], []
    for job in placed or [_NO_JOB]:
        index = JobIndex(job, events)
        joins = [index.join(event) for event in errors]
        revised, causes = faults.explained(job, joins)
        result = _with(result, job.world, revised) if causes else result
        counted += [*causes, *_aftermath(causes, joins)]
        unsettled += [remarks.remark(each, job) for each in joins]
    settled = {each.event for each in counted}
    unexplained = may_ask and not result
    gaps, notes = remarks.told([each for each in unsettled if each.joined.event not in settled], unexplained)
    return result, gaps, [*notes, *_without_errors(events, errors)]


def _of(world: WorldId, findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.world == world]


def _with(findings: list[Finding], world: WorldId, revised: list[Finding]) -> list[Finding]:
    """A world keeps its place among the others. A job's latest attempt comes first."""
    others = [finding for finding in findings if finding.world != world]
    own = [at for at, finding in enumerate(findings) if finding.world == world]
    earlier = sum((each.world.index, -each.world.attempt) < (world.index, -world.attempt) for each in others)
    at = own[0] if own else earlier
    return [*others[:at], *revised, *others[at:]]


def _is_error(event: HardwareEvent) -> bool:
    return not isinstance(event, NodeReportRead) and not (isinstance(event, GpuQueried) and event.sign is None)


def _aftermath(causes: Sequence[Joined], joins: Sequence[Joined]) -> list[Joined]:
    """What else a failed GPU shows, and the lesser Xids that its neighbours log at that time."""
    gpus = {(each.host, each.event.bus) for each in causes if each.event.bus is not None}
    hosts = {each.host for each in causes}
    lesser = (each for each in joins if isinstance(each.event, XidLogged) and faults.fault_of(each) is None)
    return [
        *(each for each in joins if (each.host, each.event.bus) in gpus and (each.fits or each.event.when is None)),
        *(each for each in lesser if each.host in hosts and each.fits),
    ]


def _without_errors(events: Sequence[HardwareEvent], errors: Sequence[HardwareEvent]) -> list[Note]:
    files = sorted({each.file for each in events if isinstance(each, NodeReportRead)} - {each.file for each in errors})
    if not files:
        return []
    listed = ", ".join(files[:_MOST_NAMED]) + (f" and {len(files) - _MOST_NAMED} more" if files[_MOST_NAMED:] else "")
    return [Note(f"found no error of a GPU, a link or host memory in {listed}; a reboot clears such errors")]
