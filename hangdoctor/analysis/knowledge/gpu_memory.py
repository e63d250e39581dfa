"""Reads from torch's out-of-memory message how much of the GPU belongs to other processes."""

from __future__ import annotations

import re

_SIZE = r"(\d{1,9}(?:\.\d{1,3})?) (bytes|KiB|MiB|GiB)"
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1.0}
_TELLING_SHARE = 0.25  # of the GPU; a few other contexts take less
_OWN_OVERHEAD_GIB = 4.0  # what a process may hold outside torch's allocator: its context, NCCL's buffers


def held_by_others(message: str) -> tuple[float, float] | None:
    """GiB that other processes hold, and the GPU's total. None unless that is a large part of it."""
    total = _sizes(rf"total capaci?ty of {_SIZE}", message) or _sizes(rf"{_SIZE} total capacity", message)
    free = _sizes(rf"{_SIZE} (?:is )?free", message)
    own = _own_gib(message)
    if not total or not free or own is None:
        return None
    others = total[0] - free[0] - own
    return (others, total[0]) if others > _TELLING_SHARE * total[0] else None


def holders(message: str) -> list[int]:
    """The pids of the other processes that hold a large part of the GPU. Empty where the own one may be among them."""
    shared = held_by_others(message) if "this process has" in message else None
    listed = re.findall(rf"Process (\d{{1,9}}) has {_SIZE}", message) if shared else []
    return [int(pid) for pid, amount, unit in listed if float(amount) * _GIB[unit] > _OWN_OVERHEAD_GIB]


def _own_gib(message: str) -> float | None:
    reserved = _sizes(rf"{_SIZE} (?:is allocated by|is reserved by|reserved in total by) PyTorch", message)
    stated = _sizes(rf"this process has {_SIZE}", message)
    if stated and stated[0] >= sum(reserved):  # some drivers report 0 bytes
        return stated[0]
    if not reserved:
        return None
    # In a container the driver knows the process by another pid, so it is listed among the others.
    listed = [size for size in _sizes(rf"Process \d+ has {_SIZE}", message) if size >= sum(reserved)]
    return min(listed, default=sum(reserved) + _OWN_OVERHEAD_GIB)


def _sizes(regex: str, message: str) -> list[float]:
    return [float(amount) * _GIB[unit] for amount, unit in re.findall(regex, message)]
