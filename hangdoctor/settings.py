"""What the user can choose, with the defaults of each command."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from hangdoctor.errors import UsageError

RUN_CONFIRM_S, QUEUED_CONFIRM_S = 30.0, 5.0
UNITS_S = {"s": 1, "m": 60, "h": 3600}
DURATION = "a number of seconds, or a time such as `90s`, `10m` or `2h`"
ACCIDENTS = ("oom", "nan", "short-data", "clock")
SOME_ACCIDENTS = f"any of {', '.join(f'`{name}`' for name in ACCIDENTS)} with commas between them, or `all`"


def seconds_in(text: str) -> float:
    """`90`, `90s`, `10m` or `2h`. Raises ValueError for anything else."""
    return float(text[:-1]) * UNITS_S[text[-1]] if text[-1:] in UNITS_S else float(text)


def seconds_of_flag(flag: str, text: str) -> float:
    try:
        return seconds_in(text)
    except ValueError:
        raise UsageError(f"`--{flag}` cannot be {text!r}", help=f"give {DURATION}") from None


def accidents_in(lists: str | Iterable[str]) -> tuple[str, ...]:
    """Each once, from texts such as `oom,nan` or `all`; `none` names none. Raises ValueError with any other name."""
    names = [name.strip() for each in ([lists] if isinstance(lists, str) else lists) for name in str(each).split(",")]
    for name in names:
        if name not in (*ACCIDENTS, "all", "none"):
            raise ValueError(name)
    return tuple(name for name in ACCIDENTS if name in names or "all" in names)


@dataclass(frozen=True, slots=True, kw_only=True)
class Acceptance:
    """A finding that the user knows of, and wants as a note."""

    kind: str
    place: str  # `train.py`, `train.py:42` or `train.py:log_loss`
    reason: str

    def __str__(self) -> str:
        return f"`{self.kind}` at {self.place}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Judging:
    """How evidence is judged."""

    expect_ranks: int | None = None
    as_nccl: bool = False
    as_torch: str | None = None
    as_device_id: bool = False
    as_all_groups: bool = False
    accepted: tuple[Acceptance, ...] = ()
    rehearsed: bool = field(default=False, compare=False, repr=False)  # no choice: it follows from how the job was run

    def __post_init__(self) -> None:
        if self.as_torch is not None and not re.fullmatch(r"\d+\.\d+(\.\d+)?", self.as_torch):
            raise UsageError(f"`--as-torch {self.as_torch}` is not a release", help="write it like `--as-torch 2.13`")
        if not self.as_nccl and (self.as_torch or self.as_device_id or self.as_all_groups):
            raise UsageError(
                "`--as-torch`, `--as-device-id` and `--as-all-groups` only refine `--as nccl`", help="add `--as nccl`"
            )
        if self.expect_ranks is not None and self.expect_ranks < 1:
            raise UsageError("`--expect-ranks` must be at least 1", help="give the job's world size")

    def of_run(self, *, rehearsed: bool) -> Judging:
        """A rehearsal is always judged by NCCL's rules."""
        return replace(self, rehearsed=rehearsed, as_nccl=self.as_nccl or rehearsed)


@dataclass(frozen=True, slots=True, kw_only=True)
class Rehearsal:
    """How a script that was written for GPUs is run without any."""

    ranks: int | None = None  # start this many, with no launcher
    steps: int | None = None  # end the job once every rank has taken this many optimizer steps
    provoke: tuple[str, ...] = ()  # after a clean run, repeat it with each of these accidents

    def __post_init__(self) -> None:
        counts = {"ranks": (self.ranks, "the job's world size"), "steps": (self.steps, "a number of optimizer steps")}
        for flag, (count, wanted) in counts.items():
            if count is not None and (type(count) is not int or count < 1):
                raise UsageError(f"`--{flag}` must be 1 or more, not {count!r}", help=f"give {wanted}")
        try:
            object.__setattr__(self, "provoke", accidents_in(self.provoke))
        except ValueError as error:
            message = f"`--provoke` knows no accident {str(error)!r}"
            raise UsageError(message, help=f"give {SOME_ACCIDENTS}") from None


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """How a job is watched. The defaults are those of `run`."""

    gate: bool = False  # `check`: the exit code is the verdict, and no process outlives us
    dir: Path | None = None
    run_id: str | None = None  # supervisors with the same id watch one job
    timeout_s: float | None = None
    startup_timeout_s: float | None = None
    warn_after_s: float | None = 60
    kill_on_deadlock: bool = True
    grace_s: float = 30
    on_hang: str | None = None
    judging: Judging = Judging()
    confirm_s: float | None = None  # from the report of a deadlock to the stop; None for the command's default
    trace: str = "auto"  # whether branches are recorded: `on`, `off`, or `auto` for from Python 3.12
    rehearsal: Rehearsal | None = None  # give the job stand-in GPUs, which implies `judging.as_nccl`
    on_resume: str | None = None
    gpu_timing: bool = True  # whether waits on a GPU are timed with CUDA events, by which stragglers are found

    def __post_init__(self) -> None:
        object.__setattr__(self, "judging", self.judging.of_run(rehearsed=self.rehearsal is not None))
        limits = {"timeout": self.timeout_s, "startup-timeout": self.startup_timeout_s, "warn-after": self.warn_after_s}
        for flag, seconds in limits.items():
            if seconds is not None and not seconds > 0:
                raise UsageError(f"`--{flag}` must be above 0, not {seconds:g}", help="give a number of seconds")
        if self.trace not in ("on", "off", "auto"):
            raise UsageError(f"`--trace` cannot be {self.trace!r}", help="choose `on`, `off` or `auto`")
        for flag, seconds in {"grace": self.grace_s, "confirm": self.confirm_s}.items():
            if seconds is not None and not seconds >= 0:
                raise UsageError(f"`--{flag}` must be 0 or more, not {seconds:g}", help="give a number of seconds")

    def confirmation_s(self, *, queued: bool) -> float:
        """`queued` says that the deadlock is on a backend that queues its calls, of which we see less."""
        if self.confirm_s is not None:
            return self.confirm_s
        if not self.gate:
            return RUN_CONFIRM_S
        return QUEUED_CONFIRM_S if queued and self.rehearsal is None else 0  # a stand-in's queues hide nothing


CHECK = Settings(gate=True, timeout_s=120, startup_timeout_s=600, warn_after_s=None, grace_s=2, trace="on")
REHEARSE = replace(CHECK, rehearsal=Rehearsal())
