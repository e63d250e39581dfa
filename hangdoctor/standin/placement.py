"""Which stand-in GPU holds a tensor. It is a plain CPU tensor, whose storage carries the GPU's index."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

GPUS_PER_NODE = 8
Device = torch.device  # the real class; the job gets one that also takes an index alone
CPU = Device("cpu")
PLAIN = (torch.Tensor, torch.nn.Parameter)
_storage_of = torch._C.TensorBase.untyped_storage


class _CurrentDevice(threading.local):
    device = 0  # as on CUDA, each new thread starts on the first GPU
    newest = 0  # the one on which its newest operator ran


current = _CurrentDevice()


def _visible() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index in range(int(os.environ.get("LOCAL_WORLD_SIZE") or GPUS_PER_NODE))]
    return [name.strip() for name in listed.partition("-1,")[0].split(",") if name.strip() not in ("", "-1")]


def gpu_count() -> int:
    """Those that `CUDA_VISIBLE_DEVICES` lists, or else one for each rank of the node."""
    return len(_visible())


def uuid_of(index: int) -> str:
    """Equal for two ranks exactly if they would share a GPU."""
    return f"stand-in-{os.environ.get('GROUP_RANK', '0')}-{_visible()[index]}"


def index_of(device: Any) -> int | None:
    """The GPU that a `device` argument names, or None."""
    if isinstance(device, int):
        return device
    if isinstance(device, str):
        device = Device(device)
    if isinstance(device, Device) and device.type == "cuda":
        return current.device if device.index is None else int(device.index)
    return None


def storage_of(tensor: Any) -> Any:
    """That of its local shard, for DTensor and its like. None where it has none."""
    try:
        if type(tensor) in PLAIN:
            return _storage_of(tensor) if not tensor.is_sparse else _storage_of(tensor._values())
        with torch._C.DisableTorchFunction():
            while type(tensor) not in PLAIN and hasattr(tensor, "__tensor_flatten__"):
                tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
            return _storage_of(tensor)
    except (RuntimeError, AttributeError, IndexError):
        return None


def gpu_of(tensor: Any) -> int | None:
    return getattr(storage_of(tensor), "gpu", None)


def place(tensor: Any, index: int | None) -> Any:
    """Says that the tensor, and every view of it, is on that GPU. None says that it certainly is on the host."""
    storage = storage_of(tensor)
    if storage is not None:
        storage.gpu = index
    return tensor


def is_on_host(tensor: Any) -> bool:
    """False also for a tensor of which we were not told, as torch's C++ makes them for any device."""
    return getattr(storage_of(tensor), "gpu", 0) is None


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
            yield from tensors_in(value)
