"""Refuses a model that does not fit, before the kernel kills a rank or the machine starts to thrash."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from . import dispatch, placement, unsupported

GIB = 1 << 30
CHECK_EVERY_BYTES = 32 << 20
RESERVE_BYTES = 512 << 20
BEYOND_ANY_GPU_BYTES = 1024 * GIB
MOST_RANKS_AT_ONCE = 8
SHAPED = "empty empty_strided zeros ones full rand randn".split()
COPYING = "empty_like zeros_like ones_like full_like rand_like randn_like clone _to_copy".split()
ELEMENTS: dict[str, Callable[[Any], int]] = {  # of the result, from the arguments
    **dict.fromkeys(SHAPED, lambda args: math.prod(args[0])),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), lambda args: math.prod(args[1])),
    **dict.fromkeys(COPYING, lambda args: args[0].numel()),
    **dict.fromkeys(("mm", "bmm"), lambda args: math.prod(args[0].shape[:-1] + args[1].shape[-1:])),
    **dict.fromkeys(("addmm", "baddbmm"), lambda args: math.prod(args[1].shape[:-1] + args[2].shape[-1:])),
}
CGROUP_FILES = (  # the limit, the use, and the statistic of the page cache that can be dropped
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)
_unchecked_bytes = 0


def install() -> None:
    dispatch.adapters.append(_choose)
    torch.nn.modules.module.register_module_parameter_registration_hook(_before_initialisation)


def _choose(op: Any) -> Any:
    elements = ELEMENTS.get(op._schema.name.removeprefix("aten::"))
    if elements is None:
        return None

    def adapt(run: Callable[..., Any], args: Any, kwargs: Any, index: int) -> Callable[..., Any]:
        dtype = kwargs.get("dtype") or getattr(args[0], "dtype", torch.float32)
        size = elements(args) * dtype.itemsize
        if size >= BEYOND_ANY_GPU_BYTES:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / GIB:.2f} GiB.")
        _claim(size)
        return run

    return adapt


def _before_initialisation(module: Any, name: str, parameter: Any) -> None:
    """Most models are built on the host. A new parameter takes no memory until it is filled, which comes next."""
    is_new = type(parameter) is torch.nn.Parameter and module._parameters.get(name) is None
    if is_new and not parameter.is_meta and not parameter.is_sparse and placement.gpu_of(parameter) is None:
        _claim(parameter.nbytes)


def _claim(size: int) -> None:
    global _unchecked_bytes
    _unchecked_bytes += size
    if _unchecked_bytes < CHECK_EVERY_BYTES:
        return
    _unchecked_bytes = 0
    ranks = min(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), MOST_RANKS_AT_ONCE)  # the others are about to ask too
    free = available_bytes()
    if size * ranks > free - RESERVE_BYTES:
        figures = f"a rank asked for {size / GIB:.2f} GiB with {free / GIB:.2f} GiB free"
        unsupported.refuse(unsupported.TOO_BIG, f"{unsupported.SHRINK}; {figures}")


def available_bytes() -> float:
    """Within the container's limit, if there is one. Infinite where the system does not say."""
    limits = [math.inf]
    with contextlib.suppress(OSError, KeyError):
        limits.append(_figures("/proc/meminfo")["MemAvailable:"] << 10)
    for limit, use, statistics, cache in CGROUP_FILES:
        with contextlib.suppress(OSError, KeyError, ValueError):  # no limit reads `max`
            limits.append(_number(limit) - _number(use) + _figures(f"/sys/fs/cgroup/{statistics}")[cache])
    return min(limits)


def _number(name: str) -> int:
    with open(f"/sys/fs/cgroup/{name}") as file:
        return int(file.read())


def _figures(path: str) -> dict[str, int]:
    with open(path) as file:
        return {words[0]: int(words[1]) for words in map(str.split, file)}
