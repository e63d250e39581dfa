"""The kernel's lines about GPUs, network adapters and memory, in a file of their own or among a job's output.

They are taken out of the text, so that the parsers of a job's messages never see them. A new message is one regex
in `KernelLog._message`, with a cue in `CUES` and a word in `_MARKS`.
"""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from hangdoctor.model.hardware_events import (
    AdapterFailed,
    HardwareEvent,
    MemoryKill,
    NodeReportRead,
    XidLogged,
    bus_number,
)
from hangdoctor.sources.text import kernel_stamps, nvidia_smi
from hangdoctor.sources.text.events import quoted
from hangdoctor.sources.text.lines import forms_of

CUES = (
    "NVRM: Xid (",
    ": SXid (PCI",
    "NVRM: GPU at",
    "fallen off the bus",
    "Killed process ",
    "oom-kill:constraint",
    ": Link down\n",
    ": Port: 1 Link",
    "Cable unplugged",
    "health compromised",
    "poll_health:",
    *nvidia_smi.CUES,
)
OPENINGS = nvidia_smi.OPENINGS

_MARKS = re.compile(r"NVRM: |SXid |Killed process |oom-kill:|mlx\d_core ")
_LONGEST_LINE = 2000
_MOST_KINDS = 4096  # of errors that differ in host, device, code or pid
_LAST = 32  # of one kind
_SAME_BURST_S = 600
_OFF_THE_BUS = 79

_BUS = r"(?P<bus>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.\d)?)"
_XID = re.compile(
    rf"(?:NVRM: |(?:nvidia-nvswitch\d{{1,2}}: )?(?P<switch>S))Xid \((?:PCI:)?{_BUS}[^)]{{0,30}}\): (?P<code>\d{{1,5}}),"
    r"(?: pid='?(?P<pid>\d{1,9})'?,)?"
)
_FATAL = re.compile(r"(?<![Nn]on-)\b[Ff]atal\b")
_GPU_NAMED = re.compile(rf"NVRM: (?:GPU at (?:PCI:)?|The NVIDIA GPU ){_BUS}(?:: GPU-(?P<uuid>[0-9a-f-]{{36}}))?$")
_FALLEN = re.compile(rf"NVRM: (?:GPU (?:at )?{_BUS}:? (?:GPU )?has )?fallen off the bus")
_CHOSEN = re.compile(r"oom-kill:.*task_memcg=[^,]*/job_(\d{1,12})\b[^,]*,task=.*,pid=(\d{1,9}),")
_KILLED = re.compile(
    r"(?:(?P<cgroup>Memory cgroup o)|O)ut of memory[^:]{0,30}: Killed process (?P<pid>\d{1,9}) \((?P<name>.{1,32}?)\)"
    r"|Killed process (?P<old_pid>\d{1,9}) \((?P<old_name>.{1,32}?)\),? (?:UID \d{1,10}, )?total-vm"
)
_ADAPTER = re.compile(
    rf"mlx[45]_core {_BUS}(?: (?P<name>[\w.-]{{1,30}}))?: (?:(?P<link>Link down|Port: \d Link DOWN|.*Cable unplugged)"
    r"|.*(?:health compromised|Fatal error \d+ detected))"
)
_DAEMONS = ("systemd", "sshd", "CRON", "slurmd", "slurmstepd", "kubelet", "containerd", "dockerd", "nv-")
_OF_A_JOB = re.compile(r"\[rank\d|NCCL (?:INFO|WARN)|ProcessGroup|torch[./]distributed|gloo/")
_OF_TRAINING = re.compile(r"(?i)loss\W{1,4}\d|epoch\W{1,3}\d|it/s|s/it|Traceback \(most")


