"""The child's main loop. Its main thread never enters a driver, so it can always say what does not answer.

Its standard input is a socket to the supervisor. A request either names GPUs to `watch`, or asks for a reading and
gives the `patience_s` for it.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hangdoctor.supervisor.health.gpus import GpuWatch, NoNvml
from hangdoctor.supervisor.health.ports import PortWatch

BETWEEN_LOOKS_AT_PORTS_S = 30.0  # their counters do not say when they rose
MOST_REQUEST_BYTES = 1 << 16


class DriverCall:
    """Runs a function that may never return on a thread, and never starts a second one beside it."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._began_s = 0.0
        self._returned = threading.Event()
        self._returned.set()
        self.start()

    @property
    def silent_s(self) -> float:
        return 0.0 if self._returned.is_set() else time.monotonic() - self._began_s

    def start(self) -> None:
        if self._returned.is_set():
            self._returned.clear()
            self._began_s = time.monotonic()
            threading.Thread(target=self._run, daemon=True).start()

    def wait(self, patience_s: float) -> None:
        """The patience counts from the call's start, so a call that hangs is waited for only once."""
        self._returned.wait(max(0.0, patience_s - self.silent_s))

    def _run(self) -> None:
        try:
            self._function()
        except NoNvml:
            os._exit(0)
        finally:
            self._returned.set()


def main() -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler sends these to every process of a job
        signal.signal(number, signal.SIG_IGN)
    try:
        _serve(socket.socket(fileno=0), PortWatch(Path(sys.argv[1])))
    finally:
        os._exit(0)  # an orderly exit would enter the driver


def _serve(supervisor: socket.socket, ports: PortWatch) -> None:
    gpus: dict[GpuWatch, DriverCall] = {}
    of_ports = DriverCall(ports.look)
    supervisor.settimeout(BETWEEN_LOOKS_AT_PORTS_S)
    while True:
        try:
            message = supervisor.recv(MOST_REQUEST_BYTES)
        except TimeoutError:
            of_ports.start()
            continue
        if not message:
            return
        request = json.loads(message)
        for gpu in map(GpuWatch, request.get("watch", ())):
            gpus[gpu] = DriverCall(gpu.look)
        if "patience_s" in request:
            _look([*gpus.values(), of_ports], request["patience_s"])
            supervisor.send(json.dumps({"gpus": _readings(gpus), "ports": ports.readings()}).encode())


def _look(calls: list[DriverCall], patience_s: float) -> None:
    for call in calls:
        call.start()
    for call in calls:
        call.wait(patience_s)


def _readings(gpus: dict[GpuWatch, DriverCall]) -> list[dict[str, Any]]:
    silences = {gpu: round(call.silent_s, 1) for gpu, call in gpus.items()}
    return [{**gpu.reading(), "silent_s": silent_s} for gpu, silent_s in silences.items()]
