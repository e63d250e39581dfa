"""Turns what the user typed into files. Each is listed once, and no pipe or device inside a folder is ever opened."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hangdoctor.errors import EvidenceError
from hangdoctor.model.diagnosis import Gap

STANDARD_INPUT = "-"
_NEVER_EVIDENCE = frozenset({".git", "__pycache__", "site-packages", "node_modules", "__MACOSX"})


@dataclass
class Listing:
    files: list[tuple[str, int]] = field(default_factory=list)  # path and size; 0 for a stream
    gaps: list[Gap] = field(default_factory=list)
    seen: set[tuple[int, int]] = field(default_factory=set)

    def is_new(self, status: os.stat_result) -> bool:
        identity = (status.st_dev, status.st_ino)
        known = identity in self.seen and status.st_ino != 0
        self.seen.add(identity)
        return not known

    def unreadable(self, path: str, error: OSError) -> None:
        self.gaps.append(Gap(f"cannot read {path}: {error.strerror}", "check that it exists and that you may read it"))


def expand(paths: Sequence[str]) -> list[str]:
    """With globs replaced by what they match, for shells and programs that leave them alone."""
    expanded = []
    for typed in paths:
        literal = typed == STANDARD_INPUT or os.path.lexists(typed)
        found = [typed] if literal else sorted(glob.glob(typed, recursive=True), key=natural)
        if not found:
            raise EvidenceError(f"{typed} does not exist", help="pass run folders, logs, dumps or archives of them")
        expanded += found
    return list(dict.fromkeys(expanded))


def list_files(paths: Sequence[str], skip: Callable[[Path], bool]) -> Listing:
    listing = Listing()
    for path in expand(paths):
        listing.files += [(path, 0)] if path == STANDARD_INPUT else _walk(path, listing, skip)
    return listing


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `rank2` before `rank10`."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", name)]


def _walk(top: str, listing: Listing, skip: Callable[[Path], bool]) -> Iterator[tuple[str, int]]:
    pending = [top]
    while pending:
        path = pending.pop()
        try:
            status = os.stat(path)
            if not listing.is_new(status):
                continue
            if not stat.S_ISDIR(status.st_mode):
                if stat.S_ISREG(status.st_mode) or (path == top and _is_shell_pipe(path, status)):
                    yield path, status.st_size
            elif not skip(Path(path)):
                names = sorted(set(os.listdir(path)) - _NEVER_EVIDENCE, key=natural, reverse=True)
                pending.extend(os.path.join(path, name) for name in names)
        except OSError as error:
            listing.unreadable(path, error)


def _is_shell_pipe(path: str, status: os.stat_result) -> bool:
    """As in `<(kubectl logs ...)`. A named pipe, such as the one that triggers a dump, could block for ever."""
    return stat.S_ISFIFO(status.st_mode) and path.startswith(("/dev/", "/proc/"))
