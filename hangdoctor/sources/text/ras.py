"""The answers of NCCL's RAS, as text and as JSON.

A new line of the text form goes into `_heading` or `_detail` and into `heeds`, and a new key of the JSON into `_rank`.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from hangdoctor.model.log_events import RasCommunicator, RasRank, RasReport
from hangdoctor.sources.limits import RANKS
from hangdoctor.sources.names import op_family
from hangdoctor.sources.text.events import EventCollector
from hangdoctor.sources.text.lines import Line

CUES = (
    "managed by process",
    "managing GPU",
    "have launched",
    "Missing communicator",
    "considered dead",
    ") INCOMPLETE",
)
OPENINGS = ("Job summary", "Communicators...", "in group  per comm")

_TITLES = ("Job summary", "Communicators...", "Group ")  # in the order of one answer
_SECTIONS = ("DEAD", "INCOMPLETE", "TIMEOUT")
_OF_STATUS = ("have different status", "have status")
_ROW = re.compile(r"(\d{1,6}) +\d+ +[\d-]+ +[\d-]+ +(\d{1,7}) +\d+ +[A-Z,]+ +[A-Z,]+$")
_FINDING = re.compile(r"#(\d{1,6})-\d+ \(([0-9a-f]{1,16})\) ([A-Z]+)")
_OP = re.compile(r"ranks have different (\w{1,20}) operation counts")
_LAUNCHES = re.compile(
    r"(?:(\d{1,7}) ranks have|Rank \d+ has) (?:launched up to operation (\d{1,19})|not launched any)"
)
_RANK = re.compile(
    r"Rank (\d{1,6})\b.{0,100}?-- GPU (\d{1,3}).{0,30}? managed by process (\d{1,9}) on node ([\w.:-]{1,253})"
)
_PROCESS = re.compile(r"(PEER_DEAD: )?Process (\d{1,9}) on node ([\w.:-]{1,253}) managing GPUs? ([\d,]{1,40})")
_MISSING = re.compile(r"The missing ranks?: ([\d, ]{1,10000})")
_MOST_LINES = 100_000


@dataclass
class _RasComm:
    size: int | None
    ranks: dict[int, RasRank] = field(default_factory=dict)
    tallies: list[tuple[str, int, int]] = field(default_factory=list)


@dataclass
class _RasAnswer:
    line: Line
    title: int
    lines: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    comms: dict[str, _RasComm] = field(default_factory=dict)
    findings: set[tuple[str, str]] = field(default_factory=set)
    lost: dict[tuple[str, int], RasRank] = field(default_factory=dict)
    comm: _RasComm | None = None
    section: str = ""
    op: str = "collective"
    launches: int | None = None


def heeds(body: str) -> bool:
    """Whether the line can matter, inside an answer or outside."""
    body = body.strip()
    if body.startswith(_TITLES) or body in _SECTIONS or any(words in body for words in _OF_STATUS):
        return True
    return any(regex.search(body) for regex in (_ROW, _FINDING, _OP, _LAUNCHES, _RANK, _PROCESS, _MISSING))


class RasText:
    def __init__(self, events: EventCollector) -> None:
        self._events = events
        self._answer: _RasAnswer | None = None

    def feed(self, line: Line) -> bool:
        """Whether the line belongs to an answer."""
        body = line.body.strip()
        if body.startswith(_TITLES) and (not body.startswith("Group ") or "Comms" in body):
            title = next(index for index, title in enumerate(_TITLES) if body.startswith(title))
            answer = self._answer if self._answer and title > self._answer.title else self._begin(line)
            answer.title = title
            return True
        if self._answer is None:
            if not (_FINDING.match(body) or ("managing GPU" in body and _PROCESS.search(body)) or body == "DEAD"):
                return False
            self._answer = self._begin(line)
        taken = self._heading(self._answer, line, body) or _detail(self._answer, body)
        self._answer.lines += taken
        if self._answer.lines > _MOST_LINES:
            self.finish()
        return taken

    def _begin(self, line: Line) -> _RasAnswer:
        self.finish()
        self._answer = _RasAnswer(line, len(_TITLES))
        return self._answer

    def _heading(self, answer: _RasAnswer, line: Line, body: str) -> bool:
        if row := _ROW.match(body):
            answer.sizes[row[1]] = int(row[2])
        elif body in _SECTIONS:
            answer.section, answer.comm = body, None
        elif found := _FINDING.match(body):
            if found[3] != "MISMATCH" and (found[2], found[3]) in answer.findings:
                answer = self._begin(line)
            answer.findings.add((found[2], found[3]))
            answer.comm = answer.comms.setdefault(found[2], _RasComm(answer.sizes.get(found[1])))
            answer.section, answer.launches = found[3], None
        elif (found := _OP.search(body)) and answer.comm:
            op = op_family(found[1])
            if any(op == other for other, _, _ in answer.comm.tallies):  # a second answer, pasted without its titles
                name, size = next((name, comm.size) for name, comm in answer.comms.items() if comm is answer.comm)
                answer = self._begin(line)
                answer.comm = answer.comms[name] = _RasComm(size)
                answer.section = "MISMATCH"
            answer.op = op
        else:
            return False
        return True

    def finish(self) -> None:
        answer, self._answer = self._answer, None
        if answer and (answer.sizes or answer.comms or answer.lost):
            comms = tuple(
                RasCommunicator(name, comm.size, tuple(comm.ranks.values()), tuple(comm.tallies))
                for name, comm in answer.comms.items()
            )
            size = min(max(answer.sizes.values(), default=0), RANKS) or None
            self._events.add(RasReport, answer.line, communicators=comms, lost=tuple(answer.lost.values()), size=size)


def _detail(answer: _RasAnswer, body: str) -> bool:
    if found := _PROCESS.search(body):
        lost = "dead" if found[1] or answer.section == "DEAD" else "unresponsive"
        answer.lost[found[3], int(found[2])] = RasRank(None, found[3], int(found[2]), found[4], lost=lost)
        return True
    if not (comm := answer.comm):
        return False
    if found := _MISSING.match(body):
        for text in re.findall(r"\d{1,6}", found[1]):
            comm.ranks[int(text)] = RasRank(int(text), lost="unresponsive")
        return True
    if any(words in body for words in _OF_STATUS):
        answer.launches = None
    if launched := _LAUNCHES.match(body):
        answer.launches = int(launched[2] or 0)
        comm.tallies.append((answer.op, answer.launches, int(launched[1] or 1)))
    if found := _RANK.match(body):
        rank = comm.ranks.get(int(found[1])) or RasRank(int(found[1]))
        rank = replace(rank, host=found[4], pid=int(found[3]), gpu=found[2])
        if answer.section == "INCOMPLETE":
            rank = replace(rank, lost="unresponsive")
        elif answer.section == "ERROR":
            rank = replace(rank, error="an NCCL error")
        elif answer.launches is not None:
            rank = replace(rank, counts=(*rank.counts[:16], (answer.op, answer.launches)))
        comm.ranks[int(found[1])] = rank
    return bool(launched or found)


def mend_json(text: str) -> str:
    """NCCL 2.28.9 leaves out the comma after a missing rank's `nvml_dev`."""
    return re.sub(r'("nvml_dev": ?-?\d{1,9})(\s{0,100}")', r"\1,\2", text)


