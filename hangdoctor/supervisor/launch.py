"""Starts the job so that it behaves as it does bare, and ends it, by pid, when it has to be ended."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO

import psutil

from hangdoctor.errors import CannotRunError, CommandNotFoundError

_PR_SET_CHILD_SUBREAPER = 36


def start(
    command: Sequence[str], environment: Mapping[str, str], output: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """The job shares our terminal, process group and every descriptor that we inherited, unless `output` is given."""

    def popen(words: Sequence[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(words, env=environment, close_fds=False, stdout=output, stderr=output)

    try:
        return popen(command)
    except FileNotFoundError:
        if os.path.exists(command[0]) and os.sep in command[0]:
            raise CannotRunError(f"cannot run `{command[0]}`", help="check the `#!` line at its top") from None
        script = f"`python {command[0]}` or " if command[0].endswith(".py") or command[0] == "-m" else ""
        advice = f"give {script}the command as you would run it without hangdoctor, and check PATH"
        raise CommandNotFoundError(f"command not found: `{command[0]}`", help=advice) from None
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no `#!` line, which a shell would run
            return popen(["/bin/sh", "-c", 'exec "$@"', "sh", *command])
        advice = "make it executable, or put its interpreter before it"
        raise CannotRunError(f"cannot run `{command[0]}`: {error.strerror}", help=advice) from None


def shell_code(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def adopt_orphans() -> None:
    """Have the job's orphans become our children, so that none can slip away. Only for a process of our own."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_orphans(spared: Iterable[int]) -> None:
    """Collect a dead child that nobody else will, as PID 1 has to."""
    with contextlib.suppress(ChildProcessError, AttributeError):
        while (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and dead.si_pid not in spared:
            os.waitpid(dead.si_pid, 0)


def family(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Those processes and their descendants, as far as they are alive."""
    found: dict[psutil.Process, None] = {}
    for root in roots:
        with contextlib.suppress(psutil.Error):
            if root not in found:
                found.update(dict.fromkeys([root, *root.children(recursive=True)]))
    return [process for process in found if _alive(process)]


def end(find: Callable[[], list[psutil.Process]], grace_s: float) -> None:
    """SIGTERM to all that `find` gives, and SIGKILL after the grace. psutil never signals a pid that was reused."""
    known = find()
    for process in known:
        _signal(process, signal.SIGTERM, signal.SIGCONT)
    deadline = time.monotonic() + grace_s
    while known := [process for process in dict.fromkeys([*known, *find()]) if _alive(process)]:
        if time.monotonic() > deadline + 10:  # caught in the kernel, where no signal helps
            return
        if time.monotonic() >= deadline:
            for process in known:
                _signal(process, signal.SIGKILL)
        time.sleep(0.05)


def kill(find: Callable[[], list[psutil.Process]]) -> None:
    """Ends them without a word. All are stopped first, parents before children, so that none sees another die."""
    known = sorted(find(), key=_depth)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in known:
            _signal(process, number)
    end(lambda: [*known, *find()], 0)


def _depth(process: psutil.Process) -> int:
    try:
        return len(process.parents())
    except psutil.Error:
        return 0


def _signal(process: psutil.Process, *numbers: int) -> None:
    with contextlib.suppress(psutil.Error):
        for number in numbers:
            process.send_signal(number)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
