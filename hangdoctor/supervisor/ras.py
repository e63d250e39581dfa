"""Saves NCCL's own view of a stalled job. It only ever connects to a port on which one of the job's ranks listens."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from pathlib import Path

import psutil

DEFAULT_PORT = "28028"
PATIENCE_S = 8.0  # NCCL gives ranks that do not answer five seconds
MOST_BYTES = 8 << 20
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def save(process: psutil.Process, folder: Path) -> bool:
    """Returns whether this rank offers the status. One rank of each node does."""
    address = _address(process)
    if address is None:
        return False
    with contextlib.suppress(OSError):
        if status := _ask(address):
            target = os.open(folder / f"ras-{socket.gethostname()}.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with open(target, "wb") as file:
                file.write(status)
    return True


def _address(process: psutil.Process) -> tuple[str, int] | None:
    try:
        port = process.environ().get("NCCL_RAS_ADDR", DEFAULT_PORT).rpartition(":")[2]
        sockets = (getattr(process, "net_connections", None) or process.connections)("tcp")  # renamed in psutil 6
    except psutil.Error:
        return None
    listening = (each.laddr for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr)
    return next(((_WILDCARDS.get(own[0], own[0]), own[1]) for own in listening if str(own[1]) == port), None)


def _ask(address: tuple[str, int]) -> bytes:
    status, deadline = b"", time.monotonic() + PATIENCE_S
    with socket.create_connection(address, timeout=PATIENCE_S) as server, contextlib.suppress(TimeoutError):
        server.sendall(b"VERBOSE STATUS\n")
        while len(status) < MOST_BYTES and time.monotonic() < deadline and (piece := server.recv(65536)):
            status += piece
    return status
