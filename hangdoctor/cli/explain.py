"""`hangdoctor explain`: the manual page of a finding."""

from __future__ import annotations

import difflib
import sys
from pathlib import Path
from typing import Annotated, Optional

import typer

from hangdoctor.errors import UsageError
from hangdoctor.model.diagnosis import Kind

PAGES = Path(__file__).parent.with_name("explain")
KINDS = [kind.value for kind in Kind]


def explain(
    kind: Annotated[
        Optional[str],  # noqa: UP045 (typer 0.9 does not know `X | None`)
        typer.Argument(help="Such as missing-call. Leave it out to list all kinds.", autocompletion=lambda: KINDS),
    ] = None,
) -> None:
    """Show what a kind of finding means, its usual causes, and a broken and a repaired example."""
    if kind is None:
        width = max(map(len, KINDS))
        for name in KINDS:
            print(f"{name:{width}}  {_page(name).splitlines()[2]}")
    elif sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        console = Console()
        console.print(Markdown(_page(kind), code_theme="ansi_dark"), width=min(console.width, 100))
    else:
        print(_page(kind), end="")


def _page(kind: str) -> str:
    name = kind.lower().replace("_", "-")
    if name in KINDS:
        return (PAGES / f"{name}.md").read_text(encoding="utf-8")
    if name == "deadlock":
        raise UsageError(
            "`deadlock` is how a job ended, and several kinds of finding lead to it",
            help="the report's line `more:` names the kind; `hangdoctor explain` lists them all",
        )
    close = [known for known in KINDS if name in known] or difflib.get_close_matches(name, KINDS, n=1)
    guess = f"did you mean {' or '.join(f'`{known}`' for known in close)}? " if 0 < len(close) <= 3 else ""
    raise UsageError(f"there is no finding of kind {kind!r}", help=f"{guess}`hangdoctor explain` lists all kinds")
