"""Starts the child that watches the GPUs and ports, and asks it for readings. It never waits beyond a limit."""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hangdoctor.supervisor import procfs

PORTS = Path("/sys/class/infiniband")
PATIENCE_S = 2.0  # with the driver, in a thorough round
QUICK_PATIENCE_S = 0.3
BETWEEN_QUICK_READINGS_S = 2.0
SLACK_S = 1.0  # for the child itself, beyond its patience with the driver
MOST_BYTES = 1 << 17
# It gets our own module path in place of `site`, which might start the probe or whatever else hooks a job's Python.
_START = "import sys; sys.path[:] = sys.argv[2:]; from hangdoctor.supervisor.health import child; child.main()"


class HealthMonitor:
    """It starts at most one child in its life. If that fails or ends, as it does without NVML, it reads nothing."""

    def __init__(self, ports: Path = PORTS) -> None:
        self._ports = ports
        self._gpus: dict[str, Collection[str]] = {}
        self._watched: set[str] = set()
        self._child: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._closed = False
        self._is_owed_an_answer = False
        self._read_at_s = float("-inf")

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    def watch(self, gpus: Mapping[str, Collection[str]]) -> None:
        """`gpus` has the UUIDs that each process uses. Call it early: NVML tells only of Xids yet to come."""
        self._gpus = dict(gpus)
        new = {uuid for uuids in gpus.values() for uuid in uuids} - self._watched
        if not new or self._closed:
            return
        self._watched |= new
        try:
            self._socket = self._socket or self._start()
            _send(self._socket, {"watch": sorted(new)})
        except (OSError, TypeError):  # an embedded Python may have no `sys.executable`
            self.close()

    def read(self, pids: Mapping[str, int], *, thorough: bool) -> dict[str, dict[str, Any]]:
        """The fields of a `health` fact, by process. A quick reading is left out if there has just been one."""
        pids = {name: pid for name, pid in pids.items() if self._gpus.get(name)}
        is_due = thorough or time.monotonic() - self._read_at_s >= BETWEEN_QUICK_READINGS_S
        if self._socket is None or self._closed or not pids or not is_due:
            return {}
        self._read_at_s = time.monotonic()
        try:
            answer = self._ask(self._socket, PATIENCE_S if thorough else QUICK_PATIENCE_S)
        except (OSError, ValueError):
            self.close()
            return {}
        return {name: _own_part(answer, self._gpus[name], pid) for name, pid in pids.items()} if answer else {}

    def close(self) -> None:
        """It does not wait for the child, which may be caught in the driver."""
        if self._closed:
            return
        self._closed = True
        if self._socket:
            self._socket.close()
        if self._child:
            with contextlib.suppress(OSError, RuntimeError):
                self._child.kill()
                threading.Thread(target=self._child.wait, name="hangdoctor-health", daemon=True).start()

    def _start(self) -> socket.socket:
        """The child ends when our end of the socket closes. It has none of the job's streams, nor its signals."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
        command = [sys.executable, "-S", "-c", _START, str(self._ports), *paths]
        with theirs:
            silent = subprocess.DEVNULL
            self._child = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=silent, stderr=silent, cwd="/", start_new_session=True
            )
        ours.setblocking(False)
        return ours

    def _ask(self, child: socket.socket, patience_s: float) -> dict[str, Any] | None:
        """A child that has let one limit pass is not waited for again until it has caught up."""
        if self._is_owed_an_answer and _receive(child, 0) is None:
            return None
        _send(child, {"patience_s": patience_s})
        answer = _receive(child, patience_s + SLACK_S)
        self._is_owed_an_answer = answer is None
        return answer


def _own_part(answer: dict[str, Any], uuids: Collection[str], pid: int) -> dict[str, Any]:
    opened = procfs.open_file_names(pid) if answer["ports"] else set()
    ports = [dict(port) for port in answer["ports"]]
    for port in ports:
        port["opened"] = not opened.isdisjoint(port.pop("devices"))
    return {"gpus": [gpu for gpu in answer["gpus"] if gpu["uuid"] in uuids], "ports": ports}


def _send(child: socket.socket, request: dict[str, Any]) -> None:
    child.send(json.dumps(request).encode(), socket.MSG_NOSIGNAL)


def _receive(child: socket.socket, limit_s: float) -> dict[str, Any] | None:
    """Raises ValueError if the child has ended."""
    readable = select.poll()
    readable.register(child, select.POLLIN)
    return dict(json.loads(child.recv(MOST_BYTES))) if readable.poll(limit_s * 1000) else None
