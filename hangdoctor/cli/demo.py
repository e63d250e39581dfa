"""`hangdoctor demo`: run a bundled broken job on the CPU and show its report."""

from __future__ import annotations

import importlib.util
import shutil
import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hangdoctor.cli import options
from hangdoctor.errors import UsageError
from hangdoctor.settings import CHECK

if TYPE_CHECKING:
    from hangdoctor.model.diagnosis import Diagnosis

DEMOS = Path(__file__).parent.with_name("demos")
RANKS = {"rank0-logs": 3, "uneven-batches": 3, "both-send": 2}


def demo(
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(RANKS)}.")] = "rank0-logs",
    json: options.Json = None,
    html: options.Html = None,
    junit: options.Junit = None,
    redact: options.Redact = False,
) -> None:
    """Run a small broken job on the CPU, and show its report. Without torch, show a recording of it."""
    from hangdoctor import api, config
    from hangdoctor.cli.output import INTERRUPTED, Output

    if name not in RANKS:
        raise UsageError(f"there is no demo {name!r}", help=f"choose one of {', '.join(RANKS)}")
    redact = config.load("analyze", redact=redact).redact
    output = Output(around_job=False, redact=redact, json=json, html=html, junit=junit)
    output.check_files()
    launcher, diagnosis = _launcher(), None
    if launcher:
        output.say(f"running {RANKS[name]} ranks of a broken job on the CPU; it will hang in a few seconds")
        diagnosis = _live(name, launcher)
        if diagnosis is None:
            raise typer.Exit(INTERRUPTED)
    if diagnosis is None or not diagnosis.findings:
        why = "the job did not start here" if launcher else "there is no torch for Linux here"
        output.say(f"{why}, so this is the report on a bundled recording of the demo")
        diagnosis = api.analyze(DEMOS / "recorded" / name)
    output.report(diagnosis)
    output.write_files(diagnosis)


def _launcher() -> list[str] | None:
    if sys.platform != "linux":
        return None
    if importlib.util.find_spec("torch"):
        return [sys.executable, "-m", "torch.distributed.run"]
    return [found] if (found := shutil.which("torchrun")) else None


def _live(name: str, launcher: list[str]) -> Diagnosis | None:
    from hangdoctor import api

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        script = shutil.copy(DEMOS / f"{name.replace('-', '_')}.py", folder)  # outside site-packages it is user code
        quietly = ["/bin/sh", "-c", 'cd "$0" && GLOO_SOCKET_IFNAME=lo exec "$@" >job.log 2>&1', folder]
        arguments = [f"--nproc-per-node={RANKS[name]}", "--master-addr=127.0.0.1", f"--master-port={port}", script]
        settings = replace(CHECK, dir=Path(folder), timeout_s=60, startup_timeout_s=120)
        outcome = api.run([*quietly, *launcher, *map(str, arguments)], settings, own_process=True)
    return None if outcome.interrupted else outcome.diagnosis
