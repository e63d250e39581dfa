"""`hangdoctor rehearse`: `check` for a script that was written for GPUs, on a machine with none."""

from __future__ import annotations

from typing import Annotated

import typer

from hangdoctor.cli import options
from hangdoctor.cli.check import run_gate


def rehearse(
    context: typer.Context,
    command: options.Command,
    ranks: options.Ranks = None,
    steps: options.Steps = None,
    provoke: options.Provoke = None,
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
    as_: options.ImpliedAs = None,
    as_torch: options.AsTorch = None,
    as_device_id: options.AsDeviceId = False,
    as_all_groups: options.AsAllGroups = False,
    confirm: options.Confirm = None,
    trace: options.Trace = None,
    module: Annotated[bool, typer.Option("-m", hidden=True)] = False,  # the first word of `--ranks 8 -m module`
) -> None:
    """Run an unchanged GPU script on the CPU, and judge it by NCCL's rules.

    The job gets stand-in GPUs and a simulated NCCL, and computes real values. The exit code is that of `check`:
    0 clean, 1 a fault or a failed job, 3 inconclusive, as when the script needs something that has no stand-in.
    """
    del context.params["module"]
    run_gate("rehearse", context, ["-m", *command] if module else command)
