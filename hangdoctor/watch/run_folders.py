"""Finds the folders that runs and `attach` have left. Nothing is read but their names and their markers."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from hangdoctor import rundir
from hangdoctor.errors import UsageError
from hangdoctor.rundir import Run

_DEPTH = 3  # as far as `analyze` looks
LONG_AGO = datetime.min.replace(tzinfo=timezone.utc)


def newest_run(folder: Path | None) -> Run | None:
    """The newest run under `folder`, or else in the default folders. That of an `attach` is no run."""
    for path in newest_first(folder):
        with suppress(OSError):
            if rundir.is_run(path):
                return Run(path)
    return None


def newest_first(folder: Path | None) -> list[Path]:
    """Also those that have one of our names, but are damaged or cannot be read."""
    found = [path for place in places(folder) for path in _under(place, _DEPTH)]
    return sorted(found, key=lambda path: (made(path) or LONG_AGO, path.name), reverse=True)


def places(folder: Path | None) -> list[Path]:
    """Where to look. A folder that does not exist yet holds no runs, and is no error."""
    if folder is None:
        defaults = {os.path.realpath(place): place for place in rundir.default_folders()}
        return [place for place in defaults.values() if not _is_another_users(place)]
    folder = Path(os.path.expanduser(folder))
    try:
        with suppress(FileNotFoundError):
            os.scandir(folder).close()
    except OSError as error:
        raise UsageError(f"cannot list {folder}: {error.strerror}", help="pass the `--dir` of the runs") from None
    return [folder]


def made(path: Path) -> datetime | None:
    """By its name, or where it was renamed by the time of its first file."""
    if named := rundir.time_in_name(path):
        return named
    with suppress(OSError, ValueError, OverflowError):
        first = next(iter(rundir.attached_stacks(path)), path / rundir.MARKER)
        return datetime.fromtimestamp(first.stat().st_mtime, timezone.utc)
    return None


def _is_another_users(place: Path) -> bool:
    with suppress(OSError, AttributeError):  # Windows has no `getuid`
        return place.lstat().st_uid != os.getuid()
    return False


def _under(path: Path, depth: int) -> Iterator[Path]:
    with suppress(OSError):
        if path.is_dir() and (rundir.time_in_name(path) or rundir.is_run(path) or rundir.attached_stacks(path)):
            yield path
        elif depth:
            with os.scandir(path) as entries:
                children = [path / entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
            for child in children:
                yield from _under(child, depth - 1)
