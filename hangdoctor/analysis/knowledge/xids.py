"""What each Xid of NVIDIA's driver is put down to, and which CUDA errors a failed GPU gives to a process.

The classes follow the possible causes and the immediate action in NVIDIA's Xid catalogue. Where it also lists the
application as a cause, the Xid is the application's here.
"""

from __future__ import annotations

import re
from enum import Enum, auto

from hangdoctor.model.hardware_events import XidLogged


class XidClass(Enum):
    HARDWARE = auto()
    LINK = auto()  # hardware too, but either end of the link may report it
    FIRMWARE = auto()  # the GPU needs a reset, and the driver may be at fault
    CONTAINED = auto()  # it ends one process, and the GPU carries on
    APPLICATION = auto()
    HARMLESS = auto()
    UNKNOWN = auto()


_XIDS = {
    8: (XidClass.APPLICATION, "the GPU stopped processing"),
    11: (XidClass.APPLICATION, "an invalid command stream"),
    13: (XidClass.APPLICATION, "an exception in a kernel"),
    25: (XidClass.APPLICATION, "an invalid command stream"),
    31: (XidClass.APPLICATION, "a page fault"),
    32: (XidClass.APPLICATION, "an invalid command stream"),
    43: (XidClass.APPLICATION, "a process was stopped for its own fault"),
    45: (XidClass.APPLICATION, "clean-up after a kill or an earlier error"),
    46: (XidClass.FIRMWARE, "the GPU stopped processing"),
    48: (XidClass.HARDWARE, "a double-bit ECC error"),
    62: (XidClass.FIRMWARE, "a micro-controller halted"),
    63: (XidClass.HARMLESS, "memory was marked for remapping"),
    64: (XidClass.HARDWARE, "bad memory could not be remapped"),
    69: (XidClass.APPLICATION, "an invalid command"),
    74: (XidClass.LINK, "an NVLink error"),
    79: (XidClass.HARDWARE, "the GPU fell off the bus"),
    92: (XidClass.HARMLESS, "many corrected ECC errors"),
    94: (XidClass.CONTAINED, "a contained memory error"),
    95: (XidClass.HARDWARE, "an uncontained memory error"),
    109: (XidClass.APPLICATION, "a context switch timed out"),
    110: (XidClass.FIRMWARE, "a security fault"),
    119: (XidClass.FIRMWARE, "the GSP firmware did not answer"),
    120: (XidClass.FIRMWARE, "an error of the GSP firmware"),
    121: (XidClass.HARMLESS, "a corrected error on the link to the CPU"),
    137: (XidClass.APPLICATION, "an illegal access to a peer's memory"),
    140: (XidClass.HARDWARE, "an unrecovered ECC error"),
    143: (XidClass.FIRMWARE, "the GPU failed to start"),
    154: (XidClass.HARMLESS, "the recovery that another Xid calls for"),
    158: (XidClass.FIRMWARE, "a fatal timeout"),
}
_NVLINK_5 = range(144, 151)

_OF_A_FAILED_GPU = re.compile(
    r"uncorrectable (?:ECC|NVLink)|ECC_UNCORRECTABLE|fallen off the bus|GPU is lost|unspecified launch failure"
    r"|(?:CUDA error: |Cuda failure (?:999 )?')unknown error|launch timed out|busy or unavailable|peer GPU memory"
)
_OF_CUDA = re.compile(r"CUDA error|[Cc]uda (?:failure|error)|CUBLAS_STATUS|CUDNN_STATUS|cuDNN error")
_OF_THE_PROGRAM = re.compile(r"out of memory|device-side assert|invalid device ordinal")


def meaning(xid: XidLogged) -> tuple[XidClass, str]:
    if xid.of_switch or xid.code in _NVLINK_5:
        part = "NVSwitch" if xid.of_switch else "NVLink"
        return (XidClass.LINK, f"a fatal {part} error") if xid.fatal else (XidClass.HARMLESS, f"an {part} event")
    return meaning_of(xid.code)


def meaning_of(code: int) -> tuple[XidClass, str]:
    """From the number alone, as NVML gives it. That does not say whether an NVLink event is fatal."""
    return _XIDS.get(code, (XidClass.UNKNOWN, "an NVLink event" if code in _NVLINK_5 else ""))


def points_at_hardware(message: str) -> bool:
    """Whether a process's error is one that failed GPUs and links usually give, to their own process or to peers."""
    return bool(_OF_A_FAILED_GPU.search(message))


def points_at_own_gpu(message: str) -> bool:
    """The same, without the errors that reach every process on the failed GPU's NVLinks."""
    return points_at_hardware(message) and "peer GPU" not in message and "NVLink" not in message


def may_be_of_hardware(message: str) -> bool:
    """Whether a failed GPU can give it at all, as it can an illegal memory access."""
    return points_at_hardware(message) or bool(_OF_CUDA.search(message) and not _OF_THE_PROGRAM.search(message))


def is_of_memory(message: str) -> bool:
    return "uncorrectable ECC" in message or "ECC_UNCORRECTABLE" in message
