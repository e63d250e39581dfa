"""Follows the InfiniBand and RoCE ports in sysfs. Most hosts have some that stay down, so only a change counts."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hangdoctor.supervisor.health.onsets import Onsets

GONE = "GONE"


@dataclass(frozen=True, slots=True)
class _PortState:
    state: str
    times_down: int | None

    @property
    def is_up(self) -> bool:
        return self.state.startswith("ACTIVE")  # ACTIVE_DEFER too


class PortWatch:
    """`look` enters the adapters' driver. `readings` never does, and any thread may call it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._ports: dict[Path, _PortState] | None = None  # those that were up at the first look
        self._devices: dict[Path, list[str]] = {}  # the names under /dev/infiniband of each one's adapter
        self._losses: dict[Path, Onsets] = {}

    def look(self) -> None:
        if self._ports is None:
            found = {folder: _read(folder) for folder in sorted(self._root.glob("*/ports/*"))}
            self._devices = {folder: _devices(folder.parents[1]) for folder in found}
            self._ports = {folder: port for folder, port in found.items() if port and port.is_up}
            return
        for folder, before in self._ports.items():
            if now := _read(folder):
                self._ports[folder] = now
                if _has_lost_link(before, now):
                    self._losses[folder] = self._losses.get(folder, Onsets()).with_error(time.time_ns())

    def readings(self) -> list[dict[str, Any]]:
        """Of the ports that have lost their link, whether or not it is back."""
        ports = self._ports or {}
        return [
            {
                "adapter": folder.parents[1].name,
                "port": folder.name,
                "state": ports[folder].state,
                "lost_ns": losses.times_ns,
                "devices": self._devices[folder],
            }
            for folder, losses in self._losses.copy().items()
        ]


def _devices(adapter: Path) -> list[str]:
    return [each.name for each in adapter.glob("device/infiniband_verbs/uverbs*")]


def _has_lost_link(before: _PortState, now: _PortState) -> bool:
    """The counter shows a link that has come back between two looks. An administrator may reset it."""
    rose = before.times_down is not None and now.times_down is not None and now.times_down > before.times_down
    return before.is_up and (rose or not now.is_up)


def _read(folder: Path) -> _PortState | None:
    try:
        state = (folder / "state").read_text().rpartition(":")[2].strip()  # `4: ACTIVE`
    except FileNotFoundError:
        return _PortState(GONE, None)
    except (OSError, ValueError):
        return None
    try:
        return _PortState(state, int((folder / "counters/link_downed").read_text()))
    except (OSError, ValueError):  # not every driver has it
        return _PortState(state, None)
