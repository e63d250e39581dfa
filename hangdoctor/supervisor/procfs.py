"""What Linux's /proc says of a process or thread. One that has gone, or that we may not see, is never an error."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path


def read(pid: int | str | None, name: str) -> str:
    """One file of the process, or "" if it cannot be read."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="surrogateescape")
    except OSError:
        return ""


def sleeps(pid: int) -> dict[int, int]:
    """By thread, how often it has gone to sleep."""
    counts = {}
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            if found := re.search(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", read(pid, f"task/{thread}/status")):
                counts[int(thread)] = int(found[1])
    return counts


def open_file_names(pid: int) -> set[str]:
    """Without their folders, and also of files that have been removed since."""
    names = set()
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                names.add(os.path.basename(os.readlink(f"/proc/{pid}/fd/{number}")).removesuffix(" (deleted)"))
    return names


def thread_state(pid: int | str, thread_id: int | None) -> tuple[str | None, str]:
    """The scheduler's letter (R runs, S sleeps, D waits for a disk or a driver), and the kernel function it is in."""
    fields = read(pid, f"task/{thread_id}/stat").rpartition(")")[2].split()  # the name before them may hold spaces
    return fields[0] if fields else None, read(pid, f"task/{thread_id}/wchan").strip().removeprefix("0")
