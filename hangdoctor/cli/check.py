"""`hangdoctor check`: the same engine as a gate. It ends any hang, and its exit code is the verdict."""

from __future__ import annotations

from dataclasses import replace

import typer

from hangdoctor.cli import options
from hangdoctor.settings import CHECK


def check(
    command: options.Command,
    dir: options.Dir = None,
    json: options.Json = None,
    html: options.Html = None,
    junit: options.Junit = None,
    timeout: options.Timeout = None,
    startup_timeout: options.StartupTimeout = None,
    grace: options.Grace = None,
    expect_ranks: options.ExpectRanks = None,
    as_: options.As = None,
    as_torch: options.AsTorch = None,
    as_device_id: options.AsDeviceId = False,
    as_all_groups: options.AsAllGroups = False,
) -> None:
    """Run a job as a CI gate: 0 clean, 1 a fault or a failed job, 3 inconclusive.

    By default the timeout is 120 s, the start-up timeout 600 s and the grace 2 s.
    """
    from hangdoctor import api
    from hangdoctor.cli.output import INTERRUPTED, Output, verdict_code

    chosen = options.given(
        dir=dir,
        timeout_s=timeout,
        startup_timeout_s=startup_timeout,
        grace_s=grace,
        judging=options.judging(expect_ranks, as_, as_torch, as_device_id, as_all_groups),
    )
    output = Output(around_job=True, json=json, html=html, junit=junit)
    output.check_files()
    outcome = api.run(command, replace(CHECK, **chosen), listener=output, own_process=True)  # type: ignore[arg-type]
    output.report(outcome.diagnosis)
    output.write_files(outcome.diagnosis)
    raise typer.Exit(INTERRUPTED if outcome.interrupted else verdict_code(outcome.diagnosis, live=True))
