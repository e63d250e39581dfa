"""What the dispatch mode cannot see when a tensor is made: an index as a device, data from Python, and the host."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils._device

from . import dispatch, patches, placement, scheduler, streams
from .placement import CPU, Device, gpu_of, index_of

_FROM_DATA = ("tensor", "as_tensor", "asarray", "scalar_tensor")
_MORE = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal".split()
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided")


class _DefaultType:
    device: str | None = None  # unlike the default device, that of `set_default_tensor_type` holds for all threads


def _default_device() -> Any:
    """That of `torch.set_default_device`, of `with torch.device(...)`, or of the default type."""
    modes = torch.overrides._get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ()
    devices = (each.device for each in reversed(modes) if isinstance(each, torch.utils._device.DeviceContext))
    return next(devices, None if scheduler.is_inside_kernel() else _DefaultType.device)


def _make(original: Any, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    is_new = not (args and isinstance(args[0], torch.Tensor)) and "out" not in kwargs
    gpu = index_of(_default_device() if device is None and is_new else device)
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if gpu is not None:
        return original(*args, **{**kwargs, "device": Device("cuda", gpu)})
    if device is None:
        made = original(*args, **kwargs)
        return _on_host(made) if is_new else made
    with dispatch.results_on(dispatch.HOST):
        return _on_host(original(*args, **kwargs))


def _on_host(tensor: Any) -> Any:
    if type(tensor) is torch.Tensor and gpu_of(tensor) is None and not scheduler.is_inside_kernel():
        placement.place(tensor, None)
    return tensor


def _from_data(original: Any, *args: Any, **kwargs: Any) -> Any:
    data = args[-1] if original.__name__ == "new_tensor" else args[0] if args else kwargs.get("data")
    device = kwargs.pop("device", None)
    if device is None:
        device = args[0].device if original.__name__ == "new_tensor" else _default_device()
    kwargs.pop("pin_memory", None)
    if isinstance(data, torch.Tensor):
        if original.__name__ in ("as_tensor", "asarray"):
            return original(data if device is None else data.to(device), *args[1:], **kwargs, **_as_it_is(data))
        streams.stop_to_read(data)
        device = data.device if device is None else device
    else:
        for each in placement.tensors_in([data]):
            streams.stop_to_read(each)
    if index_of(device) is None:
        with dispatch.results_on(dispatch.HOST):
            return _on_host(original(*args, **kwargs, device=device))
    needs_gradient = kwargs.pop("requires_grad", False)
    with dispatch.results_on(dispatch.HOST):
        on_host = original(*args, **kwargs, device=CPU)
    return on_host.to(device, non_blocking=original.__name__ == "scalar_tensor").requires_grad_(bool(needs_gradient))


def _as_it_is(tensor: Any) -> dict[str, Any]:
    """Keeps a default device from being filled in."""
    return {"device": CPU} if index_of(_default_device()) is not None and not tensor.is_meta else {}


def _new(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    gpu = gpu_of(tensor)
    if gpu is None:
        return original(tensor, *args, **kwargs)
    kwargs.pop("device", None)
    return placement.place(original(tensor, *args, **kwargs), gpu)


def _one_hot(original: Any, tensor: Any, num_classes: int = -1) -> Any:
    """On the CPU torch reads the values to check them, which would pass for a wait of the host."""
    if num_classes < 0 or gpu_of(tensor) is None or tensor.dtype != torch.long:
        return original(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def _set_default_tensor_type(original: Any, kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    _DefaultType.device = "cuda" if ".cuda." in name else None
    original(name.replace(".cuda.", "."))


class _DeviceType(type):
    """Passes for `torch.device`, which on a CPU build takes no index alone and cannot be subclassed."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return Device("cuda", args[0]) if args and type(args[0]) is int else Device(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Device)

    def __subclasscheck__(cls, other: type) -> bool:
        return other is cls or other is Device

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Device

    def __hash__(cls) -> int:
        return hash(Device)

    def __getattr__(cls, name: str) -> Any:
        return getattr(Device, name)


def install() -> None:
    # Asking for them now also fills torch's cache with the originals, which `with torch.device(...)` is handed.
    constructors = {each.__name__ for each in torch.utils._device._device_constructors()}
    for name in constructors.union(_MORE, _FROM_DATA):
        patches.around(torch, name)(_from_data if name in _FROM_DATA else _make)
    for name in _METHODS:
        patches.around(torch.Tensor, name)(_make)
    patches.around(torch.Tensor, "new_tensor")(_from_data)
    patches.around(torch.Tensor, "new")(_new)
    patches.around(torch.nn.functional, "one_hot")(_one_hot)
    patches.around(torch, "set_default_tensor_type")(_set_default_tensor_type)
    if not torch._C._has_cuda:
        torch.device = _DeviceType("device", (), {"__module__": "torch"})
