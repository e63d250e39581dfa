"""One file per command: parse, call the API, print. Heavy imports wait until a command runs, so `--help` is quick."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from hangdoctor.cli import analyze, attach, check, demo, env, explain, log, rehearse, run, runs, status
from hangdoctor.cli.json_output import OptionalJsonFile
from hangdoctor.errors import HangdoctorError
from hangdoctor.version import __version__

WRAPPERS: list[Callable[..., None]] = [run.run, check.check, rehearse.rehearse]
OVERVIEWS: list[Callable[..., None]] = [status.status, runs.runs]
COMMANDS: list[Callable[..., None]] = [analyze.analyze, attach.attach, log.log, demo.demo, explain.explain, env.env]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hangdoctor {__version__}")
        raise typer.Exit


def _hangdoctor(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the release and exit.")
    ] = False,
) -> None:
    """Find the call, the rank and the line behind a hung torch.distributed job.

    Put `hangdoctor run` before the command that you already use, or try `hangdoctor demo`.
    """


def app() -> typer.Typer:
    built = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    built.callback()(_hangdoctor)
    for command in WRAPPERS:  # everything from the first word of the job's command on is the job's
        built.command(context_settings={"allow_interspersed_args": False})(command)
    for command in OVERVIEWS:
        built.command(cls=OptionalJsonFile)(command)
    for command in COMMANDS:
        built.command()(command)
    return built


def main() -> None:
    _fill_closed_streams()
    try:
        app()(prog_name="hangdoctor")
    except HangdoctorError as error:
        _fail(error.message, error.help, error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if os.environ.get("HANGDOCTOR_TRACEBACK"):
            raise
        _fail(f"hangdoctor itself failed: {error!r}", "please report this; HANGDOCTOR_TRACEBACK=1 shows where", 125)


def _fill_closed_streams() -> None:
    """Open /dev/null for closed streams, or our errors would go to standard output. The job still finds them closed."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # the lowest free descriptor is this stream's, and is not inherited
            setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))


def _fail(message: str, help: str | None, code: int) -> None:
    from hangdoctor.model.credentials import mask
    from hangdoctor.report.escape import one_line

    text = f"error: {one_line(mask(message))}" + (f"\nhelp: {one_line(mask(help))}" if help else "")
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr)
    sys.exit(code)
