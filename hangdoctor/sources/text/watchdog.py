"""The backends' timeouts, the NCCL watchdog's counters and the fingerprints of `DETAIL` mode, from torch 1.8 on.

When a release of torch words one of these differently, add a `pattern` to `PATTERNS`, or widen one.
"""

from __future__ import annotations

import re

from hangdoctor.model.log_events import Fingerprint, GroupProgress, TimedOut
from hangdoctor.model.ops import COLLECTIVES
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.names import dtype_name, op_family
from hangdoctor.sources.text.message import LogMessage, number, pattern

_LABEL = re.compile(
    r"\[(?:PG(?:ID\d{1,9}PG)?(?:GUID)?(?P<group>\w{1,64}?)(?:\((?P<role>[^()]{0,100})\))?)?Rank(?P<rank>\d{1,7})\]"
)
_COUNTERS = (
    r"[Ll]ast enqueued (?:NCCL)? work: (?P<enqueued>-?#), (?:last started [^,]{0,80},)?"
    r"last completed (?:NCCL)? work: (?P<completed>-?#)"
)
_FINGERPRINT = r"Rank (#) is running (?:inconsistent)? collective: CollectiveFingerPrint\( (?:SequenceNumber=(#),?)?"
_QUOTING = re.compile(r"what\(\):|withexception:|Error:")
_SHAPES = re.compile(r",TensorShape=(\[[\d,\[\]]{0,400}\])(?:,TensorDtypes=(\w{1,200}),)?")


def _label(message: LogMessage, match: re.Match[str]) -> tuple[str | None, str | None, int | None]:
    """Group, role and group rank, from the last `[PG ID 0 PG GUID 0(default_pg) Rank 1]` before the match."""
    labels = list(_LABEL.finditer(message.squeezed, max(0, match.start() - 400), match.start()))
    if not labels:
        return None, None, None
    # A message that quotes another has two labels, and the rank in the one without a group may be another group's.
    label = next((label for label in reversed(labels) if label["group"]), labels[-1])
    role = None if label["role"] == "undefined" else label["role"]
    return label["group"], role, int(label["rank"]) if int(label["rank"]) < RANKS else None


def _timeout(message: LogMessage, match: re.Match[str]) -> None:
    group, _, group_rank = _label(message, match)
    numbers = {name: number(match[name]) for name in ("seq", "numel_in", "numel_out", "ran_ms")}
    numbers["timeout_s"] = int(match["ms"]) // 1000 if match["ms"] else None
    echo = _QUOTING.search(message.squeezed, max(0, match.start() - 400), match.start()) is not None
    wait = None if echo else message.wait(match, numbers["ran_ms"])
    call = {"group": group, "group_rank": group_rank, "op": op_family(match["op"]), **numbers}
    message.add(TimedOut, match, backend="nccl", echo=echo, wait=wait, **call)


def _nccl2_timeout(message: LogMessage, match: re.Match[str]) -> None:
    message.add(
        TimedOut,
        match,
        backend="nccl2",
        group_rank=number(match["rank"]),
        group=match["group"],
        ran_ms=number(match["ran_ms"]),
        wait=message.wait(match, number(match["ran_ms"])),
    )


def _gloo_timeout(message: LogMessage, match: re.Match[str]) -> None:
    message.add(TimedOut, match, backend="gloo", wait=message.wait(match, int(match["ms"])))


def _progress(message: LogMessage, match: re.Match[str]) -> None:
    group, role, group_rank = _label(message, match)
    numbers = {name: number(text) for name, text in match.groupdict().items()}
    message.add(GroupProgress, match, group=group, role=role, group_rank=group_rank, **numbers)


def _fingerprint(message: LogMessage, match: re.Match[str]) -> None:
    tensors = _SHAPES.match(message.squeezed, match.end())
    if int(match[1]) < RANKS and op_family(match[3]) in COLLECTIVES:  # not if it is cut short
        message.add(
            Fingerprint,
            match,
            group_rank=int(match[1]),
            own=message.squeezed.endswith("onranks.", 0, match.start()),
            seq=number(match[2]),
            op=op_family(match[3]),
            shapes=tensors[1].replace(",", ", ") if tensors else None,
            dtypes=dtype_name(tensors[2]) if tensors and tensors[2] else None,
        )


def looks_like_timeout(squeezed: str) -> bool:
    """Looser than its pattern, so that a timeout which is too damaged to read becomes a gap."""
    return "WorkNCCL(Seq" in squeezed and "aughtcollective" in squeezed


PATTERNS = (
    # Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, ..., Timeout(ms)=600000)
    pattern(
        "collective operation timeout: WorkNCCL(",
        r"aught collective operation timeout: WorkNCCL\( (?:SeqNum=(?P<seq>#),)? OpType=(?P<op>[A-Z_]{1,40}),"
        r"(?:NumelIn=(?P<numel_in>#), NumelOut=(?P<numel_out>#),)? (?:TensorShape=[^A-Z]{0,200})? Timeout\(ms\)="
        r"(?:(?P<ms>#)\) (?:ran for (?P<ran_ms>#) milli)?)?",
        _timeout,
    ),
    pattern(
        "Operation timed out",
        r"\[rank=(?P<rank>\d{1,6})\] (?:\[name=(?P<group>[^\]]{1,64})\])?"
        r"Operation timed out (?:after (?P<ran_ms>#) ms)?",
        _nccl2_timeout,
    ),
    pattern(
        "operation to complete",
        r"Timed out waiting (?P<ms>#) ms for (?:send|recv) operation to complete",
        _gloo_timeout,
    ),
    pattern(
        "last completed",
        r"(?:by watchdog at work (?:sequence id)?|Timeout at NCCL work): (?P<seq>#) (?:,|PG status:)" + _COUNTERS,
        _progress,
    ),
    pattern(
        "dump signal",
        r"Received a (?:global)? dump signal (?:due to a collective timeout)? from (?:rank (?P<signalled_by>\d{1,6}))?"
        r"(?:.{0,160}?" + _COUNTERS + ")?",
        _progress,
    ),
    pattern("timeout signal", r"Received a (?:global)? timeout signal from .{0,160}?" + _COUNTERS, _progress),
    pattern("CollectiveFingerPrint", _FINGERPRINT + r"OpType=([A-Z_]{1,40})", _fingerprint),
)
