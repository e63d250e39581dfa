"""Where recordings live. A run folder belongs to one launch, and only its owner can read it."""

from __future__ import annotations

import getpass
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from hangdoctor.version import RECORDING_FORMAT, __version__

MARKER = "run.json"
ATTACH_KEY = "hangdoctor_attach"  # the first key of what `attach` saves
KEPT_RUNS = 50
KEPT_BYTES = 4 << 30
UNFINISHED_FOR_S = 30 * 24 * 3600
_OUR_NAME = re.compile(r"(?:run|attach)-(2\d{7}-\d{6})(\.\d{3})?-\w{8}")
_Made = TypeVar("_Made")


@dataclass(frozen=True, slots=True)
class Run:
    path: Path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def sources(self) -> Path:
        return self.path / "sources"

    @property
    def probe(self) -> Path:
        return self.path / "probe"

    @property
    def ending(self) -> Path:
        return self.path / "job.json"

    @property
    def rehearsal(self) -> Path:
        """The options of the stand-in GPUs. Only a rehearsal has this file."""
        return self.probe / "rehearsal.json"

    def nccl_files(self) -> list[Path]:
        """The Flight Recorder dumps and RAS answers that were saved when the job stalled."""
        return sorted([*self.path.glob("flight-recorder/*"), *self.path.glob("ras-*")])

    def save(self, name: str, text: str) -> Path:
        """Write a file whole or not at all."""
        draft = self.path / f"{name}.{os.getpid()}.new"
        with open(draft, "w", encoding="utf-8", errors="replace", opener=_private) as file:
            file.write(text)
        return draft.replace(self.path / name)

    def save_json(self, name: str, value: Any) -> Path:
        return self.save(name, json.dumps(value) + "\n")


def create(folder: Path | None) -> Run:
    """A new run under `folder`, or else in the default place. Raises OSError if none can be made."""
    return _make(_new_run, folder)


def create_for_attach(folder: Path | None) -> Path:
    """As `create`, but empty."""
    prefix = time.strftime("attach-%Y%m%d-%H%M%S-", time.gmtime())
    return _make(lambda place: Path(tempfile.mkdtemp(prefix=prefix, dir=place)), folder)


def discard(run: Run) -> None:
    shutil.rmtree(run.path, ignore_errors=True)


def default_folders() -> list[Path]:
    state, home = os.environ.get("XDG_STATE_HOME", ""), os.environ.get("HOME", "")
    places = [Path(state)] if os.path.isabs(state) else []
    if os.path.isdir(home) and home != "/":
        places.append(Path(home, ".local", "state"))
    temporary = tempfile.gettempdir()
    if temporary == os.getcwd() and not any(os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP")):
        temporary = "/tmp"  # Python's last resort is the working folder, which may be a checkout
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    return [*(place / "hangdoctor" for place in places), Path(temporary, f"hangdoctor-{user}")]


def is_run(path: Path) -> bool:
    return (path / MARKER).is_file() or any(path.glob("logs/*/head"))


def attached_stacks(path: Path) -> list[Path]:
    """The files of stacks that `attach` saved in this folder."""
    opening = f'{{"{ATTACH_KEY}"'.encode()

    def is_ours(file: Path) -> bool:
        with open(file, "rb") as opened:
            return opened.read(len(opening)) == opening

    return [file for file in sorted(path.glob("stacks-*.json")) if file.is_file() and is_ours(file)]


def time_in_name(path: Path) -> datetime | None:
    """When a run's or an `attach`'s folder was made. None if it no longer has the name that we gave it."""
    if not (found := _OUR_NAME.fullmatch(path.name)):
        return None
    try:
        return datetime.strptime(found[1] + (found[2] or ".0"), "%Y%m%d-%H%M%S.%f").replace(tzinfo=timezone.utc)
    except ValueError:
        return None


def runs_under(path: Path, depth: int = 3) -> list[Run]:
    """The run at `path`, or the runs below it, oldest first."""
    if is_run(path):
        return [Run(path)]
    if depth == 0 or not path.is_dir():
        return []
    try:
        folders = [child for child in path.iterdir() if child.is_dir() and not child.is_symlink()]
    except OSError:
        return []
    return sorted((run for child in folders for run in runs_under(child, depth - 1)), key=lambda run: run.path.name)


def _make(make: Callable[[Path], _Made], folder: Path | None) -> _Made:
    if folder is not None:
        return make(_prepared(folder))
    *preferred, last = default_folders()
    for place in preferred:
        try:
            return make(_prepared(place, ours=True))
        except OSError:
            continue
    return make(_prepared(last, ours=True))


def _prepared(folder: Path, *, ours: bool = False) -> Path:
    folder = folder.expanduser().absolute()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if ours:
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user")
        _make_room(folder)
    return folder


def _new_run(folder: Path) -> Run:
    now = time.time()
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
    run = Run(Path(tempfile.mkdtemp(prefix=f"run-{stamp}.{int(now % 1 * 1000):03d}-", dir=folder)))
    run.logs.mkdir(0o700)
    run.sources.mkdir(0o700)
    run.save_json(MARKER, {"format": RECORDING_FORMAT, "hangdoctor": __version__})
    return run


def _make_room(folder: Path) -> None:
    """Remove our own oldest folders. A run that has not ended is left for a month: it may be on another node."""
    runs = [marker.parent for marker in folder.glob(f"run-*/{MARKER}")]
    attached = {path for path in folder.glob("attach-*") if _is_made_by_attach(path)}
    newest_first = sorted([*runs, *attached], key=lambda path: path.name.partition("-")[2], reverse=True)
    total = 0
    for age, path in enumerate(newest_first):
        try:
            if age < KEPT_RUNS - 1 and total <= KEPT_BYTES:
                total += sum(file.stat().st_size for file in path.glob("*" if path in attached else "logs/*/*"))
                if total <= KEPT_BYTES or age == 0:
                    continue
            changed = max(file.stat().st_mtime for file in [path, *path.glob("logs/*")])
            if path in attached or Run(path).ending.exists() or time.time() - changed > UNFINISHED_FOR_S:
                shutil.rmtree(path)
        except OSError:  # another launch is making room too
            continue


def _is_made_by_attach(path: Path) -> bool:
    try:
        return time_in_name(path) is not None and not path.is_symlink() and bool(attached_stacks(path))
    except OSError:
        return False


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
