"""The options that several commands share."""

# typer 0.9 reads these annotations at run time and does not know `X | None`.
# ruff: noqa: UP045
from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Optional

from typer import Argument, Context, Option


class Backend(str, Enum):
    NCCL = "nccl"


class TraceSetting(str, Enum):
    ON = "on"
    OFF = "off"
    AUTO = "auto"


class Switch(str, Enum):
    ON = "on"
    OFF = "off"


Command = Annotated[list[str], Argument(metavar="[--] COMMAND...", help="The job, as you would run it bare.")]
Paths = Annotated[list[str], Argument(metavar="PATH...", help="Run folders, or a folder above one.")]
Evidence = Annotated[
    list[str], Argument(metavar="PATH...", help="Run folders, logs, dumps or archives, in any mix; - is stdin.")
]
Dir = Annotated[
    Optional[Path], Option("--dir", metavar="DIR", help="Where recordings go.  [default: your state folder]")
]
RunId = Annotated[
    Optional[str], Option("--run-id", metavar="ID", help="Nodes with the same id are one job, whatever their store.")
]
DirToRead = Annotated[
    Optional[Path], Option("--dir", metavar="DIR", help="Where to look.  [default: where `run` records]")
]
Json = Annotated[Optional[str], Option("--json", metavar="FILE", help="Also write the report as JSON; - is stdout.")]
Html = Annotated[Optional[str], Option("--html", metavar="FILE", help="Also write the report as one HTML page.")]
Junit = Annotated[Optional[str], Option("--junit", metavar="FILE", help="Also write the report as JUnit XML.")]
Redact = Annotated[
    bool, Option("--redact", help="For a public issue: leave out source text, hosts, addresses and folders.")
]
Timeout = Annotated[
    Optional[str],
    Option(
        "--timeout",
        metavar="SECONDS",
        help="Stop the job when communication has made no progress for this long, such as 90, 10m or 2h.",
    ),
]
StartupTimeout = Annotated[
    Optional[str],
    Option("--startup-timeout", metavar="SECONDS", help="Stop the job after this long with no process group."),
]
Confirm = Annotated[
    Optional[str],
    Option("--confirm", metavar="SECONDS", help="Stop the job only if its deadlock still stands this much later."),
]
Grace = Annotated[Optional[str], Option("--grace", metavar="SECONDS", help="From our SIGTERM to our SIGKILL.")]
Trace = Annotated[
    Optional[TraceSetting],
    Option("--trace", help="Record the branches that ranks take; auto does from Python 3.12, where that is cheap."),
]
GpuTiming = Annotated[
    Optional[Switch], Option("--gpu-timing", help="Time waits with CUDA events, to find stragglers.  [default: on]")
]
ExpectRanks = Annotated[Optional[int], Option("--expect-ranks", metavar="N", help="Fewer ranks is never clean.")]
As = Annotated[Optional[Backend], Option("--as", help="Also judge a Gloo run by this backend's rules.")]
ImpliedAs = Annotated[Optional[Backend], Option("--as", hidden=True)]
AsTorch = Annotated[
    Optional[str], Option("--as-torch", metavar="X.Y", help="Use this release's NCCL rules.  [default: the job's]")
]
AsDeviceId = Annotated[bool, Option("--as-device-id", help="As if init_process_group had been given device_id.")]
AsAllGroups = Annotated[bool, Option("--as-all-groups", help='Also judge groups made with backend="gloo".')]
Ranks = Annotated[
    Optional[int],
    Option("--ranks", metavar="N", help="Start N ranks of the script or -m module that follows, with no launcher."),
]
Steps = Annotated[
    Optional[int], Option("--steps", metavar="N", help="End the job once every rank has taken N optimizer steps.")
]
Provoke = Annotated[
    Optional[list[str]],
    Option(
        "--provoke",
        metavar="LIST",
        help="After a clean run, repeat it with each of these on one rank: oom, nan, short-data, clock, or all.",
    ),
]


def given(context: Context) -> dict[str, Any]:
    """The values of a command's options, by the names of its parameters, for `config.load`."""
    values = {name: value for name, value in context.params.items() if name not in ("command", "paths")}
    return {name: value for name, value in values.items() if value not in ((), [])}  # a list option that is not given
