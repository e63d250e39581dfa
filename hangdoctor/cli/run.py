"""`hangdoctor run`: record a job in production, and stay out of its way."""

# ruff: noqa: UP045
from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from hangdoctor.cli import options
from hangdoctor.errors import HangdoctorError
from hangdoctor.model.diagnosis import Ending, Job, Verdict

if TYPE_CHECKING:
    from hangdoctor.cli.output import Output
    from hangdoctor.watch.outcome import Outcome

STOPPED_CODES = {Ending.DEADLOCK: 86, Ending.TIMEOUT: 124}


class OnDeadlock(str, Enum):
    KILL = "kill"
    WAIT = "wait"


def run(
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
    warn_after: Annotated[
        Optional[str], typer.Option(metavar="SECONDS", help="Say who waits for whom, and leave the job running.")
    ] = None,
    on_deadlock: Annotated[
        Optional[OnDeadlock], typer.Option(help="After a proven deadlock; wait keeps the job for a debugger.")
    ] = None,
    on_hang: Annotated[
        Optional[str], typer.Option(metavar="COMMAND", help="Run once per stall, with the JSON report's path.")
    ] = None,
    on_resume: Annotated[
        Optional[str], typer.Option(metavar="COMMAND", help="Run when a reported stall is over, in the same way.")
    ] = None,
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
    """Run a job, and report a hang when it happens.

    The exit code is the job's own, or 86 after a proven deadlock and 124 after a timeout. By default there is no
    timeout, the first warning comes after 60 s, a deadlocked job is stopped 30 s after its report, and the grace is
    30 s.
    """
    from hangdoctor import config
    from hangdoctor.cli.output import Output
    from hangdoctor.watch.start import supervise  # not through the API, whose imports the job would wait for

    chosen = config.load("run", **options.given(context))
    output = Output(around_job=True, redact=chosen.redact, **chosen.reports)
    outcome = supervise(command, chosen.settings, output, own_process=True)
    output.audience.learn_names(outcome.diagnosis)
    job = outcome.diagnosis.job
    assert job is not None
    try:
        _print_summary(output, outcome)
        output.write_files(outcome.diagnosis)
    except HangdoctorError as error:  # the exit code stays the job's
        output.say(error.message)
    raise typer.Exit(STOPPED_CODES[job.ended] if job.ended in STOPPED_CODES else job.exit_code or 0)


def _print_summary(output: Output, outcome: Outcome) -> None:
    from hangdoctor.report import pace

    diagnosis = outcome.diagnosis
    if outcome.folder is None or diagnosis.job is None:
        return
    _print_verdict(output, outcome, outcome.folder, diagnosis.job)
    for straggler in diagnosis.stragglers[:1]:
        between = pace.between_text(straggler, diagnosis.root)
        output.say(f"straggler: {pace.straggler_text(straggler)}" + (f"; {between}" if between else ""))


def _print_verdict(output: Output, outcome: Outcome, folder: Path, job: Job) -> None:
    diagnosis = outcome.diagnosis
    saved = f"the report is in {folder / 'report.txt'}"
    saved += f", and node {outcome.reporter} has printed it" if outcome.reporter else ""
    if job.ended in STOPPED_CODES:  # the report is already printed, but the launcher's errors follow it
        why = diagnosis.findings[0].message if diagnosis.findings else "no progress"
        output.say(f"stopped the job ({job.ended.value}): {why}; {saved}")
    elif diagnosis.verdict == Verdict.CLEAN:
        count = len(diagnosis.notes)
        harmless = "1 harmless note is" if count == 1 else f"{count} harmless notes are"
        notes = f"; {harmless} in {folder / 'report.txt'}" if count else ""
        output.say(f"clean: {diagnosis.ranks_seen} ranks agreed on {diagnosis.calls_seen} calls{notes}")
    elif diagnosis.findings and not outcome.told and not outcome.reporter:
        output.report(diagnosis)
    elif diagnosis.findings:
        output.say(f"{diagnosis.findings[0].message}; {saved}")
    else:
        gap = diagnosis.gaps[0]
        output.say(f"inconclusive: {gap.message}" + (f" ({gap.help})" if not diagnosis.ranks_seen else f"; {saved}"))
