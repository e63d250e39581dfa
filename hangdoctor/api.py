"""What programs, and our own commands, call. Nothing here prints or exits."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hangdoctor import config, rundir
from hangdoctor.analysis import listing, triage
from hangdoctor.analysis.replay import Replay
from hangdoctor.errors import EvidenceError, HangdoctorError, UsageError
from hangdoctor.model.diagnosis import Diagnosis, Note
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.listing import ListedCall
from hangdoctor.report import FORMATS
from hangdoctor.rundir import Run
from hangdoctor.settings import Judging, Settings
from hangdoctor.sources import recording
from hangdoctor.supervisor import inject
from hangdoctor.supervisor.collector import salvage
from hangdoctor.watch.job import Outcome, supervise
from hangdoctor.watch.watcher import Listener

PathLike = str | os.PathLike[str]


class _Silence:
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
    return supervise(list(command), settings or Settings(), listener or _Silence(), own_process=own_process)


def analyze(paths: PathLike | Iterable[PathLike], judging: Judging | None = None) -> Diagnosis:
    """Diagnose what a job left behind. Of several runs below one path, the newest is read."""
    runs, notes = _runs(paths)
    replay = Replay(judging)
    for evidence in _evidence(runs):
        replay.advance(evidence)
    diagnosis = triage.diagnose(replay)
    return replace(diagnosis, notes=(*diagnosis.notes, *notes))


def render(diagnosis: Diagnosis, format: str = "text") -> str:
    """A report in one of the formats `text`, `json`, `junit` and `html`."""
    if format not in FORMATS:
        raise UsageError(f"there is no report format {format!r}", help=f"choose one of {', '.join(FORMATS)}")
    return FORMATS[format](diagnosis)


def load_settings(command: config.Command = "run", folder: PathLike | None = None) -> Settings:
    """What that command would use in `folder`: its defaults, then `pyproject.toml`, then `HANGDOCTOR_*` variables."""
    return config.load(command, None if folder is None else Path(folder)).settings


def calls(paths: PathLike | Iterable[PathLike]) -> Iterator[ListedCall]:
    """The recorded calls, each process's in order."""
    return listing.calls(_evidence(_runs(paths)[0]))


def recording_variables(folder: Path | None) -> tuple[Path, dict[str, str]]:
    """Make a run folder, and return it with the variables under which ranks record into it by themselves."""
    try:
        made = rundir.create(folder)
        inject.install(made, None)
    except OSError as error:
        raise HangdoctorError(f"cannot record: {error}", help="pass a `--dir` that can be written") from None
    return made.path, inject.variables(made, os.environ)


def _runs(paths: PathLike | Iterable[PathLike]) -> tuple[list[Run], list[Note]]:
    runs, notes = [], []
    for path in map(Path, [paths] if isinstance(paths, (str, os.PathLike)) else paths):
        if not path.exists():
            raise EvidenceError(f"{path} does not exist", help="pass the folder that `hangdoctor run` printed")
        found = rundir.runs_under(path)
        if not found:
            raise EvidenceError(f"no recording under {path}", help="pass the folder that `hangdoctor run` printed")
        runs.append(found[-1])
        if found[1:]:
            notes.append(Note(f"{path} holds {len(found)} runs; this is the newest, {found[-1].path.name}"))
    return list(dict.fromkeys(runs)), notes


def _evidence(runs: Sequence[Run]) -> Iterator[Evidence]:
    salvage()
    for each in runs:
        yield from recording.read(each)
