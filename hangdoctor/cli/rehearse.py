"""`hangdoctor rehearse`: `check` for a script that was written for GPUs, on a machine with none."""

from __future__ import annotations

from dataclasses import replace

import typer

from hangdoctor.cli import options
from hangdoctor.settings import Rehearsal


def rehearse(
    context: typer.Context,
    command: options.Command,
    dir: options.Dir = None,
    json: options.Json = None,
    timeout: options.Timeout = None,
) -> None:
    """Run a GPU script on the CPU, and judge it by NCCL's rules."""
    from hangdoctor import api, config
    from hangdoctor.cli.output import Output, verdict_code

    chosen = config.load("check", as_="nccl", **options.given(context))
    output = Output(around_job=True, **chosen.reports)
    outcome = api.run(command, replace(chosen.settings, rehearsal=Rehearsal()), listener=output, own_process=True)
    output.report(outcome.diagnosis)
    output.write_files(outcome.diagnosis)
    raise typer.Exit(verdict_code(outcome.diagnosis, live=True))
