"""`hangdoctor status`: what a job is doing now, or how it ended."""

# ruff: noqa: UP045
from __future__ import annotations

import contextlib
import gc
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from hangdoctor.cli import json_output, options
from hangdoctor.errors import UsageError

if TYPE_CHECKING:
    from rich.console import Console

    from hangdoctor.report.audience import Audience
    from hangdoctor.rundir import Run

REFRESH_S = 1.0


def status(
    run: Annotated[
        Optional[Path], typer.Argument(metavar="[RUN]", help="A run folder, or one above it.  [default: the newest]")
    ] = None,
    dir: options.DirToRead = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until the job ends, or Ctrl-C.")] = False,
    json: json_output.Json = None,
    redact: options.Redact = False,
) -> None:
    """Show whether a job is moving, how fast, and who waits for whom. It never disturbs the job."""
    gc.set_threshold(200_000)  # before the imports, which would otherwise set off many collections
    from rich.console import Console

    from hangdoctor import config
    from hangdoctor.report import status as report
    from hangdoctor.report.audience import Audience
    from hangdoctor.watch import status as source

    if watch and json is not None:
        raise UsageError("`--watch` draws a screen, and cannot write JSON", help="call `status --json` in a loop")
    stored = config.load("run", dir=dir, redact=redact)
    chosen, audience = source.find(run, stored.settings.dir), Audience(public=stored.redact)
    gc.freeze()  # neither forked workers nor the exit need go through all that is imported
    console = Console(highlight=False)
    if watch and console.is_terminal and not console.is_dumb_terminal:
        _keep_live(chosen, audience, console)
    now = audience.shown(source.of(chosen))
    if json == "-":
        json_output.show(report.as_json(now))
        return
    if json is not None:
        json_output.save(json, report.as_json(now))
    with console.capture() as screen:
        console.print(report.render(now, console.width), soft_wrap=True)
    json_output.show(screen.get())


def _keep_live(run: Run, audience: Audience, console: Console) -> None:
    """On the terminal's other screen, so that only the last status stays in its history."""
    from hangdoctor.model.status import JobState
    from hangdoctor.report import status as report
    from hangdoctor.watch import status as source

    with contextlib.suppress(KeyboardInterrupt), console.screen() as screen:
        while True:
            began_s = time.monotonic()
            now = audience.shown(source.of(run))
            if now.state is JobState.ENDED:
                return
            screen.update(report.render(now, console.width, console.height))
            time.sleep(max(REFRESH_S, 3 * (time.monotonic() - began_s)))