def from_json(document: dict[str, Any], file: str, at: int) -> RasReport:
    """Raises `LookupError`, `TypeError`, `ValueError` or `AttributeError` where the document is not RAS's."""
    if document.get("event") == "PEER_DEAD":
        peer = document["peer"]
        dead = RasRank(None, str(peer["host"]), int(peer["pid"]), lost="dead")
        return RasReport(process="", at=at, file=file, communicators=(), lost=(dead,))
    comms = tuple(_communicator(comm) for comm in document["communicators"])
    size = max((comm.size or 0 for comm in comms), default=0) or None
    return RasReport(process="", at=at, file=file, communicators=comms, size=size, taken=str(document.get("timestamp")))


def _communicator(comm: dict[str, Any]) -> RasCommunicator:
    size = int(comm["size"])
    ranks = tuple(_rank(rank) for rank in comm["ranks"] + comm.get("missing_ranks", []))
    if not 0 < size <= RANKS or any(not 0 <= (rank.group_rank or 0) < size for rank in ranks):
        raise ValueError(f"a communicator has {size} ranks, or one outside it")
    tallies = Counter(count for rank in ranks for count in rank.counts)
    name = str(comm["hash"]).removeprefix("0x")
    return RasCommunicator(name, size, ranks, tuple((op, launches, many) for (op, launches), many in tallies.items()))


def _rank(rank: dict[str, Any]) -> RasRank:
    status = rank.get("status", {})
    lost = "unresponsive" if status.get("unresponsive") else None
    codes = [int(status.get(key, 0)) for key in ("init_state", "async_error")]
    return RasRank(
        int(rank["rank"]),
        str(rank["host"]),
        int(rank["pid"]),
        str(rank.get("nvml_dev", rank.get("cuda_dev"))),
        tuple((op_family(str(op)), int(count)) for op, count in rank.get("collective_counts", {}).items()),
        "dead" if status.get("considered_dead") else lost,
        next((f"NCCL error {code}" for code in codes if code not in (0, 7)), None),  # 7: in progress
    )
