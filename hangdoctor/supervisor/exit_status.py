"""How a process that is not our child ended, as far as the kernel will say."""

from __future__ import annotations

import os
import signal
import struct
import sys
from typing import Any

from hangdoctor.probe import spool
from hangdoctor.supervisor import procfs

# Linux 6.15 keeps the exit status for whoever holds a pidfd.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")
_FLOCK = struct.Struct("hhqqi4x")


def writer_pid(fd: int, claimed: int) -> int | None:
    """The pid of a spool's writer as we see it, which differs from its own in another pid namespace."""
    if sys.platform != "linux":
        return claimed
    import fcntl

    answer = fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, spool.WRITER_BYTE, 1, 0))
    kind, *_, pid = _FLOCK.unpack(answer)
    return pid if kind != fcntl.F_UNLCK and pid > 0 else None


def watch(pid: int | None) -> int | None:
    """A descriptor that becomes readable when the process ends."""
    try:
        return None if pid is None else os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None


def ending(pid: int | None, pidfd: int | None) -> dict[str, Any]:
    """`code` or `signal`; neither if the process is not quite dead, or its parent was faster than we."""
    for status in (_of_zombie(pid), _of_pidfd(pidfd)):
        if status is None:
            continue
        if not os.WIFSIGNALED(status):
            return {"code": os.WEXITSTATUS(status)}
        number = os.WTERMSIG(status)
        return {"signal": next((known.name for known in signal.Signals if known == number), f"signal {number}")}
    return {}


def runs_another_program(pid: int | None, spool_path: str) -> bool:
    """Whether the process lives on without its spool, as it does after `exec`. One that is dying maps nothing."""
    maps = procfs.read(pid, "maps")
    return "[stack]" in maps and os.path.basename(spool_path) not in maps


def _of_zombie(pid: int | None) -> int | None:
    fields = procfs.read(pid, "stat").rpartition(")")[2].split()
    return int(fields[49]) if len(fields) > 49 and fields[0] == "Z" else None


def _of_pidfd(pidfd: int | None) -> int | None:
    if pidfd is None:
        return None
    import fcntl

    try:
        mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)))
    except OSError:
        return None
    return int(status) if mask & _PIDFD_INFO_EXIT else None