class KernelLog:
    def __init__(self, file: str) -> None:
        self._file = file
        self._queries = nvidia_smi.GpuQueries(file)
        self._kept: dict[object, deque[HardwareEvent]] = {}
        self._latest: dict[object, HardwareEvent] = {}
        self._uuids: dict[tuple[str | None, int | None], str] = {}  # by host and bus
        self._named_bus: int | None = None  # a message of several lines names its GPU in the first
        self._chosen: tuple[str, str] | None = None  # Slurm's job and the pid, from the line before a kill
        self._lines = self._stamped = 0
        self._in_system_log = False
        self._stamped_by_job = False

    def without_own(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """The lines that may be a job's."""
        for line in lines:
            if not self._take(line[0], line[1][:_LONGEST_LINE].rstrip()):
                yield line

    def passes_over(self, texts: list[str]) -> bool:
        """If none of the lines can be the node's, counts them as read. That is much faster than `without_own`."""
        forms = Counter(forms_of(texts, _LONGEST_LINE))
        if self._queries.is_open or any(map(_heeds, forms)):
            return False
        self._lines += sum(count for form, count in forms.items() if form.decode().strip())
        return True

    def events(self) -> list[HardwareEvent]:
        found = sorted((event for some in self._kept.values() for event in some), key=lambda event: event.at)
        gpus = self._queries.finish()
        if gpus or self._is_kernel_log:
            found.append(NodeReportRead(process="", file=self._file))
        return [*found, *gpus]

    def _take(self, number: int, text: str) -> bool:
        start = kernel_stamps.START.match(text)
        self._lines += bool(text)
        self._stamped += bool(start)
        if _MARKS.search(text) and self._message(number, text):
            return True
        if start is None:
            self._queries.feed(number, text)
            return False
        if start["kernel"]:
            self._in_system_log = True
            return True
        if start["program"]:
            of_the_node = self._in_system_log or start["program"].startswith(_DAEMONS)
        else:
            self._stamped_by_job |= bool(_OF_TRAINING.search(text) or _OF_A_JOB.search(text))
            of_the_node = not self._stamped_by_job and (bool(start["uptime"]) or self._is_kernel_log)
        return of_the_node and not _OF_A_JOB.search(text)

    @property
    def _is_kernel_log(self) -> bool:
        """As far as it has been read. Its first lines may be a shell's prompt."""
        return self._stamped > 0.8 * (self._lines - 2) and self._stamped > 0 and not self._stamped_by_job

    def _message(self, number: int, text: str) -> bool:
        if found := _XID.search(text):
            code, fatal, pid = int(found["code"]), bool(_FATAL.search(text, found.end())), int(found["pid"] or 0)
            self._add(XidLogged, number, found, pid or None, code=code, of_switch=bool(found["switch"]), fatal=fatal)
        elif found := _FALLEN.search(text):
            self._add(XidLogged, number, found, None, code=_OFF_THE_BUS, of_switch=False, fatal=False)
        elif found := _GPU_NAMED.search(text):
            self._named_bus = bus_number(found["bus"])
            if found["uuid"] and len(self._uuids) < _MOST_KINDS:
                self._uuids[kernel_stamps.host_in(text[: found.start()]), self._named_bus] = found["uuid"]
        elif found := _CHOSEN.search(text):
            self._chosen = found[1], found[2]
        elif found := _KILLED.search(text):
            victim, program = found["pid"] or found["old_pid"], found["name"] or found["old_name"]
            job = self._chosen[0] if self._chosen and self._chosen[1] == victim else None
            by_cgroup = bool(found["cgroup"])
            self._add(MemoryKill, number, found, int(victim), program=program, by_cgroup=by_cgroup, slurm_job=job)
        elif found := _ADAPTER.search(text):
            adapter = found["name"] or found["bus"]
            self._add(AdapterFailed, number, found, None, adapter=adapter, link_only=bool(found["link"]))
        return found is not None

    def _add(
        self, kind: type[HardwareEvent], number: int, found: re.Match[str], pid: int | None, **fields: Any
    ) -> None:
        lead, address = found.string[: found.start()], found.groupdict().get("bus")
        host = kernel_stamps.host_in(lead)
        bus = bus_number(address) if address else self._named_bus if kind is XidLogged else None
        event = kind(
            process=kernel_stamps.relayed(lead)[0] if host is None else "",
            at=number,
            file=self._file,
            line=number,
            text=quoted(found.string[found.start() :]),
            host=host,
            pid=pid,
            bus=bus,
            uuid=self._uuids.get((host, bus)),
            when=kernel_stamps.time_in(lead),
            **fields,
        )
        self._keep((kind, event.process, host, bus, pid, *fields.values()), event)

    def _keep(self, key: object, event: HardwareEvent) -> None:
        """Of a burst only the first line is kept, so an error that has long been repeating keeps its true age."""
        before, self._latest[key] = self._latest.get(key), event
        if before is not None and _is_same_burst(before, event):
            return
        self._kept[key] = self._kept.pop(key, deque(maxlen=_LAST))
        self._kept[key].append(event)
        if len(self._kept) > _MOST_KINDS:
            oldest = next(iter(self._kept))
            del self._kept[oldest], self._latest[oldest]


@lru_cache(maxsize=4096)
def _heeds(form: bytes) -> bool:
    text = form.decode().rstrip()
    return bool(kernel_stamps.START.match(text) or _MARKS.search(text)) or nvidia_smi.heeds(text)


def _is_same_burst(before: HardwareEvent, event: HardwareEvent) -> bool:
    if before.when is None or event.when is None:
        return before.when is event.when
    apart = event.when.replace(tzinfo=None) - before.when.replace(tzinfo=None)
    return abs(apart.total_seconds()) <= _SAME_BURST_S
