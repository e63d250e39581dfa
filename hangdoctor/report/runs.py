"""The list of runs, as a table of two lines a run and as JSON. A folder's name is never cut, so it can be copied."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from rich.cells import cell_len, set_cell_size

from hangdoctor.model.diagnosis import Ending, Verdict
from hangdoctor.model.listed_runs import Caveat, ListedRun
from hangdoctor.report.escape import no_command, one_line
from hangdoctor.report.json import inert

SCHEMA = 1
_HEADINGS = ("started", "script", "ranks", "length", "outcome")
_NOT_KNOWN = "-"
_GAP = "  "
_OUTCOME_COLUMNS = 23  # for `group-creation-mismatch`
_FEWEST_SCRIPT_COLUMNS = 10
_CAVEATS = {
    Caveat.UNREADABLE: "it cannot be read",
    Caveat.DAMAGED: "its folder is damaged",
    Caveat.SUPERVISOR_GONE: "its supervisor is gone",
    Caveat.UNWATCHED: "not watched",
    Caveat.OUT_OF_SIGHT: "cannot tell from here",
    Caveat.NO_RANKS: "no rank has recorded",
}


def table(runs: Sequence[ListedRun], width: int = 80) -> Iterator[str]:
    """Times are in this host's zone."""
    rows = [(_start(run), _script(run), str(run.ranks or _NOT_KNOWN), _length(run), _outcome(run)) for run in runs]
    start, script, ranks, length, _ = (max(map(cell_len, column)) for column in zip(_HEADINGS, *rows, strict=True))
    others = start + ranks + length + 4 * len(_GAP)
    script = min(script, max(width - others - _OUTCOME_COLUMNS, _FEWEST_SCRIPT_COLUMNS))

    def line(cells: Sequence[str]) -> str:
        left = set_cell_size(cells[0], start), _fitted(cells[1], script)
        return _GAP.join([*left, cells[2].rjust(ranks), cells[3].rjust(length), cells[4]])

    yield line(_HEADINGS)
    parent: Path | None = None
    for run, row in zip(runs, rows, strict=True):
        folder = run.folders[0].absolute()
        if parent != (parent := folder.parent):
            yield f"in {one_line(str(parent))}"
        yield line(row)
        name = _GAP + one_line(folder.name) + (f" ({len(run.folders)} nodes)" if run.folders[1:] else "")
        padding = " " * max(others + script - cell_len(name), len(_GAP))
        yield no_command(f"{name}{padding}{_detail(run)}".rstrip())


def _fitted(text: str, columns: int) -> str:
    return set_cell_size(text, columns) if cell_len(text) <= columns else set_cell_size(text, columns - 3) + "..."


def _start(run: ListedRun) -> str:
    return f"{run.started.astimezone():%Y-%m-%d %H:%M %Z}" if run.started else _NOT_KNOWN


def _script(run: ListedRun) -> str:
    if not run.script:
        return _NOT_KNOWN
    path = PurePosixPath(run.script)
    return one_line(f"-m {path.parent.name}" if path.name == "__main__.py" and path.parent.name else path.name)


def _length(run: ListedRun) -> str:
    if run.length_s is None:
        return _NOT_KNOWN
    minutes, seconds = divmod(int(run.length_s), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        text = f"{days}d{hours:02}h" if days else f"{hours}h{minutes:02}m"
    else:
        text = f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
    return ">" * run.ran_longer + text


def _outcome(run: ListedRun) -> str:
    job = run.job
    if job is None or job.ended is None:
        words = run.state.value
    elif job.ended is not Ending.EXITED:
        words = job.ended.value
    elif job.exit_code == 0 and run.verdict is Verdict.CLEAN:
        words = "clean"
    else:
        words = "ended" if job.exit_code is None else f"exit code {job.exit_code}"
    return f"{words}, rehearsed" if run.rehearsed and len(words) + len(", rehearsed") <= _OUTCOME_COLUMNS else words


def _detail(run: ListedRun) -> str:
    if run.kind:
        return run.kind.value
    if run.caveat:
        return _CAVEATS[run.caveat]
    if run.stall_reported:
        return "a stall was reported"
    return run.verdict.value if run.verdict and not _outcome(run).startswith(run.verdict.value) else ""


def as_json(runs: Sequence[ListedRun]) -> str:
    """In ASCII, and safe to print to a CI log."""
    return inert(json.dumps({"schema": SCHEMA, "runs": [_document(run) for run in runs]}, indent=2)) + "\n"


def _document(run: ListedRun) -> dict[str, Any]:
    job = run.job
    return {
        "folders": [str(path.absolute()) for path in run.folders],
        "started": run.started and run.started.astimezone().isoformat(timespec="seconds"),
        "script": run.script,
        "ranks": run.ranks,
        "length_s": None if run.length_s is None else round(run.length_s, 1),
        "ran_longer": run.ran_longer,
        "state": run.state.value,
        "job": job and {"ended": job.ended and job.ended.value, "exit_code": job.exit_code},
        "verdict": run.verdict and run.verdict.value,
        "kind": run.kind and run.kind.value,
        "stall_reported": run.stall_reported,
        "rehearsed": run.rehearsed,
        "caveat": run.caveat and run.caveat.value,
    }
