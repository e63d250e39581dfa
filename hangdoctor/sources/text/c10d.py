"""The errors and warnings of c10d, Gloo, NCCL and DDP. Most new messages go here.

Add `_known(kind, cue, regex)` to `PATTERNS`. The cue is a fixed phrase of the message, and the regex's groups become
the values that `MessageKind` lists for that kind. A new kind also needs a check in `analysis/logs/checks/`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import takewhile

from hangdoctor.model.log_events import KnownMessage, MessageKind
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.names import op_family
from hangdoctor.sources.text.message import LogMessage, Pattern, pattern

_RANKS = r"(\d{1,6}(?:,\d{1,6}){0,20000})"
_HOST = r"([\w.:-]{1,253})"
_STORE_BARRIER = (
    r"rank: (#), (?:for)? key: store_based_barrier_key:(\w{1,64}) \(world_size=(#), \w{0,9}worker\w{1,9}=(#)"
)
_UNUSED = re.compile(r"grad for rank \d+: ?((?:[\w.]{1,200}(?:, ?| |$)){1,2000})")
_MORE_NAMES = re.compile(r"(?:(?:\w+(?:\.\w+)+|\d+)(?:, ?| |$)){1,2000}")
_Values = Callable[[LogMessage, re.Match[str]], tuple[str, ...]]


def _known(kind: MessageKind, cue: str, regex: str | None = None, values: _Values | None = None) -> Pattern:
    def read(message: LogMessage, match: re.Match[str]) -> None:
        found = values(message, match) if values else match.groups("")
        message.add(KnownMessage, match, message_kind=kind, values=found)

    return pattern(cue, regex, read)


def _unused(message: LogMessage, match: re.Match[str]) -> tuple[str, ...]:
    """Indices are told apart by spaces, so they are read from the lines as they were printed."""
    first, *rest = (line.body.strip() for line in message.lines[message.index_at(match.end() - 1) :])
    listed = _UNUSED.search(" ".join([first, *takewhile(_MORE_NAMES.fullmatch, rest)]))
    names = listed[1].partition(" In addition")[0].replace(",", " ").split() if listed else []
    return match[1], *names


def _store_barrier(kind: MessageKind, lead: str) -> Pattern:
    def read(message: LogMessage, match: re.Match[str]) -> None:
        rank = int(match[1]) if int(match[1]) < RANKS else None
        message.add(KnownMessage, match, message_kind=kind, values=match.groups(""), rank=rank)

    return pattern("in store based barrier", lead + _STORE_BARRIER, read)


def _socket_error(reason: str) -> Pattern:
    regex = rf"[Cc]onnect to {_HOST}<#> .{{0,60}}? {reason}"
    return _known(MessageKind.LINK_FAILED, reason, regex, lambda _, match: (match[1], reason.lower()))


PATTERNS = (
    _known(MessageKind.ABORTING, "the entire process down"),
    _known(MessageKind.ABORTING, "operations have failed or timed out"),
    _known(MessageKind.ABORTING, "communicator was aborted"),
    _known(MessageKind.ABORTING, "caused pair closure"),
    _known(MessageKind.ABORTING, "Aborting process due to"),
    _known(
        MessageKind.BARRIER_MISSED,
        "failed to pass monitoredBarrier",
        f"Ranks? {_RANKS} failed to pass monitoredBarrier",
    ),
    _known(MessageKind.BARRIER_REACHED, "reached monitoredBarrier", "Rank (#) successfully reached monitoredBarrier"),
    _known(MessageKind.CONNECT_FAILED, "while trying to connect to", rf"while trying to connect to \({_HOST}, (#)\)"),
    _known(
        MessageKind.CONNECT_FAILED,
        "to any network address",
        rf"failed to connect to any network address of \({_HOST}, (#)\)",
    ),
    _known(
        MessageKind.CONNECT_RETRIED, "connect/validate", rf"failed to connect/validate to host {_HOST}:(#) - retrying"
    ),
    _known(
        MessageKind.DDP_COUNT,
        "DDP expects same model",
        r"but Rank (#) has (#) params, while rank (#) has inconsistent (-?#) params",
    ),
    _known(
        MessageKind.DDP_SHAPE,
        "appears not to match",
        r"(?:\[(#)\]:)? (?:params|replicas\[0\])\[(#)\] in this process with \w{5,7} \[([\d,]{0,200})\]"
        r"appears not to match (sizes|strides)",
    ),
    _known(MessageKind.DDP_UNFINISHED, "have finished reduction"),
    _known(MessageKind.DDP_UNFINISHED, "LightningModule has parameters that were not used"),
    _known(MessageKind.DDP_UNUSED, "did not receive grad", "which did not receive grad for rank (#):", _unused),
    _known(
        MessageKind.DESYNC_ABSENT,
        "t join collective",
        rf"\[{_RANKS}\] finished collective \x23#, but didn.t join collective \x23(#)",
    ),
    _known(MessageKind.DESYNC_ABSENT, "are the lagging ranks", rf"ranks \[{_RANKS}\] are the lagging ranks()"),
    _known(
        MessageKind.DESYNC_JOINED, "t finish collective", rf"\[{_RANKS}\] joined but didn.t finish collective \x23(#)"
    ),
    _known(
        MessageKind.DESYNC_STARTED,
        "started ranks:",
        rf"\[{_RANKS}\] started ([A-Z_]{{1,40}}|[a-z_]{{1,40}})",
        lambda _, match: (match[1], op_family(match[2])),
    ),
    _known(
        MessageKind.DUPLICATE_GPU,
        "Duplicate GPU detected",
        r"Duplicate GPU detected : rank (#) and rank (#) both on CUDA device ([0-9a-f]{0,10}0)?",
    ),
    _known(MessageKind.DUPLICATE_GPU, "using the same GPU", "Multiple Ranks are using the same GPU()()()"),
    _known(MessageKind.EXITING, "called before program exit"),
    _known(MessageKind.EXITING, "has NOT been destroyed"),
    _known(MessageKind.FOLDED, "x across cluster]", r"\[repeated (#)x across cluster\]"),
    _known(MessageKind.HEARTBEAT_LOST, "Heartbeat monitor timed out"),
    _known(MessageKind.HEARTBEAT_LOST, "watchdog got stuck"),
    _known(MessageKind.HOST_OUT_OF_MEMORY, "kill event in StepId", "oom.kill event in StepId"),
    _known(MessageKind.HOST_OUT_OF_MEMORY, "kill events in StepId", "oom.kill events in StepId"),
    _known(MessageKind.HOST_OUT_OF_MEMORY, "kill event(s)", r"oom.kill event\(s\)"),
    _known(MessageKind.HOST_OUT_OF_MEMORY, "running low on memory"),
    _known(
        MessageKind.ID_AWAITED,
        "retrieving ncclUniqueId",
        r"\[(#)\] is setting up NCCL communicator and retr\w{5,6} ncclUniqueId from \[0\]"
        r"via .{0,40}? by key '([^']{1,40})'",
    ),
    _known(MessageKind.JOINED_TOO_FEW, "clients joined", r"waiting for clients\. (#)/(#) clients joined"),
    _known(
        MessageKind.LINK_FAILED,
        "Got completion",
        r"Got completion (?:from peer ([\w.:%-]{1,80})<#>)? with (?:error|status=(?:[A-Z_]{1,40}\()?) (#)",
        lambda _, match: (match[1], f"InfiniBand status {match[2]}"),
    ),
    _socket_error("No route to host"),
    _socket_error("Connection timed out"),
    _socket_error("Network is unreachable"),
    _known(MessageKind.MESH_FAILED, "connectFullMesh failed"),
    _known(
        MessageKind.NAME_UNRESOLVED, "cannot be retrieved (gai", rf"addresses of \({_HOST}, (#)\) cannot be retrieved"
    ),
    _known(MessageKind.PEER_LOST, "closed by peer", r"Connection closed by peer (\[[\w.:%]{1,80}\]:\d{1,5})?"),
    _known(
        MessageKind.PEER_LOST,
        "reset by peer",
        r"(?:Read|Write) error (\[[\w.:%]{1,80}\]:\d{1,5}): Connection reset by peer",
    ),
    _known(MessageKind.REMOTE_ERROR, "closed by remote peer"),
    _known(MessageKind.REMOTE_ERROR, "remote process exit"),
    _known(
        MessageKind.PORT_TAKEN,
        "failed to listen on any",
        r"failed to listen on any (?:.{0,100}?(?:port:|\]:|\.\d{1,3}:) (#))?.{0,150}? already in use",
    ),
    _known(
        MessageKind.RENDEZVOUS_FAILED, "RendezvousTimeoutError", "(?<!of type)RendezvousTimeoutError"
    ),  # not a heartbeat's
    _known(MessageKind.RESTARTING, "will restart worker group"),
    _known(MessageKind.SIZE_MISMATCH, "op.preamble.length", r"op\.preamble\.length <= op\.nbytes\. (#) vs (#)"),
    _known(MessageKind.SIZE_MISMATCH, "essage truncated", r"essage truncated : receiving (#) bytes instead of (#)"),
    _known(
        MessageKind.SIZE_MISMATCH,
        "collective mismatch error",
        r"collective mismatch error,? local size (#) remote (?:size)? (#)",
    ),
    _store_barrier(MessageKind.STORE_BARRIER_FAILED, "in store based barrier on"),
    _known(MessageKind.STORE_BARRIER_PASSED, "Completed store-based barrier"),
    _store_barrier(MessageKind.STORE_BARRIER_WAITING, r"initialize process group for (?:[\d.]{1,20} seconds for)?"),
    _known(
        MessageKind.STORE_KEY_AWAITED,
        "ms, keys: /",
        r"wait timeout after #ms, keys: (/[\w/.:-]{0,200}?)(?=Exception|[^\w/.:-]|$)",
    ),
    _known(MessageKind.STORE_LOST, "ailed to recv, got 0 bytes"),
    _known(MessageKind.STORE_LOST, "Value failed on Socket"),
    _known(MessageKind.STORE_LOST, "got error: Connection reset"),
    _known(MessageKind.STORE_LOST, "got error: Broken pipe"),
    _known(MessageKind.STORE_LOST, "instance of 'c10::DistNetworkError'"),
    _known(MessageKind.STORE_LOST, "sendBytes failed on"),
    _known(MessageKind.STORE_LOST, 'the "should dump" flag'),
    _known(MessageKind.THREADS_RACED, "threads racing to launch"),
    _known(MessageKind.WORLD_SIZE, "dist_world_size=", r"dist_world_size=(\d{1,6})"),
    _known(MessageKind.WORLD_SIZE, "global_world_sizes=", r"global_world_sizes=\[(\d{1,6})"),
    _known(MessageKind.WORLD_SIZE, ", MEMBER: 1/", r"MEMBER: 1/(\d{1,6})"),
)
