"""Finds the ranks of a job on this host from its launcher or from one rank. It only reads what the system lists."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hangdoctor.errors import EvidenceError

# Rank and world size, by launcher. The first that any rank has applies to all.
_NUMBERINGS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_JOB_KEYS = (("MASTER_ADDR", "MASTER_PORT"), ("PMIX_NAMESPACE",), ("SLURM_JOB_ID", "SLURM_STEP_ID"))
_LAUNCHER = re.compile(
    r"(?:^|/)(?:torchrun|deepspeed|accelerate|hangdoctor)$|^torch\.distributed\.(?:run|launch)$|^deepspeed\.launcher"
)
_BACKEND_THREAD = re.compile(r"gloo|nccl", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Found:
    process: psutil.Process
    environ: dict[str, str]
    job: str | None
    rank: int | None = None
    world_size: int | None = None


def find_ranks(pid: int) -> list[Found]:
    try:
        given = psutil.Process(pid)
        if given.status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(pid)
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise EvidenceError(
            f"there is no process {pid}", help="give the pid of the launcher or of a rank, on its node"
        ) from None
    ranks = list(_ranks_under(given))
    if given in ranks:
        ranks = list(dict.fromkeys([*ranks, *_peers(given)]))
    if not ranks:
        raise EvidenceError(
            f"neither process {pid} nor any below it is a rank that has loaded torch",
            help="give the pid of the launcher or of a rank; for another user's job, use sudo",
        )
    found = _numbered(ranks)
    if len(jobs := {each.job for each in found} - {None}) > 1:
        examples = ", ".join(
            str(next(each.process.pid for each in found if each.job == job)) for job in sorted(jobs, key=str)
        )
        raise EvidenceError(f"{len(jobs)} jobs run below process {pid}", help=f"give a rank of one of them: {examples}")
    return found


def _ranks_under(process: psutil.Process) -> Iterator[psutil.Process]:
    """A rank's own children are DataLoader workers and the like, unless they communicate too, as under Lightning."""
    try:
        below = process.children(recursive=True)
        children = [child for child in process.children() if child.pid != os.getpid()]
    except psutil.Error:
        return
    communicating = [child for child in below if _communicates(child)]
    spawns = "RANK" not in _environ(process) and sum(_could_be_rank(child) for child in children) > 1
    if _communicates(process) or (_could_be_rank(process) and not communicating and not spawns):
        yield from (process, *communicating)
    else:
        for child in children:
            yield from _ranks_under(child)


def _peers(rank: psutil.Process) -> Iterator[psutil.Process]:
    """The ranks with the same rendezvous, wherever they were started; without one, `mp.spawn`'s other children."""
    job = _job(_environ(rank))
    with suppress(psutil.Error):
        if job is not None:
            same = [other for other in psutil.process_iter() if _could_be_rank(other) and _job(_environ(other)) == job]
            tops = [other for other in same if other.parent() not in same]
            yield from (peer for top in tops for peer in _ranks_under(top))
        parent = rank.parent()
        if parent and _could_be_rank(parent):
            yield from _ranks_under(parent)


def _could_be_rank(process: psutil.Process) -> bool:
    try:
        if process.name() == "pt_data_worker" or any(_LAUNCHER.search(word) for word in process.cmdline()[:4]):
            return False
        return has_loaded(process, "libtorch") or (has_loaded(process, "") is None and "python" in process.name())
    except psutil.Error:
        return False


def has_loaded(process: psutil.Process, library: str) -> bool | None:
    try:
        return library in Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
    except OSError:
        return None


def _communicates(process: psutil.Process) -> bool:
    for name in Path(f"/proc/{process.pid}/task").glob("*/comm"):
        with suppress(OSError):
            if name.parent.name != str(process.pid) and _BACKEND_THREAD.search(name.read_text(errors="replace")):
                return True
    return False


def _environ(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except (psutil.Error, OSError):
        return {}


def _job(environ: dict[str, str]) -> str | None:
    keys = next((keys for keys in _JOB_KEYS if all(key in environ for key in keys)), None)
    return keys and ":".join(environ[key] for key in keys) or None


def _numbered(ranks: list[psutil.Process]) -> list[Found]:
    """A numbering holds only if it tells the ranks apart: under `mp.spawn` they all inherit one Slurm task's."""
    environs = [_environ(process) for process in ranks]
    numbers: list[tuple[int | None, int | None]] = [(None, None)] * len(ranks)
    for names in _NUMBERINGS:
        given = [(_number(environ.get(names[0])), _number(environ.get(names[1]))) for environ in environs]
        if None not in (values := [rank for rank, _ in given]) and len(set(values)) == len(values):
            numbers = given
            break
    return [
        Found(process, environ, _job(environ), *pair)
        for process, environ, pair in zip(ranks, environs, numbers, strict=True)
    ]


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,6}", text) else None
