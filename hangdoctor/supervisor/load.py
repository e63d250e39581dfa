"""How much of the CPU time that the ranks want they get. A rehearsal may run hundreds of them on two cores."""

from __future__ import annotations

import time
from collections.abc import Iterable

import psutil

from hangdoctor.supervisor import procfs

PERIOD_S = 1.0
BUSY_CORES = 0.2


class Load:
    """From the scheduler's counters for each rank's main thread. Where there are none, the ranks count as idle."""

    def __init__(self) -> None:
        self.share = 1.0  # of the speed that the ranks would have with a core each
        self.is_busy = False
        self._counted: dict[int, tuple[int, int]] = {}
        self._at_s = time.monotonic()

    def update(self, ranks: Iterable[psutil.Process]) -> None:
        now_s = time.monotonic()
        if now_s - self._at_s < PERIOD_S:
            return
        passed_ns, self._at_s = (now_s - self._at_s) * 1e9, now_s
        earlier, self._counted = self._counted, {rank.pid: _counters(rank.pid) for rank in ranks}
        ran_ns, queued_ns = (
            sum(max(0, now[kind] - earlier.get(pid, now)[kind]) for pid, now in self._counted.items())
            for kind in (0, 1)
        )
        self.share = (passed_ns + ran_ns) / (passed_ns + ran_ns + queued_ns)
        self.is_busy = ran_ns + queued_ns > BUSY_CORES * passed_ns


def _counters(pid: int) -> tuple[int, int]:
    """Nanoseconds on a core, and in the queue for one."""
    ran, queued, *_ = [*procfs.read(pid, "schedstat").split(), "0", "0"]
    return int(ran), int(queued)
