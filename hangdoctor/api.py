"""What programs, and our own commands, call. Nothing here prints or exits."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

from hangdoctor import config, rundir
from hangdoctor.analysis.diagnose import postmortem
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.summary import listing
from hangdoctor.analysis.summary.coverage import NOTHING_RECORDED
from hangdoctor.errors import EvidenceError, HangdoctorError, UsageError
from hangdoctor.model.cluster import NodeExcerpt
from hangdoctor.model.diagnosis import Diagnosis, Gap, Note, Verdict
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.listing import ListedCall
from hangdoctor.report import FORMATS
from hangdoctor.report.audience import Audience
from hangdoctor.rundir import Run
from hangdoctor.settings import Judging, Settings
from hangdoctor.sources.cluster import nodes
from hangdoctor.sources.files.archived_runs import ArchivedRuns
from hangdoctor.sources.files.paths import expand
from hangdoctor.sources.foreign import ForeignReader
from hangdoctor.sources.recording import reader
from hangdoctor.supervisor import inject
from hangdoctor.supervisor.collector import salvage
from hangdoctor.watch import provoke, status
from hangdoctor.watch.attach import collect
from hangdoctor.watch.cluster.peers import key_of
from hangdoctor.watch.outcome import Listener, Outcome
from hangdoctor.watch.start import supervise

PathLike = str | os.PathLike[str]


class _SilentListener:
    def say(self, line: str) -> None:
        pass

    def report(self, diagnosis: Diagnosis, *, stall: bool) -> None:
        pass


def run(
    command: Sequence[str],
    settings: Settings | None = None,
    *,
    listener: Listener | None = None,
    own_process: bool = False,
) -> Outcome:
    """Run a job, record and watch its ranks, and return when it has ended or been stopped.

    `own_process` says that the calling process exists only for this job: it then adopts and reaps the job's orphans.
    """
    if isinstance(command, str) or not command:
        raise UsageError("no command to run", help="give the job's words as a list, as in `['torchrun', 'job.py']`")
    settings = settings or Settings()
    watch = provoke.rehearse if settings.rehearsal and settings.rehearsal.provoke else supervise
    return watch(list(command), settings, listener or _SilentListener(), own_process=own_process)


def analyze(
    paths: PathLike | Iterable[PathLike],
    judging: Judging | None = None,
    *,
    progress: Callable[[int, int], None] | None = None,
) -> Diagnosis:
    """Diagnose what a job left behind: run folders, logs and dumps. Of several runs below one path, the newest is read.

    `progress` gets the bytes of logs and dumps that have been read, and their total.
    """
    given = expand(_as_list(paths))
    foreign = postmortem.ForeignEvidence(judging.expect_ranks if judging else None)
    with closing(ForeignReader(progress)) as files:
        for evidence in files.read(given):
            foreign.add(evidence)
        runs, notes = _newest_jobs(given, files.archived)
        replay = Replay((judging or Judging()).of_run(rehearsed=any(run.rehearsal.exists() for run in runs)))
        excerpts, digest_gaps = files.digests.newest()
        for evidence in _evidence(runs, excerpts):
            replay.advance(evidence)
        recorded = postmortem.of_recording(replay) if runs or excerpts else None
        clean = recorded is not None and recorded.verdict is Verdict.CLEAN  # then any stall in it has passed
        saved = files.read_saved([] if clean else runs, _last_call_ns(replay))
        for evidence in chain(saved, files.finish(), [Evidence(gaps=tuple(digest_gaps))]):
            foreign.add(evidence)
        if not recorded and not foreign.log_events:
            why = next(iter(foreign.gaps), Gap(f"no recording, log or dump under {', '.join(given[:3])}"))
            raise EvidenceError(why.message, help=why.help or "pass a run folder, the job's output, or its dumps")
        diagnosis = postmortem.diagnose(recorded, foreign, replay if recorded else None)
        if not diagnosis.findings and any(process.lost_before for process in replay.processes.values()):
            diagnosis = replace(diagnosis, gaps=(*_saved_findings(runs, files.archived), *diagnosis.gaps))
        if recorded and not replay.registry.worlds and (starting := status.while_starting(runs)):
            others = (each for each in diagnosis.gaps if each != NOTHING_RECORDED)
            diagnosis = replace(diagnosis, gaps=(starting, *others))
        slow = status.stragglers_of(runs, replay)
    return replace(diagnosis, notes=(*diagnosis.notes, *notes), stragglers=slow)


def attach(pid: int, *, seconds: float = 5, folder: Path | None = None) -> tuple[Path, Diagnosis]:
    """Sample a running job's ranks on this host. Returns the folder in which that was saved, and its diagnosis."""
    saved = collect(pid, seconds=seconds, folder=folder)
    return saved, analyze(saved)


