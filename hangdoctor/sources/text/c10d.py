"""The wordings of c10d's, Gloo's, NCCL's and DDP's other messages. A new one is one line here."""

from __future__ import annotations

import re

from hangdoctor.model.log_events import KnownMessage, MessageKind
from hangdoctor.sources.names import op_family
from hangdoctor.sources.text.message import LogMessage, Pattern, pattern

_RANKS = r"(\d{1,6}(?:,\d{1,6}){0,20000})"
_HOST = r"([\w.:-]{1,253})"
_STORE_BARRIER = (
    r"rank: (#), (?:for)? key: store_based_barrier_key:(\w{1,64}) \(world_size=(#), \w{0,9}worker\w{1,9}=(#)"
)
_UNUSED = re.compile(r"grad for rank \d+: ?((?:[\w.]{1,200}(?:, ?| |$)){1,2000})")


def _remark(message_kind: MessageKind, cue: str, regex: str | None = None) -> Pattern:
    def read(passage: LogMessage, match: re.Match[str]) -> None:
        passage.state(KnownMessage, match, message_kind=message_kind, values=match.groups(""))

    return pattern(cue, regex, read)


def _unused(passage: LogMessage, match: re.Match[str]) -> None:
    """Indices are told apart by spaces, so they are read from the line as it was printed."""
    listed = _UNUSED.search(passage.lines[passage.index_at(match.end() - 1)].body)
    names = listed[1].partition(" In addition")[0].replace(",", " ").split() if listed else []
    passage.state(KnownMessage, match, message_kind=MessageKind.DDP_UNUSED, values=(match[1], *names))


def _started(passage: LogMessage, match: re.Match[str]) -> None:
    passage.state(KnownMessage, match, message_kind=MessageKind.DESYNC_STARTED, values=(match[1], op_family(match[2])))


def _link(passage: LogMessage, match: re.Match[str]) -> None:
    passage.state(
        KnownMessage, match, message_kind=MessageKind.LINK_FAILED, values=(match[1], f"InfiniBand status {match[2]}")
    )


def _socket(passage: LogMessage, match: re.Match[str]) -> None:
    reason = re.sub(r"(?<=No)routetohost|(?<=Connection)timedout|(?<=Network)isunreachable", "", match[2])
    words = {"No": "no route to host", "Connection": "connection timed out", "Network": "network is unreachable"}
    passage.state(KnownMessage, match, message_kind=MessageKind.LINK_FAILED, values=(match[1], words[reason]))


