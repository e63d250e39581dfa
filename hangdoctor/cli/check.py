"""`hangdoctor check`: run a job in CI. It ends any hang, and its exit code is the verdict."""

from __future__ import annotations

from typing import Literal

import typer

from hangdoctor.cli import options


def check(
    context: typer.Context,
    command: options.Command,
    dir: options.Dir = None,
    run_id: options.RunId = None,
    json: options.Json = None,
    html: options.Html = None,
    junit: options.Junit = None,
    redact: options.Redact = False,
    timeout: options.Timeout = None,
    startup_timeout: options.StartupTimeout = None,
    grace: options.Grace = None,
    expect_ranks: options.ExpectRanks = None,
    as_: options.As = None,
    as_torch: options.AsTorch = None,
    as_device_id: options.AsDeviceId = False,
    as_all_groups: options.AsAllGroups = False,
    confirm: options.Confirm = None,
    trace: options.Trace = None,
    gpu_timing: options.GpuTiming = None,
) -> None:
    """Run a job as a CI gate: 0 clean, 1 a fault or a failed job, 3 inconclusive.

    By default the timeout is 120 s, the start-up timeout 600 s and the grace 2 s. A deadlock is stopped at once,
    or after 5 s on a backend that queues its calls, such as NCCL.
    """
    run_gate("check", context, command)


def run_gate(name: Literal["check", "rehearse"], context: typer.Context, command: list[str]) -> None:
    """Run the job with that command's settings, report, and exit with the verdict."""
    from hangdoctor import api, config
    from hangdoctor.cli.output import INTERRUPTED, Output, verdict_code
    from hangdoctor.report.wording import statement

    chosen = config.load(name, **options.given(context))
    output = Output(around_job=True, redact=chosen.redact, **chosen.reports)
    output.check_files()
    outcome = api.run(command, chosen.settings, listener=output, own_process=True)
    output.audience.learn_names(outcome.diagnosis)
    if outcome.told and outcome.diagnosis.findings:  # it was printed while the job still ran
        output.say(f"fault: {statement(outcome.diagnosis.findings[0])}; the report is above")
        output.annotate(outcome.diagnosis)
    elif outcome.reporter is None or outcome.diagnosis.gaps:
        output.report(outcome.diagnosis)
        output.annotate(outcome.diagnosis)
    else:
        output.say(f"{outcome.diagnosis.verdict.value}: node {outcome.reporter} prints the report")
    output.write_files(outcome.diagnosis)
    raise typer.Exit(INTERRUPTED if outcome.interrupted else verdict_code(outcome.diagnosis, live=True))
