"""`hangdoctor runs`: what has been recorded, and how each run ended."""

# ruff: noqa: UP045
from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, Optional

import typer

from hangdoctor.errors import UsageError


def runs(
    dir: Annotated[
        Optional[Path], typer.Option("--dir", metavar="DIR", help="Where to look.  [default: where `run` records]")
    ] = None,
    json: Annotated[
        Optional[str], typer.Option("--json", metavar="FILE", help="Also write the list as JSON; - is stdout.")
    ] = None,
) -> None:
    """List the runs, newest first, each with its start, script, ranks, length and outcome."""
    from hangdoctor import config
    from hangdoctor.report import runs as report
    from hangdoctor.report.escape import one_line
    from hangdoctor.watch.run_folders import places
    from hangdoctor.watch.runs import list_runs

    folder = config.load("run", dir=dir).settings.dir
    found = list_runs(folder)
    if json not in (None, "-"):
        _save(Path(json), report.as_json(found))
    if json == "-":
        _show(report.as_json(found))
    elif found:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 80
        _show("".join(f"{line}\n" for line in report.table(found, width)))
    else:
        _show(one_line(f"no runs in {' or '.join(map(str, places(folder))) or 'the default folders'}") + "\n")


def _save(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}", help="name a file in a writable folder") from None


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
