"""Asks NVML about one GPU. A query that fails leaves its value unknown, unless it says that the GPU has failed."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

from hangdoctor.supervisor.health.onsets import Onsets

XID_WAIT_MS = 60_000
AFTER_AN_ERROR_S = 0.5  # a wait that fails does so at once, and may do so for ever
MOST_XIDS = 32
_FAILURES = {pynvml.NVML_ERROR_GPU_IS_LOST: "lost", pynvml.NVML_ERROR_RESET_REQUIRED: "reset"}
# The last bit is also set with either other. The remaining ones, such as the power cap, are those of healthy GPUs.
_SLOWDOWNS = {0x40: "heat", 0x80: "power", 0x8: "hardware"}
# Old drivers and bindings lack the first, and the second is to go with CUDA 14.
_ASK_FOR_SLOWDOWNS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")


class NoNvml(Exception):
    """The library or the driver is missing, or they do not match."""


@functools.cache
def _start_nvml() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoNvml from error


class GpuWatch:
    """`look` enters the driver. `reading` never does, and any thread may call it."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._handle: object | None = None
        self._bus: str | None = None
        self._failure: str | None = None
        self._first_ecc_count: int | None = None
        self._ecc_errors = 0
        self._xids: dict[int, Onsets] = {}  # by code
        self._momentary: dict[str, Any] = {}  # empty while a look is under way

    def look(self) -> None:
        """The first one sets what later ones are compared with."""
        self._momentary = {}
        if self._handle is None and not self._open():
            return
        kinds = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if (count := self._query(pynvml.nvmlDeviceGetTotalEccErrors, *kinds)) is not None:
            self._first_ecc_count = count if self._first_ecc_count is None else min(count, self._first_ecc_count)
            self._ecc_errors = count - self._first_ecc_count
        answers = (self._query(getattr(pynvml, name)) for name in _ASK_FOR_SLOWDOWNS if hasattr(pynvml, name))
        reasons = next((each for each in answers if each is not None), 0)
        use = self._query(pynvml.nvmlDeviceGetUtilizationRates)
        slowdown = next((name for bit, name in _SLOWDOWNS.items() if reasons & bit), None)
        self._momentary = {"slowdown": slowdown, "use_percent": use.gpu if use else None}

    def reading(self) -> dict[str, Any]:
        xids = [(code, time_ns) for code, onsets in self._xids.copy().items() for time_ns in onsets.times_ns]
        lasting = {"failure": self._failure, "xids": xids, "ecc_errors": self._ecc_errors}
        return {"uuid": self._uuid, "bus": self._bus, **lasting, **self._momentary}

    def _open(self) -> bool:
        _start_nvml()
        try:
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self._uuid.removeprefix('GPU-')}".encode())
        except pynvml.NVMLError:  # here "lost" is said if any GPU of the host is, so it names none
            return False
        if pci := self._query(pynvml.nvmlDeviceGetPciInfo):
            self._bus = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        with contextlib.suppress(pynvml.NVMLError):
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, events)
            threading.Thread(target=self._listen, args=(events,), daemon=True).start()
        return True

    def _query(self, function: Callable[..., Any], *arguments: int) -> Any:
        try:
            return function(self._handle, *arguments)
        except pynvml.NVMLError as error:
            self._failure = _FAILURES.get(error.value, self._failure)
            return None

    def _listen(self, events: object) -> None:
        while True:
            try:
                code = pynvml.nvmlEventSetWait(events, XID_WAIT_MS).eventData
            except pynvml.NVMLError:  # also when the time is up
                time.sleep(AFTER_AN_ERROR_S)
                continue
            if code in self._xids or len(self._xids) < MOST_XIDS:
                self._xids[code] = self._xids.get(code, Onsets()).with_error(time.time_ns())
