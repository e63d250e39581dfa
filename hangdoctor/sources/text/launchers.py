"""What torchrun, `mp.spawn`, DeepSpeed, Lightning, mpirun and srun print when a worker ends, or when they end one.

A new launcher is one `pattern` in `PATTERNS`. `_ended` says which named groups its regex may have.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice

from hangdoctor.model.log_events import WorkerEnded, WorkerSignalled
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.names import SIGNALS_IN_WORDS, signal_name
from hangdoctor.sources.text import clocks
from hangdoctor.sources.text.events import quoted
from hangdoctor.sources.text.message import LogMessage, OnMatch, number, pattern

_THROUGH_A_SHELL = (134, 135, 137, 139, 143)  # 128 plus the signal that killed the shell's command
_MOST_TASKS = 64
_SRUN_SIGNALS = {"OutOfMemory": 9} | {words.replace(" ", ""): signal for words, signal in SIGNALS_IN_WORDS.items()}
_SPAN = r"\d{1,6}(?:-\d{1,6})?"
_AGENT = re.compile(r"[IWEF]\d{4} [\d:.]{8,20} (\d{1,19}) ")


def _agent(message: LogMessage) -> int | None:
    """The launcher's pid, from the header of its log line."""
    return int(found[1]) if (found := _AGENT.match(message.lines[0].body)) else None


def _signalled(message: LogMessage, match: re.Match[str]) -> None:
    message.add(WorkerSignalled, match, pid=int(match[1]), agent=_agent(message), rank=None, stack=None)


def _ended(launcher: str, first: bool = True) -> OnMatch:
    """Reads the groups `rank`, `local`, `task`, `host`, `pid`, `time`, and `code`, `signal`, `number` or `words`."""

    def read(message: LogMessage, match: re.Match[str]) -> None:
        given = match.groupdict()
        code, rank = number(given.get("code")), number(given.get("rank"))
        if words := given.get("words"):
            code = -_SRUN_SIGNALS[words]
        elif given.get("number"):
            code = -int(given["number"])
        of_summary: dict[str, object] = {"clock_s": clocks.stamp(given["time"])[0]} if given.get("time") else {}
        if given.get("rank") and given.get("local"):  # its last line says the most
            last = message.lines[message.index_at(match.end() - 1)]
            of_summary |= {"line": last.number, "text": quoted(last.body)}
        for task in _tasks(given.get("task")):
            message.add(
                WorkerEnded,
                match,
                launcher=launcher,
                code=code,
                signal=given.get("signal") or _signal(code),
                first=first or "RootCause" in message.squeezed[: match.start()],
                agent=_agent(message),
                rank=rank if rank is not None and rank < RANKS else None,
                task=task,
                local_rank=number(given.get("local")),
                host=given.get("host") or message.lines[0].prefix.host,
                pid=number(given.get("pid")) or None,
                stack=None,
                **of_summary,
            )

    return read


def _signal(code: int | None) -> str | None:
    if code in _THROUGH_A_SHELL:
        return signal_name(code - 128)
    return signal_name(-code) if code and code < 0 else None


def _tasks(listed: str | None) -> Sequence[int | None]:
    """srun lists them as in `0-2,5`."""
    if listed is None:
        return [None]
    spans = [part.partition("-") for part in listed.split(",")]
    tasks = (task for low, _, high in spans for task in range(int(low), int(high or low) + 1))
    return list(islice(tasks, _MOST_TASKS))


PATTERNS = (
    pattern("closing signal", "Sending process (#) closing signal", _signalled),
    pattern("forcefully exiting", "Unable to shutdown process (#) via", _signalled),
    pattern("Killing subprocess", "Killing subprocess (#)", _signalled),
    pattern("via signal SIG", "Terminating process (#) via signal", _signalled),
    pattern(
        "failed (exitcode: ",
        r"failed \(exitcode: (?P<code>-?#)\) local_rank: (?P<local>\d{1,3}) \(pid: (?P<pid>#)\)",
        _ended("torchrun"),
    ),
    pattern(
        "(local_rank: ",
        r"(?:time : (?P<time>[\d-]{10}_[\d:]{8}))?"
        r"(?:host : (?P<host>[\w.-]{1,253}?))? rank : (?P<rank>#) \(local_rank: (?P<local>\d{1,3})\)"
        r"exitcode : (?P<code>-?#) \(pid: (?P<pid>#)\)",
        _ended("torchrun", first=False),
    ),
    pattern(
        "terminated with",
        r"process (?P<local>\d{1,3}) terminated with (?:signal (?P<signal>SIG(?:SEGV|KILL|ABRT|TERM|BUS|FPE|ILL|INT))"
        r"|exit code (?P<code>#))",
        _ended("spawn"),
    ),
    # The command line that DeepSpeed prints is its last worker's, whichever one failed.
    pattern("exits with return code", r"exits with return code = (?P<code>-?#)", _ended("DeepSpeed")),
    pattern(
        "Child process with PID",
        r"\[rank: (?P<rank>#)\] Child process with PID (?P<pid>#) terminated with code (?P<code>-?#)",
        _ended("Lightning"),
    ),
    pattern("died with <Signals", r"died with <Signals\.(?P<signal>SIG[A-Z]{3,4}):", _ended("subprocess")),
    pattern("exit status 137", "returned non-zero exit status (?P<code>137)", _ended("subprocess")),
    pattern(
        "exited on signal",
        r"process rank (?P<task>\d{1,6}) with PID (?P<pid>#) on node (?P<host>[\w.-]{1,253}?)"
        r"exited on signal (?P<number>#)",
        _ended("mpirun"),
    ),
    pattern(
        "died from signal",
        r"rank (?P<rank>\d{1,6}) died from signal (?P<number>\d{1,2})",
        _ended("mpiexec", first=False),
    ),
    pattern(
        "srun: error: ",
        rf"srun: error: (?P<host>[\w.-]{{1,253}}): tasks? (?P<task>{_SPAN}(?:,{_SPAN}){{0,64}}):"
        rf"(?:(?P<words>{'|'.join(_SRUN_SIGNALS)})|Exited with exit code (?P<code>#))",
        _ended("srun"),
    ),
)
