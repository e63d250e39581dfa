"""A progress bar on standard error, only on a terminal and only for work that takes a while."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

QUIET_S = 1.0


@contextmanager
def reading() -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    columns = ("reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task, started = bar.add_task("reading"), time.monotonic()

    def advance(done: int, total: int) -> None:
        if time.monotonic() - started > QUIET_S:
            bar.update(task, completed=done, total=max(done, total))
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
