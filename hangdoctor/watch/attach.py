"""Collects what can be seen of a job that runs without our probe, into a folder that `analyze` reads."""

from __future__ import annotations

import json
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from hangdoctor import rundir
from hangdoctor.errors import HangdoctorError, UsageError
from hangdoctor.sources.json_documents import ATTACH_FORMAT
from hangdoctor.supervisor.discovery import find_ranks
from hangdoctor.supervisor.snapshot import snapshot, written_dumps


def collect(pid: int, *, seconds: float, folder: Path | None = None) -> Path:
    """Returns a new folder under `folder`, or in the default place. Only its owner can read it."""
    if not 0 < seconds <= 3600:
        raise UsageError(
            f"`--seconds` must be above 0 and at most 3600, not {seconds:g}", help="give a number of seconds"
        )
    if sys.platform != "linux":
        raise UsageError(
            "`attach` works only on Linux", help="save `py-spy dump` of each rank, and pass the files to `analyze`"
        )
    ranks = find_ranks(pid)
    saved = _new_folder(folder)
    try:
        document = {rundir.ATTACH_KEY: ATTACH_FORMAT, **snapshot(ranks, seconds)}
    except BaseException:  # Ctrl-C, most likely: nothing would ever prune an empty folder
        with suppress(OSError):
            saved.rmdir()
        raise
    host = re.sub(r"[^\w.-]", "_", document["host"])
    try:
        (saved / f"stacks-{host}.json").write_text(json.dumps(document) + "\n")
    except OSError as error:
        raise HangdoctorError(f"cannot write to {saved}: {error.strerror}", help="choose another `--dir`") from None
    for rank, path in written_dumps(ranks).items():
        with suppress(OSError):
            shutil.copyfile(path, saved / f"dump_rank_{rank}")
    return saved


def _new_folder(folder: Path | None) -> Path:
    try:
        return rundir.create_for_attach(folder)
    except OSError as error:
        where = folder or "the default folder"
        raise UsageError(f"cannot write to {where}: {error.strerror or error}", help="choose another `--dir`") from None
