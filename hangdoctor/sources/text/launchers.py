"""What torchrun, `mp.spawn`, DeepSpeed, mpirun and srun say of their workers' ends."""

from __future__ import annotations

import re
from collections.abc import Callable

from hangdoctor.model.log_events import WorkerEnded, WorkerSignalled
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.text.message import LogMessage, number, pattern

# Linux's numbers, whichever system reads the log.
_SIGNALS = dict(enumerate("HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM".split(), 1))
_SRUN_SIGNALS = {"Killed": 9, "OutOfMemory": 9, "Segmentationfault": 11, "Buserror": 7, "Aborted": 6, "Terminated": 15}
_AGENT = re.compile(r"[IWEF]\d{4} [\d:.]{8,20} (\d{1,19}) ")
_Read = Callable[[LogMessage, re.Match[str]], None]


def _agent(passage: LogMessage) -> int | None:
    return int(found[1]) if (found := _AGENT.match(passage.lines[0].body)) else None


def _signalled(passage: LogMessage, match: re.Match[str]) -> None:
    passage.state(WorkerSignalled, match, pid=int(match[1]), agent=_agent(passage), rank=None, stack=None)


def _reaped(launcher: str, first: bool = True) -> _Read:
    def read(passage: LogMessage, match: re.Match[str]) -> None:
        given = match.groupdict()
        code, rank = number(given.get("code")), number(given.get("rank"))
        if words := given.get("words"):
            code = -_SRUN_SIGNALS[words]
        elif given.get("number"):
            code = -int(given["number"])
        named = f"SIG{_SIGNALS.get(-code, -code)}" if code and code < 0 else given.get("signal")
        passage.state(
            WorkerEnded,
            match,
            launcher=launcher,
            code=code,
            signal=named,
            first=first or "RootCause" in passage.squeezed[: match.start()],
            agent=_agent(passage),
            rank=rank if rank is not None and rank < RANKS else None,
            task=number(given.get("task")),
            local_rank=number(given.get("local")),
            host=given.get("host") or passage.lines[0].prefix.host,
            pid=number(given.get("pid")) or None,
            stack=None,
        )

    return read


WORDINGS = (
    pattern("closing signal", "Sending process (#) closing signal", _signalled),
    pattern("forcefully exiting", "Unable to shutdown process (#) via", _signalled),
    pattern("via signal SIG", "Terminating process (#) via signal", _signalled),
    pattern(
        "failed (exitcode: ",
        r"failed \(exitcode: (?P<code>-?#)\) local_rank: (?P<local>\d{1,3}) \(pid: (?P<pid>#)\)",
        _reaped("torchrun"),
    ),
    pattern(
        "(local_rank: ",
        r"(?:host : (?P<host>[\w.-]{1,253}?))? rank : (?P<rank>#) \(local_rank: (?P<local>\d{1,3})\)"
        r"exitcode : (?P<code>-?#) \(pid: (?P<pid>#)\)",
        _reaped("torchrun", first=False),
    ),
    pattern(
        "terminated with",
        r"process (?P<local>\d{1,3}) terminated with (?:signal (?P<signal>SIG(?:SEGV|KILL|ABRT|TERM|BUS|FPE|ILL|INT))"
        r"|exit code (?P<code>#))",
        _reaped("spawn"),
    ),
    # The command line that DeepSpeed prints is its last worker's, whichever one failed.
    pattern("exits with return code", r"exits with return code = (?P<code>-?#)", _reaped("DeepSpeed")),
    pattern(
        "exited on signal",
        r"process rank (?P<task>\d{1,6}) with PID (?P<pid>#) on node (?P<host>[\w.-]{1,253}?)"
        r"exited on signal (?P<number>#)",
        _reaped("mpirun"),
    ),
    pattern(
        "srun: error: ",
        rf"srun: error: (?P<host>[\w.-]{{1,253}}): task (?P<task>\d{{1,6}}): (?:(?P<words>{'|'.join(_SRUN_SIGNALS)})"
        r"|Exited with exit code (?P<code>#))",
        _reaped("srun"),
    ),
)
