"""`hangdoctor analyze`: the post-mortem."""

from __future__ import annotations

import gc

import typer

from hangdoctor.cli import options


def analyze(
    context: typer.Context,
    paths: options.Evidence,
    json: options.Json = None,
    html: options.Html = None,
    junit: options.Junit = None,
    redact: options.Redact = False,
    expect_ranks: options.ExpectRanks = None,
    as_: options.As = None,
    as_torch: options.AsTorch = None,
    as_device_id: options.AsDeviceId = False,
    as_all_groups: options.AsAllGroups = False,
) -> None:
    """Diagnose what a job left behind: 0 clean, 1 a fault, 3 inconclusive."""
    from hangdoctor import api, config
    from hangdoctor.cli import progress
    from hangdoctor.cli.output import Output, verdict_code

    chosen = config.load("analyze", **options.given(context))
    output = Output(around_job=False, redact=chosen.redact, **chosen.reports)
    output.check_files()
    gc.set_threshold(200_000, 100)  # nearly all that is read is kept, so frequent collections only cost time
    with progress.reading() as advance:
        diagnosis = api.analyze(paths, chosen.settings.judging, progress=advance)
    gc.freeze()  # the exit need not go through it either
    output.report(diagnosis)
    output.write_files(diagnosis)
    raise typer.Exit(verdict_code(diagnosis, live=False))
