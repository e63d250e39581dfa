"""`hangdoctor status`: what a job is doing now, or how it ended."""

# ruff: noqa: UP045
from __future__ import annotations

import contextlib
import gc
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from hangdoctor.cli import options
from hangdoctor.errors import UsageError

if TYPE_CHECKING:
    from hangdoctor.rundir import Run

REFRESH_S = 1.0


def status(
    run: Annotated[
        Optional[Path], typer.Argument(metavar="[RUN]", help="A run folder, or one above it.  [default: the newest]")
    ] = None,
    dir: options.Dir = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until the job ends, or Ctrl-C.")] = False,
    json: Annotated[
        Optional[str], typer.Option(metavar="FILE", help="Write it as JSON, to this file or to stdout.")
    ] = None,
) -> None:
    """Show whether a job is moving, how fast, and who waits for whom. It never disturbs the job."""
    from rich.console import Console

    from hangdoctor import config
    from hangdoctor.report import status as report
    from hangdoctor.watch import status as source

    if watch and json is not None:
        raise UsageError("`--watch` draws a screen, and cannot write JSON", help="call `status --json` in a loop")
    gc.set_threshold(200_000)
    chosen = source.find(run, config.load("run", dir=dir).settings.dir)
    console = Console(highlight=False)
    if watch and console.is_terminal and not console.is_dumb_terminal:
        _keep_live(chosen)
    now = source.of(chosen)
    if json not in (None, "-"):
        try:
            Path(json).write_text(report.as_json(now), encoding="ascii")
        except OSError as error:
            raise UsageError(
                f"cannot write {json}: {error.strerror}", help="name a file in a writable folder"
            ) from None
    with contextlib.suppress(BrokenPipeError):
        if json == "-":
            sys.stdout.write(report.as_json(now))
        else:
            console.print(report.render(now, console.width), soft_wrap=True)


def _keep_live(run: Run) -> None:
    """On the terminal's other screen, so that only the last status stays in its history."""
    from rich.console import Console

    from hangdoctor.model.status import JobState
    from hangdoctor.report import status as report
    from hangdoctor.watch import status as source

    console = Console(highlight=False)
    with contextlib.suppress(KeyboardInterrupt), console.screen() as screen:
        while True:
            began_s = time.monotonic()
            now = source.of(run)
            if now.state is JobState.ENDED:
                return
            screen.update(report.render(now, console.width, console.height))
            time.sleep(max(REFRESH_S, 3 * (time.monotonic() - began_s)))
