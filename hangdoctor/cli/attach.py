"""`hangdoctor attach`: a job that hangs now, and was not started under hangdoctor."""

from __future__ import annotations

from typing import Annotated

import typer

from hangdoctor.cli import options
from hangdoctor.settings import seconds_of_flag


def attach(
    pid: Annotated[int, typer.Argument(metavar="PID", help="The launcher, or any one rank.")],
    seconds: Annotated[str, typer.Option("--seconds", metavar="SECONDS", help="How long to watch for movement.")] = "5",
    dir: options.Dir = None,
    json: options.Json = None,
    html: options.Html = None,
    junit: options.Junit = None,
    redact: options.Redact = False,
) -> None:
    """Diagnose a running job from its stacks, and leave it untouched: 1 a fault, 3 inconclusive."""
    from hangdoctor import api, config
    from hangdoctor.cli.output import Output, verdict_code

    chosen = config.load("analyze", json=json, html=html, junit=junit, redact=redact)
    output = Output(around_job=False, redact=chosen.redact, **chosen.reports)
    output.check_files()
    saved, diagnosis = api.attach(pid, seconds=seconds_of_flag("seconds", seconds), folder=dir)
    output.report(diagnosis)
    output.say(f"saved in {saved}; `hangdoctor analyze` joins the folders of several nodes")
    output.write_files(diagnosis)
    raise typer.Exit(verdict_code(diagnosis, live=False))
