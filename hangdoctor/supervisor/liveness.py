"""Whether the supervisor or a rank of a run is still alive, as far as this host can tell. Nothing is signalled."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from dataclasses import asdict, dataclass

import psutil

from hangdoctor.rundir import Run

NAME = "supervisor.json"
CLOCK_SLACK_S = 2.0  # a process's time of creation is counted from the boot time, which is known to the second


@dataclass(frozen=True, slots=True, kw_only=True)
class SupervisorInfo:
    host: str
    pid: int
    pid_namespace: str | None = None  # containers may share a host's name, and not its pids
    alive_ns: int  # when it wrote this


def announce(run: Run) -> None:
    """Says in the run folder that this process supervises it."""
    own = SupervisorInfo(
        host=socket.gethostname(), pid=os.getpid(), pid_namespace=_pid_namespace(), alive_ns=time.time_ns()
    )
    run.save_json(NAME, asdict(own))


def supervisor_of(run: Run) -> SupervisorInfo | None:
    """None for a run that `hangdoctor env` made, or an earlier release."""
    import msgspec  # not at the top: a job that is about to start would wait for it

    with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError):
        return msgspec.json.decode((run.path / NAME).read_bytes(), type=SupervisorInfo)
    return None


def is_supervised(run: Run) -> bool | None:
    """Whether its supervisor is alive. None if it has none, or that is on another host."""
    info = supervisor_of(run)
    return None if info is None else is_alive(info.host, info.pid, info.alive_ns, info)


def is_alive(host: str | None, pid: int | None, alive_ns: int, supervisor: SupervisorInfo | None) -> bool | None:
    """Of a process that was alive at `alive_ns`, so that a later one with its pid is not taken for it."""
    if host != socket.gethostname() or pid is None:
        return None
    if supervisor and supervisor.host == host and supervisor.pid_namespace != _pid_namespace():
        return None
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= alive_ns / 1e9 + CLOCK_SLACK_S
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, ValueError, OverflowError):
        return None


def _pid_namespace() -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return None
