"""The INIT and COLL lines of `NCCL_DEBUG=INFO`, from NCCL 2.4 on. Of each communicator the last calls are kept."""

from __future__ import annotations

import re
from array import array
from dataclasses import dataclass, field

from hangdoctor.model.ops import RECV, SEND
from hangdoctor.model.testimony import Communicator, NcclCall, NcclCalls, Splits
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.names import op_family
from hangdoctor.sources.text.lines import Line
from hangdoctor.sources.text.record import Record

MARK = " NCCL INFO "
CUES = ("] NCCL INFO ", " NCCL WARN ")
KEPT_CALLS = 1024  # at least this many of a communicator's last calls; the host runs ahead by fewer
_MOST_COMMUNICATORS = 50_000
_MOST_CALLS = 500_000  # of all communicators together

_SPEAKER = re.compile(r"([\w.-]{1,100}):(\d{1,9}):\d{1,9} \[-?\d{1,3}\]$")
_CALL = re.compile(
    r"(\w{1,20}): opCount ([0-9a-f]{1,15}) sendbuff \S+ recvbuff \S+ (?:acc \S+ )?"
    r"(count \d{1,19} datatype \d{1,3} op \d{1,9} root -?\d{1,9}) comm (0x[0-9a-f]{1,16}) \[nranks=(\d{1,6})\]"
)
_LIFE = re.compile(
    r"comm (?P<comm>0x[0-9a-f]{1,16}) rank (?P<rank>\d{1,7}) nranks (?P<size>\d{1,7}) cudaDev \d+ (?:nvmlDev \d+ )?"
    r"(?:busId (?P<bus>[0-9a-f]{1,16}) )?(?:parent (?P<parent>0x[0-9a-f]{1,16}) (?P<split>.{1,60}?) key -?\d+ ?)?"
    r"(?:commId (?P<id>0x[0-9a-f]{1,16}) )?.{0,60}?"
    r"- (?P<event>Init START|Init COMPLETE|Destroy COMPLETE|Abort COMPLETE)"
)
_DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2".split()
_REDUCE_OPS = "sum product max min avg".split()


class _Tail:
    __slots__ = ("calls", "dropped", "numbers")

    def __init__(self) -> None:
        self.dropped = 0
        self.calls: list[NcclCall] = []
        self.numbers = array("q")  # opCount and line of each call

    def trim(self, keep: int) -> int:
        extra = max(0, len(self.calls) - keep)
        del self.calls[:extra], self.numbers[: 2 * extra]
        self.dropped += extra
        return len(self.calls)

    def frozen(self) -> NcclCalls:
        self.trim(KEPT_CALLS)
        return NcclCalls(self.dropped + len(self.calls), tuple(self.calls), self.numbers[::2], self.numbers[1::2])


@dataclass
class _Comm:
    line: Line
    at: int
    size: int
    group_rank: int | None = None
    comm_id: str | None = None
    parent: int | None = None
    bus_id: str | None = None
    ready: bool = False
    closed: bool = False
    collectives: _Tail = field(default_factory=_Tail)
    messages: _Tail = field(default_factory=_Tail)


@dataclass
class _Process:
    host: str
    pid: int
    live: dict[str, _Comm] = field(default_factory=dict)  # by pointer, which is used again after a destroy
    as_member: int = 0
    without_color: int = 0
    last_split: Line | None = None
    last_word: bool = False


