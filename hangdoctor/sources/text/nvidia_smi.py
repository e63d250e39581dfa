"""`nvidia-smi -q`, whole or with `-d`, of one node or of several through pdsh. Indentation is not relied on."""

from __future__ import annotations

import re
from dataclasses import replace

from hangdoctor.model.hardware_events import GpuQueried, GpuSign, bus_number
from hangdoctor.sources.text import kernel_stamps

CUES = ("the device handle for GPU",)
OPENINGS = ("=NVSMI LOG=", "Attached GPUs", "MultiGPU Board", "DRAM Uncorrectable", "Double Bit ECC")

_MOST_GPUS = 50_000
_MOST_PIDS = 64
_LONGEST_BLOCK = 1000  # lines of one GPU
_BUS = r"([0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d)"
_GPU = re.compile(rf"GPU {_BUS}$")
_LOST = re.compile(rf"Unable to determine the device handle for GPU ?(?:\d{{1,2}}: )?{_BUS}: ")
_SECTIONS = ("Volatile", "Aggregate", "Retired Pages", "Remapped Rows", "Temperature")
_COUNTERS = {"Volatile": GpuSign.UNCORRECTABLE, "Aggregate": GpuSign.ONCE_UNCORRECTABLE}
_FLAGS = {
    "Remapping Failure Occurred": GpuSign.REMAP_FAILED,
    "Reset Required": GpuSign.RESET_DUE,
    "Pending Page Blacklist": GpuSign.RESET_DUE,
}
_WORST_FIRST = [*GpuSign, None]


class _GpuBlock:
    def __init__(self, gpu: GpuQueried) -> None:
        self.gpu = gpu
        self.lines = 0
        self._section = ""
        self._double_bit = False  # before Ampere, the counters stand under `Single Bit` and `Double Bit`

    def feed(self, number: int, name: str, value: str) -> None:
        self.lines += 1
        if name in _SECTIONS:
            self._section, self._double_bit = name, False
        elif name in ("Single Bit", "Double Bit"):
            self._double_bit = name == "Double Bit"
        elif name == "GPU UUID" and value.startswith("GPU-"):
            self.gpu = replace(self.gpu, uuid=value.removeprefix("GPU-"))
        elif name == "Process ID" and re.fullmatch(r"[0-9]{1,9}", value) and len(self.gpu.pids) < _MOST_PIDS:
            self.gpu = replace(self.gpu, pids=(*self.gpu.pids, int(value)))
        elif _WORST_FIRST.index(sign := self._sign(name, value)) < _WORST_FIRST.index(self.gpu.sign):
            self.gpu = replace(self.gpu, sign=sign, line=number, text=f"{name} : {value}"[:100])

    def _sign(self, name: str, value: str) -> GpuSign | None:
        if value == "Yes":
            return GpuSign.RESET_DUE if (self._section, name) == ("Remapped Rows", "Pending") else _FLAGS.get(name)
        if name == "GPU Recovery Action" and value.endswith(("Reset", "Reboot")):
            return GpuSign.RESET_DUE
        uncorrectable = self._double_bit or "RAM Uncorrectable" in name
        return _COUNTERS.get(self._section) if uncorrectable and value.isdigit() and value.strip("0") else None


def heeds(text: str) -> bool:
    """Whether the line can matter while no GPU's block is open."""
    body = " ".join(kernel_stamps.relayed(text)[2].split()) if "GPU" in text else ""
    return bool(_GPU.match(body) or _LOST.match(body)) or body.startswith("Attached GPUs")


class GpuQueries:
    """Only looks at the lines: none of them can pass for a job's message."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._blocks: list[_GpuBlock] = []
        self._open: dict[str, _GpuBlock] = {}  # by prefix
        self._attached: dict[str, int] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def feed(self, number: int, text: str) -> None:
        if not (self._open or "GPU" in text) or len(self._blocks) >= _MOST_GPUS:
            return
        prefix, host, body = kernel_stamps.relayed(text)
        body = " ".join(body.split())
        name, _, value = body.partition(" : ")
        if found := _GPU.match(body) or _LOST.match(body):
            gpu = GpuQueried(
                process=prefix if host is None else "",
                at=number,
                file=self._file,
                line=number,
                text=body[:100],
                host=host,
                bus=bus_number(found[1]),
                sign=GpuSign.LOST if found.re is _LOST else None,
                attached=self._attached.get(prefix),
            )
            self._open[prefix] = _GpuBlock(gpu)
            self._blocks.append(self._open[prefix])
        elif name == "Attached GPUs" and re.fullmatch(r"[0-9]{1,3}", value) and len(self._attached) < _MOST_GPUS:
            self._attached[prefix] = int(value)
        elif block := self._open.get(prefix):
            block.feed(number, name, value)
            if block.lines > _LONGEST_BLOCK:
                del self._open[prefix]

    def finish(self) -> list[GpuQueried]:
        return [block.gpu for block in self._blocks]
