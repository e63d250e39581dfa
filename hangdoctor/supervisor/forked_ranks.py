"""Reads the command that follows `--ranks`, and chooses the Python that runs it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hangdoctor.errors import CommandNotFoundError, UsageError

LAUNCHERS = frozenset("accelerate colossalai deepspeed fabric mpiexec mpirun srun torchrun torchx tune".split())
LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.", "deepspeed.launcher.")
FILES_PER_RANK, SPARE_FILES, USUAL_FILES = 6, 128, 8192
_PYTHON = re.compile(r"python[\d.]*t?")
_OPTIONS_WITH_VALUE = ("-W", "-X")
_IS_FIT = "import importlib.util as u, sys; sys.exit(sys.version_info < (3, 10) or not u.find_spec('torch'))"
_GIVE_A_SCRIPT = "give a Python script or `-m module`, as in `hangdoctor rehearse --ranks 8 train.py`"


@dataclass(frozen=True, slots=True)
class ForkedJob:
    ranks: int
    python: tuple[str, ...]  # with its options
    program: tuple[str, ...]  # a script or `-m` and a module, then the arguments

    def command(self, launcher: Path) -> list[str]:
        return [*self.python, "-u", str(launcher), str(self.ranks), *self.program]  # torchrun passes `-u` too


def parse(command: Sequence[str], ranks: int) -> ForkedJob:
    words = list(command)
    named = words.pop(0) if _PYTHON.fullmatch(os.path.basename(words[0])) else None
    options: list[str] = []
    while named and words and words[0].startswith("-") and not words[0].startswith(("-m", "-c")):
        count = 2 if words[0] in _OPTIONS_WITH_VALUE else 1
        options, words = [*options, *words[:count]], words[count:]
    if words and words[0].startswith("-m") and words[0] != "-m":
        words[:1] = ["-m", words[0][2:]]
    _check_program(words)
    return ForkedJob(ranks, (_python(named), *options), tuple(words))


def refuse_bare_script(command: Sequence[str]) -> None:
    """For a rehearsal without `--ranks`, where nothing would start the ranks of a script or a module."""
    if command[0] == "-m" or (command[0].endswith(".py") and not shutil.which(command[0])):
        program = " ".join(command[:2]) if command[0] == "-m" else command[0]
        raise UsageError(
            f"nothing says how many ranks of `{program}` to start",
            help=f"give `--ranks N` or your launcher before it, or `python {program}` if it starts its own ranks",
        )


def allow_files(ranks: int | None) -> None:
    """Raises our limit on open files, which the job inherits. The usual 1,024 last for about 200 ranks."""
    import resource

    needed = FILES_PER_RANK * (ranks or 0) + SPARE_FILES
    soft, hard = (sys.maxsize if each < 0 else each for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    if hard < needed and ranks:
        message = f"{ranks} ranks need {needed} open files, and the limit is {hard}"
        raise UsageError(message, help="raise `ulimit -Hn`, or ask for fewer `--ranks`")
    wanted = min(max(needed, USUAL_FILES), hard)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def _check_program(words: list[str]) -> None:
    if words in ([], ["-m"]):
        raise UsageError("`--ranks` has nothing to run", help=_GIVE_A_SCRIPT)
    first, is_module = words[0], words[0] == "-m"
    if words[1].startswith(LAUNCHER_MODULES) if is_module else os.path.basename(first) in LAUNCHERS:
        message = f"`--ranks` starts the ranks itself, and `{words[1] if is_module else first}` is a launcher"
        raise UsageError(message, help="drop the launcher and its options and keep the script, or drop `--ranks`")
    if is_module:
        return
    if not os.path.exists(first) and not first.startswith("-") and not shutil.which(first):
        raise CommandNotFoundError(f"there is no script `{first}`", help=_GIVE_A_SCRIPT)
    if not _is_python_script(first):
        advice = f"{_GIVE_A_SCRIPT}; drop `--ranks` for a command that starts its own ranks"
        raise UsageError(f"`--ranks` cannot run `{first}`, which is no Python script", help=advice)


def _is_python_script(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            first_line = file.readline(256)
    except OSError:
        return False
    return path.endswith(".py") or (first_line.startswith(b"#!") and b"python" in first_line)


def _python(named: str | None) -> str:
    """The one that `python train.py` would run. Ours comes last, as it may be in an environment of its own."""
    names = [named] if named else ["python", "python3", sys.executable]
    found = list(dict.fromkeys(filter(None, map(shutil.which, names))))
    if named and not found:
        raise CommandNotFoundError(f"command not found: `{named}`", help="check PATH, or give the Python's full path")
    for python in found:
        if _has_torch(python):
            return python
    raise UsageError(
        f"`--ranks` needs Python 3.10 or later with torch, and found none in {', '.join(found)}",
        help="activate the job's environment, or name its Python: `--ranks 8 /path/to/python train.py`",
    )


def _has_torch(python: str) -> bool:
    try:
        return subprocess.run([python, "-c", _IS_FIT], stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
    except OSError:
        return False
