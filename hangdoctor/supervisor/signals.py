"""Passes signals from outside on to the job, exactly once, and never escalates them."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
import threading
from typing import Any

from hangdoctor.supervisor import procfs

ENDING = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
FORWARDED = (*ENDING, "SIGUSR1", "SIGUSR2", "SIGALRM")
IGNORED_IN_BACKGROUND = ("SIGINT", "SIGQUIT")  # by whatever a shell script starts with `&`
WITNESS_S = 0.1


class Forwarder:
    """A context manager. Outside the main thread it leaves signals to whoever owns them.

    Ctrl-C, `kill -- -PGID` and a scheduler reach the job as well as us, and a second SIGTERM would break its
    clean-up. A handler cannot tell whom else a signal went to, so an idle shell stands by as a witness: if it died of
    the same signal, the job has had it too.
    """

    def __init__(self, *, own_process: bool) -> None:
        self.own_process = own_process
        self.wakes_on_child_exit = False  # the end of a child cuts `receive` short
        self._received: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._earlier: dict[int, Any] = {}
        self._witness: subprocess.Popen[bytes] | None = None
        self._job_pid = 0

    def __enter__(self) -> Forwarder:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in FORWARDED):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # under nohup the job ignores it too
                    self._catch(number)
            if self.own_process and signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL:
                self._earlier[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: self.wake())
                self.wakes_on_child_exit = True
            self._replace_witness()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_witness()
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def follow(self, job: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
        """The job has inherited what we ignore, but it may set a handler of its own, as torchrun does."""
        numbers = (getattr(signal, name) for name in IGNORED_IN_BACKGROUND)
        ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
        if ignored and self.own_process and threading.current_thread() is threading.main_thread():
            self._job_pid = job.pid
            for number in ignored:
                self._catch(number)
            self._replace_witness()  # the first one has inherited that we ignored them
        return job

    @property
    def witness_pid(self) -> int | None:
        return self._witness.pid if self._witness else None

    def receive(self, timeout_s: float) -> signal.Signals | None:
        try:
            number = self._received.get(timeout=timeout_s)
            while number is None:
                number = self._received.get_nowait()
        except queue.Empty:
            return None
        if self._earlier.get(number) == signal.SIG_IGN and ignores(self._job_pid, number):
            self._witnessed(number)  # replaces the witness if it died
            return None
        return signal.Signals(number)

    def wake(self) -> None:
        """End a `receive` that waits. Any thread may call this."""
        self._received.put(None)

    def forward(self, number: int, job: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(ProcessLookupError):
            if not (self._witnessed(number) and os.getpgid(job.pid) == os.getpgrp()):
                job.send_signal(number)

    def _catch(self, number: int) -> None:
        self._earlier[number] = signal.signal(number, lambda received, _: self._received.put(received))

    def _witnessed(self, number: int) -> bool:
        try:
            code = self._witness.wait(WITNESS_S) if self._witness else None
        except subprocess.TimeoutExpired:
            return False
        self._replace_witness()
        return code == -number

    def _replace_witness(self) -> None:
        self._end_witness()
        with contextlib.suppress(OSError):
            silent = subprocess.DEVNULL
            command = ["/bin/sh", "-c", "ulimit -c 0; read _"]
            self._witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, env={})

    def _end_witness(self) -> None:
        witness, self._witness = self._witness, None
        if witness:
            witness.kill()
            witness.communicate()


def ignores(pid: int, number: int) -> bool:
    masks = [line.split()[1] for line in procfs.read(pid, "status").splitlines() if line.startswith("SigIgn:")]
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
