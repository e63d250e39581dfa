"""pytest's end of the connection to the sidecar, the process that does the watching.

The watching is not done on a thread of pytest's, because tests fork, patch the clock, and may be ranks themselves.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Pipe
from typing import Any, TypedDict

from hangdoctor.errors import HangdoctorError

STOPPING = "stopping"  # sent unasked, before ranks are ended and before a test is interrupted
EXIT_PATIENCE_S = 30


class Result(TypedDict, total=False):
    """What one phase of a test has shown. It rides on pytest's report, so it holds only what xdist can carry."""

    watched: bool  # every rank of a world was recorded, or enough of them for a finding
    stopped: bool
    failure: str
    commands: str  # GitHub's workflow commands
    summary: str  # for GitHub's job summary
    accepted: list[str]
    unmatched: list[str]  # the acceptances that matched no finding
    gaps: list[str]
    unsupported: str  # the limit of a rehearsal that it has met, and the way round
    broken: str  # why nothing is being watched any more


def interrupt_signal() -> signal.Signals:
    """By default this one is ignored, so it cannot kill a process in which a test has reset the handlers."""
    return signal.SIGURG


class SidecarClient:
    def __init__(self) -> None:
        self._has_stopped = False
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "hangdoctor.pytest_plugin.sidecar", str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd=os.sep,  # the project's files must not stand in for the modules that it imports
                start_new_session=True,  # Ctrl-C is for pytest
            )

    def ask(self, *request: object) -> Any:
        try:
            self._connection.send(request)
            while (answer := self._connection.recv()) == STOPPING:
                self._has_stopped = True
        except (EOFError, OSError):
            raise HangdoctorError("the process that watches the ranks has died", help="please report this") from None
        if isinstance(answer, HangdoctorError):
            raise answer
        return answer

    def is_interrupted(self) -> bool:
        return not self._connection.closed and self._connection.poll() and self._process.poll() is None

    def has_stopped_ranks(self) -> bool:
        """In this test or an earlier one. Any thread may ask."""
        return self.is_interrupted() or self._has_stopped

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(("close",))  # a fork of ours may hold it open, so closing it is not enough
        self._connection.close()
        try:
            self._process.wait(EXIT_PATIENCE_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
