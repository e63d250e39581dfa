"""`hangdoctor log`: the recorded calls, ranks side by side."""

# ruff: noqa: UP045
from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Optional

import typer

from hangdoctor.cli import options
from hangdoctor.errors import EvidenceError, UsageError

if TYPE_CHECKING:
    from hangdoctor.model.listing import ListedCall
    from hangdoctor.report.audience import Audience


def log(
    paths: options.Paths,
    rank: Annotated[Optional[str], typer.Option(metavar="RANKS", help="Only these ranks, such as 0,4-7.")] = None,
    group: Annotated[
        Optional[str], typer.Option(metavar="NAME", help="Only this group: name, role or default.")
    ] = None,
    first: Annotated[int, typer.Option("--from", metavar="N", help="From this position in each group.")] = 1,
    last: Annotated[Optional[int], typer.Option("--to", metavar="N", help="Up to this position.")] = None,
    json: Annotated[
        Optional[str], typer.Option(metavar="FILE", help="Write one JSON object per call instead; - is stdout.")
    ] = None,
    redact: options.Redact = False,
) -> None:
    """List the recorded calls in order, with the ranks side by side."""
    from hangdoctor import api, config
    from hangdoctor.report import listing
    from hangdoctor.report.audience import Audience

    ranks = None if rank is None else _ranks(rank)
    calls = (
        call
        for call in api.calls(paths)
        if (ranks is None or any(call.rank in span for span in ranks))
        and (group is None or group in listing.group_names(call))
        and first <= call.index <= (call.index if last is None else last)
    )
    shown = _shown(calls, Audience(public=config.load("analyze", redact=redact).redact))
    if json is None:
        width = os.get_terminal_size().columns if sys.stdout.isatty() else 120
        count = _write("-", listing.side_by_side(shown, width))
    else:
        count = _write(json, map(listing.json_line, shown))
    if not count:
        raise EvidenceError(
            "no recorded call matches", help="loosen the filters, or see what `analyze` says is missing"
        )


def _shown(calls: Iterable[ListedCall], audience: Audience) -> Iterator[ListedCall]:
    shown: Callable[[Any], Any] = cache(audience.shown)  # a loop repeats its calls
    for call in calls:
        names = {name: shown(getattr(call, name)) for name in ("text", "group", "thread", "stack")}
        yield replace(call, **names)


def _ranks(text: str) -> list[range]:
    spans = [re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part) for part in text.split(",")]
    if not all(spans):
        raise UsageError(f"`--rank {text}` is not a list of ranks", help="write it like `--rank 0,4-7`")
    return [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]


def _write(target: str, lines: Iterable[str]) -> int:
    count = 0
    try:
        with contextlib.nullcontext(sys.stdout) if target == "-" else open(target, "w", encoding="utf-8") as file:
            for line in lines:
                count += 1
                print(line, file=file)
            file.flush()
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror}", help="name a file in a writable folder") from None
    return count
