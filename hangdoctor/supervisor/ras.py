"""Saves NCCL's own view of a job that is about to be stopped.

Making that report has crashed ranks (NCCL issues 1669, 1762 and 2346), so a job that is to live on is never asked.
Every rank listens on one port with SO_REUSEPORT, as do the ranks of the user's other jobs, and the kernel picks who
answers. So nothing is asked unless every listener on that port belongs to this job.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

DEFAULT_PORT = "28028"
PATIENCE_S = 12.0  # NCCL gives ranks that do not answer five seconds, and then five more
MOST_BYTES = 8 << 20
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def save(job: Sequence[psutil.Process], folder: Path) -> None:
    """`job` is the processes on this node that are about to be ended. It returns at once if none of them listens."""
    with contextlib.suppress(OSError, psutil.Error):
        address = _address(job)
        if address is not None and (status := _ask(address)):
            target = os.open(folder / f"ras-{socket.gethostname()}.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with open(target, "wb") as file:
                file.write(status)


def _address(job: Sequence[psutil.Process]) -> tuple[str, int] | None:
    """A listener whose owner we may not see has no pid, and counts as a stranger's."""
    ports, pids = {port for process in job if (port := _own_port(process))}, {process.pid for process in job}
    sockets = psutil.net_connections("tcp") if ports else []
    listeners = [(each.laddr, each.pid) for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr]
    for port in sorted(ports):
        on_port = [(address[0], pid) for address, pid in listeners if address[1] == port]
        if on_port and all(pid in pids for _, pid in on_port):
            host = on_port[0][0]
            return _WILDCARDS.get(host, host), port
    return None


def _own_port(process: psutil.Process) -> int | None:
    """The port that NCCL would use in that process, if the process listens on it."""
    try:
        port = process.environ().get("NCCL_RAS_ADDR", DEFAULT_PORT).rpartition(":")[2]
        sockets = (getattr(process, "net_connections", None) or process.connections)("tcp")  # renamed in psutil 6
    except psutil.Error:
        return None
    listening = (each.laddr[1] for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr)
    return next((own for own in listening if str(own) == port), None)


def _ask(address: tuple[str, int]) -> bytes:
    """As much as has come when the time is up, or when the rank that answers dies."""
    status, deadline = b"", time.monotonic() + PATIENCE_S
    with socket.create_connection(address, timeout=PATIENCE_S) as server, contextlib.suppress(OSError):
        server.sendall(b"VERBOSE STATUS\n")
        while len(status) < MOST_BYTES and (left_s := deadline - time.monotonic()) > 0:
            server.settimeout(left_s)
            if not (piece := server.recv(65536)):
                break
            status += piece
    return status
