"""Weighs what the supervisors have read of the ranks' GPUs and of their hosts' ports.

A sign is a cause only if it stops work by itself and fits the time of the stall. Any other blames nobody.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from hangdoctor.analysis.findings.describe import counted
from hangdoctor.analysis.knowledge import advice, xids
from hangdoctor.analysis.knowledge.xids import XidClass
from hangdoctor.analysis.matching.worlds import Call, Process
from hangdoctor.model.facts import GpuReading, HealthRead
from hangdoctor.model.grouping import group_by
from hangdoctor.model.ranks import named

MINUTE_NS = 60 * 10**9
NEAR_NS = 2 * MINUTE_NS  # how far an error may be from the start of the stall that it causes
SILENT_S = 2.0
IDLE_PERCENT, BUSY_PERCENT = 5, 90  # a GPU that waits in NCCL is busy
MOST_SHOWN = 3
_SLOWDOWNS = {"heat": " for heat", "power": " by its power brake"}


class Weight(IntEnum):
    """A cause stands before what it can bring about: a GPU that is gone breaks its links too."""

    GPU = auto()
    FIRMWARE = auto()
    NVLINK = auto()
    PORT = auto()
    ODDITY = auto()  # no cause


_OF_XIDS = {XidClass.HARDWARE: Weight.GPU, XidClass.FIRMWARE: Weight.FIRMWARE, XidClass.LINK: Weight.NVLINK}


@dataclass(frozen=True, slots=True)
class HealthSign:
    weight: Weight
    text: str
    host: str
    rank: int | None = None  # whose GPU it is


@dataclass(frozen=True, slots=True)
class _RankHealth:
    rank: int
    process: Process
    read: HealthRead
    call: Call | None  # its part in the stalled call

    @property
    def host(self) -> str:
        return self.process.host or "its host"

    def sign(self, weight: Weight, gpu: GpuReading, text: str) -> HealthSign:
        subject = f"GPU {gpu.bus or gpu.uuid} on {self.host}, that of rank {self.rank},"
        return HealthSign(weight, f"{subject} {text}", self.host, self.rank)

    def off_time(self, times_ns: Collection[int]) -> str:
        """How an error's times miss the stall, or "" if one fits. All are by the clock of this rank's host.

        Outside the call, a rank may have worked for any time since its last one, so no error is too late.
        """
        call = self.call or next(iter(self.process.last_calls(1)), None)
        if call is None or not times_ns:
            return ", at an unknown time"
        after_ns = [time_ns - call.entered_ns for time_ns in times_ns]
        nearest_ns = min((each if self.call else min(each, 0) for each in after_ns), key=abs)
        if abs(nearest_ns) <= NEAR_NS:
            return ""
        return f", {abs(nearest_ns) // MINUTE_NS} min {'before' if nearest_ns < 0 else 'into'} the stall"


class HealthReview:
    """Of some ranks. `calls` are those of a collective or message that all have entered, if there is one."""

    def __init__(self, ranks: Mapping[Process, int], calls: Sequence[Call] = ()) -> None:
        by_process = {call.process: call for call in calls}
        self._ranks = [
            _RankHealth(rank, process, process.health, by_process.get(process))
            for process, rank in sorted(ranks.items(), key=lambda pair: pair[1])
            if process.health is not None and process.health.at > process.last_id
        ]
        crosses_hosts = len({call.process.host for call in calls} - {None}) > 1
        signs = [
            *(sign for each in self._ranks for gpu in each.read.gpus for sign in _of_gpu(each, gpu)),
            *_of_ports(self._ranks, crosses_hosts),
            *_of_drivers(self._ranks),
            *_odd_ones([each for each in self._ranks if each.call and each.call.rules.queued]),
        ]
        self.signs = sorted(dict.fromkeys(signs), key=lambda sign: sign.weight)
        weight = self.signs[0].weight if self.signs else Weight.ODDITY
        self.causes = [sign for sign in self.signs if sign.weight is weight and weight is not Weight.ODDITY]

    @property
    def culprits(self) -> set[int]:
        """Either end of a link may report its failure, so that blames no rank."""
        return {each.rank for each in self.causes if each.weight <= Weight.FIRMWARE and each.rank is not None}

    @property
    def help(self) -> str | None:
        if not self.causes:
            return None
        weight, hosts = self.causes[0].weight, sorted({sign.host for sign in self.causes})
        nodes = ", ".join(hosts[:MOST_SHOWN]) + (f" and {len(hosts) - MOST_SHOWN} more" if hosts[MOST_SHOWN:] else "")
        if weight is Weight.NVLINK and len(hosts) > 1:
            return advice.CHECK_NVLINK_FABRIC
        if weight is Weight.PORT and len(hosts) > 1:
            return f"ports of {nodes} lost their links together, so have the switches between them checked"
        by_weight = {Weight.FIRMWARE: advice.RESET_GPU, Weight.PORT: advice.CHECK_ADAPTER}
        return by_weight.get(weight, advice.DRAIN_NODE).format(node=nodes)

    def details(self, skip: int = 0) -> list[str]:
        """The signs after the first `skip`, the weightiest first."""
        signs = self.signs[skip:]
        texts = [f"perhaps unrelated: {each.text}" if each.weight is Weight.ODDITY else each.text for each in signs]
        more = [f"and {counted(len(texts) - MOST_SHOWN, 'more such sign')}"] if texts[MOST_SHOWN:] else []
        return [*texts[:MOST_SHOWN], *more]

    def all_clear(self) -> str | None:
        """Of the ranks about whose GPUs NVML has answered, and shown nothing."""
        odd = {sign.rank for sign in self.signs}
        uses = {each.rank: [gpu.use_percent for gpu in each.read.gpus] for each in self._ranks}
        clear = [rank for rank, own in uses.items() if own and None not in own and rank not in odd]
        gpus = "GPUs" if len(clear) > 1 else "GPU"
        return f"NVML shows nothing wrong with the {gpus} of {named(clear)}" if clear else None


def _of_gpu(health: _RankHealth, gpu: GpuReading) -> Iterator[HealthSign]:
    for code, onsets in group_by(sorted(gpu.xids, key=lambda xid: xid[1]), lambda xid: xid[0]).items():
        xid_class, words = xids.meaning_of(code)
        off_time = health.off_time([time_ns for _, time_ns in onsets])
        xid = f"Xid {code}" + (f" ({words})" if words else "")
        if xid_class in _OF_XIDS and off_time:
            yield health.sign(Weight.ODDITY, gpu, f"reported {xid}{off_time}")
        elif xid_class in _OF_XIDS:
            yield health.sign(_OF_XIDS[xid_class], gpu, f"reports {xid}")
        elif xid_class is not XidClass.HARMLESS and not off_time:
            source = ", which usually comes from a program, not the GPU" if xid_class is XidClass.APPLICATION else ""
            yield health.sign(Weight.ODDITY, gpu, f"reports {xid}{source}")
    if gpu.failure == "lost":
        yield health.sign(Weight.GPU, gpu, "is lost: its driver can no longer reach it")
    elif gpu.failure == "reset":  # nothing dates it, and the neighbours of a failed GPU may need one too
        yield health.sign(Weight.ODDITY, gpu, "needs a reset")
    if gpu.ecc_errors > 0:
        errors = counted(gpu.ecc_errors, "uncorrectable ECC error")
        yield health.sign(Weight.ODDITY, gpu, f"has had {errors} since the job began")


def _of_ports(ranks: Sequence[_RankHealth], crosses_hosts: bool) -> Iterator[HealthSign]:
    """Of the adapters that the ranks hold open, as NCCL does those that it may use. Others serve other jobs."""
    readings = [(each, port) for each in ranks for port in each.read.ports if port.opened]
    by_port = group_by(readings, lambda pair: (pair[0].host, pair[1].adapter, pair[1].port))
    for (host, adapter, number), users in by_port.items():
        port = users[0][1]
        in_time = [each for each, _ in users if not each.off_time(port.lost_ns)]
        is_back = port.state.startswith("ACTIVE")
        lost = f"port {number} of network adapter {adapter} on {host} lost its link"
        now = "has it again" if is_back else f"is now {port.state}"
        if crosses_hosts and any(each.call and each.call.rules.queued for each in in_time):
            yield HealthSign(Weight.PORT, f"{lost}, and {now}", host)
        elif in_time or not is_back:
            off_time = "" if in_time else users[0][0].off_time(port.lost_ns)
            yield HealthSign(Weight.ODDITY, f"{lost}{off_time}, and {now}", host)


def _of_drivers(ranks: Sequence[_RankHealth]) -> Iterator[HealthSign]:
    """One failed GPU can block the calls about all of its host's, so none is named."""
    for host, own in group_by(ranks, lambda each: each.host).items():
        silent_s = max((gpu.silent_s for each in own for gpu in each.read.gpus), default=0)
        if silent_s >= SILENT_S:
            yield HealthSign(Weight.ODDITY, f"NVIDIA's driver on {host} has not answered for {silent_s:.0f} s", host)


def _odd_ones(ranks: Sequence[_RankHealth]) -> Iterator[HealthSign]:
    """Among the GPUs in one call. A rank with several is left out, as its other ones may well be idle."""
    gpus = [(each, each.read.gpus[0]) for each in ranks if len(each.read.gpus) == 1]
    gpus = [(each, gpu) for each, gpu in gpus if gpu.use_percent is not None]

    def few(test: Callable[[GpuReading], bool]) -> list[tuple[_RankHealth, GpuReading]]:
        chosen = [(each, gpu) for each, gpu in gpus if test(gpu)]
        return chosen if 2 * len(chosen) <= len(gpus) else []

    for each, gpu in few(lambda gpu: (gpu.use_percent or 0) < BUSY_PERCENT):
        if (gpu.use_percent or 0) <= IDLE_PERCENT:
            yield each.sign(Weight.ODDITY, gpu, "is idle, while others in this call are busy")
    for each, gpu in few(lambda gpu: gpu.slowdown is not None):
        reason = _SLOWDOWNS.get(gpu.slowdown or "", " by its hardware")
        yield each.sign(Weight.ODDITY, gpu, f"is slowed down{reason}, unlike others in this call")
