"""Turns what the user typed into files. Each is listed once, and no pipe or device inside a folder is ever opened."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hangdoctor import rundir
from hangdoctor.errors import EvidenceError

STANDARD_INPUT = "-"
# `.jobs` lies beside run folders, and holds what the nodes told each other.
NEVER_EVIDENCE = frozenset({".git", ".jobs", "__pycache__", "site-packages", "node_modules", "__MACOSX"})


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


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `rank2` before `rank10`."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", name)]


class FileWalker:
    def __init__(self, unreadable: Callable[[str, OSError], None]) -> None:
        self._unreadable = unreadable
        self._seen: set[tuple[int, int]] = set()

    def files(self, top: str) -> Iterator[tuple[str, int]]:
        """Path and size of each file that it has not given before. Run folders are left out."""
        if top == STANDARD_INPUT:
            yield top, 0
            return
        pending = [top]
        while pending:
            path = pending.pop()
            try:
                status = os.stat(path)
                if status.st_ino and (status.st_dev, status.st_ino) in self._seen:
                    continue
                self._seen.add((status.st_dev, status.st_ino))
                if stat.S_ISREG(status.st_mode) or (path == top and _is_shell_pipe(path, status)):
                    yield path, status.st_size
                elif stat.S_ISDIR(status.st_mode) and not rundir.is_run(Path(path)):
                    names = sorted(set(os.listdir(path)) - NEVER_EVIDENCE, key=natural, reverse=True)
                    pending.extend(os.path.join(path, name) for name in names)
            except OSError as error:
                self._unreadable(path, error)


def _is_shell_pipe(path: str, status: os.stat_result) -> bool:
    """As in `<(kubectl logs ...)`. A named pipe, such as the one that triggers a dump, could block for ever."""
    return stat.S_ISFIFO(status.st_mode) and path.startswith(("/dev/", "/proc/"))