class NcclLog:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._processes: dict[tuple[str, ...], _Process] = {}
        self._speakers: dict[str, _Process] = {}
        self._comms: list[tuple[_Process, _Comm]] = []
        self._calls: dict[tuple[str, str], tuple[NcclCall, bool]] = {}
        self._room = _MOST_CALLS

    def feed_call(self, number: int, text: str) -> bool:
        """Takes a whole COLL line of a known communicator, which is nearly every line of a huge log."""
        speaker, _, message = text.partition(MARK)
        process = self._speakers.get(speaker)
        if process is None or not (found := _CALL.match(message)) or len(message) - found.end() > 60:
            return False
        name, op_count, arguments, pointer, _ = found.groups()
        if (comm := process.live.get(pointer)) is None:
            return False
        call, is_message = self._calls.get((name, arguments)) or self._intern(name, arguments)
        tail = comm.messages if is_message else comm.collectives
        tail.calls.append(call)
        tail.numbers.extend((int(op_count, 16), number))
        process.last_word = False
        self._room -= 1
        if not self._room:
            self._make_room()
        return True

    def feed(self, line: Line, raw: str) -> None:
        """Takes any line that holds `MARK`, also several that ran into each other."""
        pieces = line.body.split(MARK)
        for before, message in zip(pieces, pieces[1:], strict=False):
            speaker = _SPEAKER.search(before[-130:])
            if speaker and (process := self._process(speaker)):
                if len(self._speakers) >= _MOST_COMMUNICATORS:
                    self._speakers.clear()
                self._speakers[speaker[0]] = process
                if len(pieces) == 2 and len(start := raw.partition(MARK)[0]) < 200:
                    self._speakers[start] = process
                self._message(line, process, speaker[0], message)

    def _process(self, speaker: re.Match[str]) -> _Process | None:
        key = speaker.groups()
        if key not in self._processes and len(self._processes) < _MOST_COMMUNICATORS:
            self._processes[key] = _Process(speaker[1], int(speaker[2]))
        return self._processes.get(key)

    def _message(self, line: Line, process: _Process, speaker: str, message: str) -> None:
        process.last_word = False
        if found := _CALL.match(message):
            if found[4] not in process.live:
                self._open(process, found[4], _Comm(line, self._record.tick(), int(found[5])))
            self.feed_call(line.number, speaker + MARK + found[0])
        elif "NCCL_SPLIT_NOCOLOR" in message:
            process.without_color += 1
            process.last_split, process.last_word = line, True
        elif (found := _LIFE.search(message, 0, 400)) and int(found["rank"]) < int(found["size"]) <= RANKS:
            self._life(line, process, found)

    def _life(self, line: Line, process: _Process, found: re.Match[str]) -> None:
        comm = process.live.get(found["comm"])
        if not found["event"].startswith("Init"):
            comm = comm or self._open(process, found["comm"], _Comm(line, self._record.tick(), int(found["size"])))
            comm.closed = True
            return
        if comm is None or comm.ready or comm.closed or comm.group_rank is None:
            parent = process.live.get(found["parent"])
            name = f"split {found['split']}" if found["parent"] else found["id"]
            comm = _Comm(
                line, self._record.tick(), int(found["size"]), int(found["rank"]), name, parent.at if parent else None
            )
            self._open(process, found["comm"], comm)
            if found["parent"]:
                process.as_member += 1
                process.last_split = line
        comm.bus_id, comm.ready = found["bus"], found["event"] == "Init COMPLETE"

    def _open(self, process: _Process, pointer: str, comm: _Comm) -> _Comm:
        if len(self._comms) < _MOST_COMMUNICATORS:
            process.live[pointer] = comm
            self._comms.append((process, comm))
        else:
            self._record.full = True
        return comm

    def _intern(self, name: str, arguments: str) -> tuple[NcclCall, bool]:
        if len(self._calls) > 20_000:
            self._calls.clear()
        count, dtype, reduce_op, root = map(int, arguments.split()[1::2])
        call = NcclCall(op_family(name), count, _named(_DTYPES, dtype), _named(_REDUCE_OPS, reduce_op), root)
        return self._calls.setdefault((name, arguments), (call, call.op in (SEND, RECV)))

    def _make_room(self) -> None:
        tails = [tail for _, comm in self._comms for tail in (comm.collectives, comm.messages) if tail.calls]
        keep = min(KEPT_CALLS, _MOST_CALLS // 2 // len(tails))
        self._room = _MOST_CALLS - sum(tail.trim(keep) for tail in tails)

    def finish(self) -> None:
        for process, comm in self._comms:
            known = {name: getattr(comm, name) for name in ("at", "size", "group_rank", "comm_id", "parent", "bus_id")}
            self._record.state(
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
                self._record.state(Splits, process.last_split, host=process.host, pid=process.pid, **counts)


def _named(names: list[str], code: int) -> str:
    return names[code] if code < len(names) else "custom"
