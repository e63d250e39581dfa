"""The `--json` of the commands that write no report. It takes a file, `-`, or nothing for standard output."""

# ruff: noqa: UP045
from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated, Any, Optional

import typer
from typer.core import TyperCommand

from hangdoctor.errors import UsageError

Json = Annotated[
    Optional[str], typer.Option("--json", metavar="[FILE]", help="Write JSON: to this file as well, or else to stdout.")
]


class OptionalJsonFile(TyperCommand):
    """A folder after `--json` is the run, since it could not be written as a file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--json" in args:
            after = args.index("--json") + 1
            if after == len(args) or args[after].startswith("--") or os.path.isdir(args[after]):
                args = [*args[:after], "-", *args[after:]]
        return super().parse_args(ctx, args)


def save(target: str | None, text: str) -> None:
    """Does nothing unless `target` names a file."""
    if target is not None and target != "-":
        try:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            Path(target).write_text(text, encoding="utf-8")
        except OSError as error:
            problem = f"cannot write {target}: {error.strerror}"
            raise UsageError(problem, help="name a file in a writable folder") from None


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