def render(diagnosis: Diagnosis, format: str = "text", *, redact: bool = False) -> str:
    """A report in one of the formats `text`, `json`, `junit` and `html`. Credentials in it are masked.

    `redact` also leaves out source text, hosts, addresses and the folders of paths.
    """
    if format not in FORMATS:
        raise UsageError(f"there is no report format {format!r}", help=f"choose one of {', '.join(FORMATS)}")
    return FORMATS[format](Audience(public=redact).shown(diagnosis))


def load_settings(command: config.Command = "run", folder: PathLike | None = None) -> Settings:
    """What that command would use in `folder`: its defaults, then `pyproject.toml`, then `HANGDOCTOR_*` variables."""
    return config.load(command, None if folder is None else Path(folder)).settings


def calls(paths: PathLike | Iterable[PathLike]) -> Iterator[ListedCall]:
    """The recorded calls, each process's in order."""
    given = _as_list(paths)
    for path in map(Path, given):
        if not rundir.runs_under(path):
            problem = f"no recording under {path}" if path.exists() else f"{path} does not exist"
            raise EvidenceError(problem, help="pass the folder that `hangdoctor run` printed")
    runs, _ = _newest_jobs(given, ArchivedRuns())
    return listing.calls(_evidence(runs))


def recording_variables(
    folder: Path | None, run_id: str | None = None, trace: str = "auto", gpu_timing: bool = True
) -> tuple[Path, dict[str, str]]:
    """Make a run folder, and return it with the variables under which ranks record into it by themselves."""
    try:
        made = rundir.create(folder)
        inject.install(made, None, trace, gpu_timing)
        if run_id is not None:
            nodes.NodeInfo(run_id=key_of(run_id)).save(made)
    except OSError as error:
        raise HangdoctorError(f"cannot record: {error}", help="pass a `--dir` that can be written") from None
    return made.path, inject.variables(made, os.environ)


def _as_list(paths: PathLike | Iterable[PathLike]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]


def _newest_jobs(paths: Sequence[str], archived: ArchivedRuns) -> tuple[list[Run], list[Note]]:
    """For each path, the run folders of its newest job, and a note if it holds others."""
    runs, notes = [], []
    for path in map(Path, paths):
        found = sorted((*archived.under(path), *rundir.runs_under(path)), key=lambda run: run.path.name)
        together = nodes.of_one_job(found[-1], found) if found else []
        runs += together
        if not {run.path.name for run in found} <= {run.path.name for run in together}:
            newest = Path(archived.name_of(found[-1].path)).name
            notes.append(Note(f"{path} holds {len(found)} runs; this is the newest, {newest}"))
    return list({run.path.resolve(): run for run in runs}.values()), notes


def _last_call_ns(replay: Replay) -> dict[int, int]:
    """When each rank entered its newest call, by its own host's clock."""
    times: dict[int, int] = {}
    for process in replay.processes.values():
        newest = int(process.history["entered_ns"].max(initial=0))
        for rank in {membership.rank for membership in process.memberships.values()}:
            times[rank] = max(newest, times.get(rank, 0))
    return times


def _saved_findings(runs: Sequence[Run], archived: ArchivedRuns) -> list[Gap]:
    """What the supervisor reported while the job ran, for logs that have since lost their oldest calls."""
    seen = {message: archived.name_of(run.path / "report.txt") for run in runs for message in reader.reported(run)[:3]}
    return [Gap(f"the supervisor saw what the logs no longer hold: {m}", f"read {at}") for m, at in seen.items()]


def _evidence(runs: Sequence[Run], excerpts: Sequence[NodeExcerpt] = ()) -> Iterator[Evidence]:
    salvage()
    yield from nodes.read(runs, excerpts)