WORDINGS = (
    _remark(MessageKind.ABORTING, "the entire process down"),
    _remark(MessageKind.ABORTING, "operations have failed or timed out"),
    _remark(MessageKind.ABORTING, "communicator was aborted"),
    _remark(MessageKind.ABORTING, "caused pair closure"),
    _remark(MessageKind.ABORTING, "Aborting process due to"),
    _remark(
        MessageKind.BARRIER_MISSED,
        "failed to pass monitoredBarrier",
        f"Ranks? {_RANKS} failed to pass monitoredBarrier",
    ),
    _remark(MessageKind.BARRIER_REACHED, "reached monitoredBarrier", "Rank (#) successfully reached monitoredBarrier"),
    _remark(
        MessageKind.CANCELLED,
        " CANCELLED AT ",
        r"(?:JOB|STEP) (#)\S{0,200}? CANCELLED AT [\dT:.-]{0,30} (?:DUE TO ([A-Z]{1,40}))?",
    ),
    _remark(MessageKind.CONNECT_FAILED, "while trying to connect to", rf"while trying to connect to \({_HOST}, (#)\)"),
    _remark(
        MessageKind.CONNECT_FAILED,
        "to any network address",
        rf"failed to connect to any network address of \({_HOST}, (#)\)",
    ),
    _remark(
        MessageKind.CONNECT_RETRIED, "connect/validate", rf"failed to connect/validate to host {_HOST}:(#) - retrying"
    ),
    _remark(
        MessageKind.DDP_COUNT,
        "DDP expects same model",
        r"but Rank (#) has (#) params, while rank (#) has inconsistent (-?#) params",
    ),
    _remark(
        MessageKind.DDP_SHAPE,
        "appears not to match",
        r"(?:\[(#)\]:)? (?:params|replicas\[0\])\[(#)\] in this process with \w{5,7} \[([\d,]{0,200})\]"
        r"appears not to match (sizes|strides)",
    ),
    _remark(MessageKind.DDP_UNFINISHED, "have finished reduction"),
    pattern("did not receive grad", "which did not receive grad for rank (#):", _unused),
    _remark(
        MessageKind.DESYNC_ABSENT,
        "t join collective",
        rf"\[{_RANKS}\] finished collective \x23#, but didn.t join collective \x23(#)",
    ),
    _remark(MessageKind.DESYNC_ABSENT, "are the lagging ranks", rf"ranks \[{_RANKS}\] are the lagging ranks()"),
    _remark(
        MessageKind.DESYNC_JOINED, "t finish collective", rf"\[{_RANKS}\] joined but didn.t finish collective \x23(#)"
    ),
    pattern("started ranks:", rf"\[{_RANKS}\] started ([A-Z_]{{1,40}}|[a-z_]{{1,40}})", _started),
    _remark(
        MessageKind.DUPLICATE_GPU,
        "Duplicate GPU detected",
        r"Duplicate GPU detected : rank (#) and rank (#) both on CUDA device ([0-9a-f]{0,10}0)?",
    ),
    _remark(MessageKind.DUPLICATE_GPU, "using the same GPU", "Multiple Ranks are using the same GPU()()()"),
    _remark(MessageKind.EXITING, "called before program exit"),
    _remark(MessageKind.EXITING, "has NOT been destroyed"),
    _remark(MessageKind.FOLDED, "x across cluster]", r"\[repeated (#)x across cluster\]"),
    _remark(MessageKind.HEARTBEAT_LOST, "Heartbeat monitor timed out"),
    _remark(MessageKind.HEARTBEAT_LOST, "watchdog got stuck"),
    _remark(MessageKind.HOST_OUT_OF_MEMORY, "kill event in StepId", "oom.kill event in StepId"),
    _remark(MessageKind.HOST_OUT_OF_MEMORY, "kill events in StepId", "oom.kill events in StepId"),
    _remark(MessageKind.HOST_OUT_OF_MEMORY, "kill event(s)", r"oom.kill event\(s\)"),
    _remark(MessageKind.HOST_OUT_OF_MEMORY, "Out of memory: Killed process"),
    _remark(MessageKind.HOST_OUT_OF_MEMORY, "running low on memory"),
    _remark(
        MessageKind.ID_AWAITED,
        "retrieving ncclUniqueId",
        r"\[(#)\] is setting up NCCL communicator and retr\w{5,6} ncclUniqueId from \[0\]"
        r"via .{0,40}? by key '([^']{1,40})'",
    ),
    _remark(MessageKind.INTERRUPTED, "death signal, shutting"),
    _remark(MessageKind.JOINED_TOO_FEW, "clients joined", r"waiting for clients\. (#)/(#) clients joined"),
    pattern(
        "Got completion",
        r"Got completion (?:from peer ([\w.:%-]{1,80})<#>)? with (?:error|status=(?:[A-Z_]{1,40}\()?) (#)",
        _link,
    ),
    *(
        pattern(reason, rf"[Cc]onnect to {_HOST}<#> .{{0,60}}? ({reason})", _socket)
        for reason in ("No route to host", "Connection timed out", "Network is unreachable")
    ),
    _remark(MessageKind.MESH_FAILED, "connectFullMesh failed"),
    _remark(
        MessageKind.NAME_UNRESOLVED, "cannot be retrieved (gai", rf"addresses of \({_HOST}, (#)\) cannot be retrieved"
    ),
    _remark(MessageKind.PEER_LOST, "closed by peer", r"Connection closed by peer (\[[\w.:%]{1,80}\]:\d{1,5})?"),
    _remark(
        MessageKind.PEER_LOST,
        "reset by peer",
        r"(?:Read|Write) error (\[[\w.:%]{1,80}\]:\d{1,5}): Connection reset by peer",
    ),
    _remark(MessageKind.REMOTE_ERROR, "closed by remote peer"),
    _remark(MessageKind.REMOTE_ERROR, "remote process exit"),
    _remark(
        MessageKind.PORT_TAKEN,
        "failed to listen on any",
        r"failed to listen on any .{0,100}?(?:port:|\]:|\d:) (#).{0,100}? already in use",
    ),
    _remark(MessageKind.RENDEZVOUS_FAILED, "RendezvousTimeoutError"),
    _remark(MessageKind.RESTARTING, "will restart worker group"),
    _remark(MessageKind.SIZE_MISMATCH, "op.preamble.length", r"op\.preamble\.length <= op\.nbytes\. (#) vs (#)"),
    _remark(MessageKind.SIZE_MISMATCH, "essage truncated", r"essage truncated : receiving (#) bytes instead of (#)"),
    _remark(
        MessageKind.SIZE_MISMATCH,
        "collective mismatch error",
        r"collective mismatch error,? local size (#) remote (?:size)? (#)",
    ),
    _remark(MessageKind.STORE_BARRIER_FAILED, "in store based barrier", "in store based barrier on" + _STORE_BARRIER),
    _remark(MessageKind.STORE_BARRIER_PASSED, "Completed store-based barrier"),
    _remark(
        MessageKind.STORE_BARRIER_WAITING,
        "in store based barrier",
        "initialize process group for (?:[\\d.]{1,20} seconds for)?" + _STORE_BARRIER,
    ),
    _remark(
        MessageKind.STORE_KEY_AWAITED,
        "ms, keys: /",
        r"wait timeout after #ms, keys: (/[\w/.:-]{0,200}?)(?=Exception|[^\w/.:-]|$)",
    ),
    _remark(MessageKind.STORE_LOST, "ailed to recv, got 0 bytes"),
    _remark(MessageKind.STORE_LOST, "Value failed on Socket"),
    _remark(MessageKind.STORE_LOST, "got error: Connection reset"),
    _remark(MessageKind.STORE_LOST, "got error: Broken pipe"),
    _remark(MessageKind.STORE_LOST, "sendBytes failed on"),
    _remark(MessageKind.STORE_LOST, 'the "should dump" flag'),
    _remark(MessageKind.THREADS_RACED, "threads racing to launch"),
    _remark(MessageKind.WORLD_SIZE, ", MEMBER: 1/", r"MEMBER: 1/(\d{1,6})"),
)
