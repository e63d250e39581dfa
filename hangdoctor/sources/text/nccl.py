"""The INIT and COLL lines of `NCCL_DEBUG=INFO`, from NCCL 2.4 on. Of each communicator the last calls are kept.

A new `NCCL INFO` line goes into `NcclLog._message`. `NCCL WARN` lines are messages like any other, and go to `c10d.py`.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from hangdoctor.model.log_events import Communicator, KnownMessage, MessageKind, NcclCall, NcclCalls, Splits
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.names import op_family
from hangdoctor.sources.text.events import EventCollector
from hangdoctor.sources.text.lines import Line

MARK = " NCCL INFO "
CUES = ("] NCCL INFO ", " NCCL WARN ")
KEPT_CALLS = 1024  # at least this many of a communicator's last calls; the host runs ahead by fewer
_MOST_COMMUNICATORS = 50_000
_OP_COUNT = ": opCount "
_LONGEST_CALL = 500
_MOST_CALLS = 200_000  # of all communicators together

_HOST_AND_PID = re.compile(r"([\w.-]{1,100}):(\d{1,9}):\d{1,9} \[-?\d{1,3}\]$")
_CALL = re.compile(
    r"\b(\w{1,20}): opCount ([0-9a-f]{1,15}) sendbuff \S+ recvbuff \S+ (?:acc \S+ )?"
    r"(count \d{1,19} datatype \d{1,3} op \d{1,9} root -?\d{1,9}) comm (0x[0-9a-f]{1,16}) \[nranks=(\d{1,6})\]"
)
_INIT_OR_END = re.compile(
    r"comm (?P<comm>0x[0-9a-f]{1,16}) rank (?P<rank>\d{1,7}) nranks (?P<size>\d{1,7}) cudaDev \d+ (?:nvmlDev \d+ )?"
    r"(?:busId (?P<bus>[0-9a-f]{1,16}) )?(?:parent (?P<parent>0x[0-9a-f]{1,16}) (?P<split>.{1,60}?) key -?\d+ ?)?"
    r"(?:commId (?P<id>0x[0-9a-f]{1,16}) )?.{0,60}?"
    r"- (?P<event>Init START|Init COMPLETE|Destroy COMPLETE|Abort COMPLETE)"
)
_DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2".split()
_REDUCE_OPS = "sum product max min avg".split()


class _LastCalls:
    """Lines are parsed only at the end, and only if they are still among the last."""

    __slots__ = ("dropped", "numbers", "texts")

    def __init__(self) -> None:
        self.dropped = 0
        self.texts: list[str] = []
        self.numbers: list[int] = []

    def trim(self, keep: int) -> int:
        extra = max(0, len(self.texts) - keep)
        del self.texts[:extra], self.numbers[:extra]
        self.dropped += extra
        return len(self.texts)

    def frozen(self) -> NcclCalls:
        self.trim(KEPT_CALLS)
        parsed = [(_CALL.search(text), number) for number, text in sorted(zip(self.numbers, self.texts, strict=True))]
        whole = [(found, number) for found, number in parsed if found]
        total = self.dropped + len(parsed)
        self.trim(0)
        return NcclCalls(
            total,
            tuple(_call(found[1], found[3]) for found, _ in whole),
            array("q", (int(found[2], 16) for found, _ in whole)),
            array("q", (number for _, number in whole)),
        )


@lru_cache(maxsize=4096)
def _call(name: str, arguments: str) -> NcclCall:
    count, dtype, reduce_op, root = map(int, arguments.split()[1::2])
    return NcclCall(op_family(name), count, _named(_DTYPES, dtype), _named(_REDUCE_OPS, reduce_op), root)


@dataclass
class _NcclComm:
    line: Line
    at: int
    size: int
    group_rank: int | None = None
    comm_id: str | None = None
    parent: int | None = None
    bus_id: str | None = None
    ready: bool = False
    closed: bool = False
    collectives: _LastCalls = field(default_factory=_LastCalls)
    messages: _LastCalls = field(default_factory=_LastCalls)


@dataclass
class _NcclProcess:
    host: str
    pid: int
    live: dict[str, _NcclComm] = field(default_factory=dict)  # by pointer, which is used again after a destroy
    as_member: int = 0
    without_color: int = 0
    last_split: Line | None = None
    last_word: bool = False  # its latest line is a split without colour


def has_calls(texts: list[str]) -> bool:
    return _OP_COUNT in "\n".join(texts)


class NcclLog:
    def __init__(self, events: EventCollector) -> None:
        self._events = events
        self._processes: dict[tuple[str, ...], _NcclProcess] = {}
        self._comms: list[tuple[_NcclProcess, _NcclComm]] = []
        self._known: dict[tuple[str, str], _LastCalls] = {}  # by the start and the end of a COLL line
        self._room = _MOST_CALLS

    def without_calls(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """Takes the COLL lines that look like an earlier one, which is nearly every line of a huge log."""
        known, taken = self._known, 0
        for line in lines:
            number, text = line
            start, _, rest = text.partition(_OP_COUNT)
            if rest and len(text) < _LONGEST_CALL:
                end = rest.rpartition(" comm ")[2]
                if tail := known.get((start, end)) or known.get((_unstamped(start), end)):
                    tail.texts.append(text)
                    tail.numbers.append(number)
                    taken += 1
                    continue
            yield line
        self._count_calls(taken)

    def feed(self, line: Line, raw: str) -> None:
        """Takes any line that holds `MARK`, also several that ran into each other."""
        pieces = line.body.split(MARK)
        for before, message in zip(pieces, pieces[1:], strict=False):
            header = _HOST_AND_PID.search(before[-130:])
            process = self._process(header) if header else None
            tail = self._message(line, process, message) if process else None
            if tail and len(pieces) == 2 and raw.count(_OP_COUNT) == 1 and len(raw) < _LONGEST_CALL:
                if len(self._known) >= _MOST_COMMUNICATORS:
                    self._known.clear()
                start, _, rest = raw.partition(_OP_COUNT)
                end = rest.rpartition(" comm ")[2]
                self._known[start, end] = self._known[_unstamped(start), end] = tail

    def _process(self, header: re.Match[str]) -> _NcclProcess | None:
        key = header.groups()
        if key not in self._processes and len(self._processes) < _MOST_COMMUNICATORS:
            self._processes[key] = _NcclProcess(header[1], int(header[2]))
        return self._processes.get(key)

    def _message(self, line: Line, process: _NcclProcess, message: str) -> _LastCalls | None:
        """For a COLL line, returns the list that its call was added to."""
        process.last_word = False
        if found := _CALL.match(message):
            comm = self._find_or_open(line, process, found[4], int(found[5]))
            tail = comm.messages if found[1] in ("Send", "Recv") else comm.collectives
            tail.texts.append(found[0])
            tail.numbers.append(line.number)
            self._count_calls(1)
            return None if self._events.full else tail
        if _OP_COUNT in message[:40] and "sendbuff" in message:
            self._events.add(KnownMessage, line, message_kind=MessageKind.DAMAGED, values=("call",))
        elif "NCCL_SPLIT_NOCOLOR" in message:
            process.without_color += 1
            process.last_split, process.last_word = line, True
        elif (found := _INIT_OR_END.search(message, 0, 400)) and int(found["rank"]) < int(found["size"]) <= RANKS:
            self._init_or_end(line, process, found)
        return None

    def _init_or_end(self, line: Line, process: _NcclProcess, found: re.Match[str]) -> None:
        pointer, size = found["comm"], int(found["size"])
        if not found["event"].startswith("Init"):
            self._find_or_open(line, process, pointer, size).closed = True
            return
        comm = process.live.get(pointer)
        if comm is None or comm.ready or comm.closed or comm.group_rank is None:
            parent = process.live.get(found["parent"])
            name = f"split {found['split']}" if found["parent"] else found["id"]
            parent_at = parent.at if parent else None
            comm = _NcclComm(line, self._events.next_at(), size, int(found["rank"]), name, parent_at)
            self._open(process, pointer, comm)
            if found["parent"]:
                process.as_member += 1
                process.last_split = line
        comm.bus_id, comm.ready = found["bus"], found["event"] == "Init COMPLETE"

    def _find_or_open(self, line: Line, process: _NcclProcess, pointer: str, size: int) -> _NcclComm:
        return process.live.get(pointer) or self._open(process, pointer, _NcclComm(line, self._events.next_at(), size))

    def _open(self, process: _NcclProcess, pointer: str, comm: _NcclComm) -> _NcclComm:
        if len(self._comms) < _MOST_COMMUNICATORS:
            if pointer in process.live:
                self._known.clear()
            process.live[pointer] = comm
            self._comms.append((process, comm))
        else:
            self._events.full = True
        return comm

    def _count_calls(self, calls: int) -> None:
        self._room -= calls
        if self._room > 0:
            return
        tails = [tail for _, comm in self._comms for tail in (comm.collectives, comm.messages) if tail.texts]
        keep = min(KEPT_CALLS, _MOST_CALLS // 2 // max(len(tails), 1))
        self._room = _MOST_CALLS - sum(tail.trim(keep) for tail in tails)

    def finish(self) -> None:
        for process, comm in self._comms:
            last_call = max(comm.collectives.numbers[-1:] + comm.messages.numbers[-1:], default=0)
            if process.last_split and last_call > process.last_split.number:
                process.last_word = False
            known = {name: getattr(comm, name) for name in ("at", "size", "group_rank", "comm_id", "parent", "bus_id")}
            self._events.add(
                Communicator,
                comm.line,
                host=process.host,
                pid=process.pid,
                ready=comm.ready,
                closed=comm.closed,
                collectives=comm.collectives.frozen(),
                messages=comm.messages.frozen(),
                **known,
            )
        for process in self._processes.values():
            if process.last_split:
                counts = {name: getattr(process, name) for name in ("as_member", "without_color", "last_word")}
                self._events.add(Splits, process.last_split, host=process.host, pid=process.pid, **counts)


def _unstamped(start: str) -> str:
    """`host:pid:tid [0] NCCL INFO AllReduce`, without the time that may come before it."""
    return " ".join(start.rsplit(" ", 5)[-5:])


def _named(names: list[str], code: int) -> str:
    return names[code] if code < len(names) else "custom"
