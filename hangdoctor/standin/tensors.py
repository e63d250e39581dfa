"""Makes a tensor say which GPU it is on, and moves it between the host and the GPUs."""

from __future__ import annotations

from typing import Any

import torch

from . import dispatch, patches, placement, scheduler, streams
from .patches import constant
from .placement import CPU, Device, gpu_of, index_of

Tensor, Base = torch.Tensor, torch._C.TensorBase
_SCALAR_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()


def _device(tensor: Any) -> Any:
    if type(tensor) not in placement.PLAIN and hasattr(type(tensor), "local_shards"):
        # A ShardedTensor knows torch's getter by its identity, and would not know ours.
        shards = (shard.tensor.device for shard in tensor.local_shards())
        return next(shards, Device("cuda", placement.current.device))
    gpu = gpu_of(tensor)
    return Base.device.__get__(tensor) if gpu is None else Device("cuda", gpu)


def _parse_to(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A CPU build takes no index as a device, and to torch's C++ every tensor is on the CPU."""
    other = args[0] if args else kwargs.get("tensor")
    if isinstance(other, Tensor):
        kwargs.pop("tensor", None)
        args = (other.device, other.dtype, *args[1:])
    elif type(other) is int:
        args = (Device("cuda", other), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = Device("cuda", kwargs["device"])
    return original(*args, **kwargs)


def to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    copy = kwargs.pop("copy", False)
    if len(args) == 4 or (len(args) == 3 and isinstance(args[0], (torch.dtype, Tensor))):
        args, copy = args[:-1], args[-1]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype or tensor.dtype, **({"memory_format": layout} if layout else {})}
    here, there = gpu_of(tensor), index_of(device)
    if device is None or (here is not None and here == there):
        return Base.to(tensor, copy=copy, **options)
    if device.type == "meta" or (here is None and there is None) or type(tensor).__name__ == "FakeTensor":
        return Base.to(tensor, device if there is None else CPU, copy=copy, **options)
    torch.cuda.init()
    if there is not None and not 0 <= there < placement.gpu_count():
        torch.cuda.set_device(there)  # raises as CUDA does
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Move.apply(tensor, there, options, non_blocking)
    return _moved(tensor, there, options, non_blocking)


def _moved(tensor: Any, there: int | None, options: dict[str, Any], non_blocking: bool) -> Any:
    _order_copy(tensor, gpu_of(tensor), there, non_blocking)
    with dispatch.results_on(dispatch.HOST if there is None else there):
        result = Base.to(tensor, CPU, copy=True, **options)
    _after_copy(gpu_of(tensor), there)
    return placement.place(result, there)


def _order_copy(source: Any, here: int | None, there: int | None, non_blocking: bool) -> None:
    """A blocking copy to or from the host waits for the GPU's current stream."""
    if here is not None and there is not None:
        streams.current(here).wait_for(streams.current(there).end)
    elif not non_blocking and not scheduler.is_inside_kernel():
        streams.stop_host(streams.using([source], there if here is None else here).end)  # type: ignore[arg-type]


def _after_copy(here: int | None, there: int | None) -> None:
    if here is not None and there is not None:
        streams.current(there).wait_for(streams.current(here).end)


class _Move(torch.autograd.Function):  # type: ignore[misc]
    """autograd would not move the gradient back, as it sees only the CPU."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Any, there: int | None, options: dict[str, Any], non_blocking: bool) -> Any:
        return _moved(tensor, there, options, non_blocking)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:  # `torch.func` needs it apart
        context.origin = inputs[0].device, inputs[0].dtype

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        return gradient.to(*context.origin), None, None, None


def _before_writing(destination: Any, source: Any, non_blocking: bool) -> None:
    if not isinstance(source, Tensor) or (here := gpu_of(source)) == (there := gpu_of(destination)):
        return
    if scheduler.is_inside_kernel():
        return
    if there is None:
        placement.place(destination, None)
    if not destination.is_meta and (here is not None or source.dim()):  # a number goes with the kernel's launch
        _order_copy(source, here, there, non_blocking)


def _copy(destination: Any, other: Any, non_blocking: bool = False) -> Any:
    _before_writing(destination, other, non_blocking)
    return Base.copy_(destination, other, non_blocking)


def _set_item(destination: Any, index: Any, value: Any) -> None:
    _before_writing(destination, value, False)
    Base.__setitem__(destination, index, value)


def _read(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    streams.stop_to_read(tensor)
    return original(tensor, *args, **kwargs)


def _type(original: Any, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return original(tensor).replace("torch.", "torch.cuda." if tensor.is_cuda else "torch.")
    if isinstance(dtype, torch.dtype):
        return original(tensor, dtype, *args, **kwargs)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    converted = original(tensor, name.replace(".cuda.", "."), *args, **kwargs)
    return converted.to(CPU if ".cuda." not in name else tensor.device if tensor.is_cuda else "cuda")


class _CudaTensorType(type):
    """`torch.cuda.FloatTensor` and its like."""

    on_host: Any

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return cls.on_host(*args).cuda(device, non_blocking=not args or isinstance(args[0], (int, torch.Size)))

    def __instancecheck__(cls, tensor: Any) -> bool:
        return isinstance(tensor, cls.on_host) and bool(tensor.is_cuda)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **options)


def _wrapper_subclass(original: Any, *args: Any, **kwargs: Any) -> Any:
    gpu = index_of(kwargs.get("device"))
    made = original(*args, **(kwargs if gpu is None else {**kwargs, "device": CPU}))
    if gpu is not None:
        Base.untyped_storage(made).gpu = gpu  # for one that does not say which tensors it wraps
    return made


def install() -> None:
    Tensor.device = property(_device)
    Tensor.is_cuda = property(lambda tensor: gpu_of(tensor) is not None)
    Tensor.is_cpu = property(lambda tensor: gpu_of(tensor) is None and Base.is_cpu.__get__(tensor))
    Tensor.get_device = torch.get_device = lambda tensor: -1 if (gpu := gpu_of(tensor)) is None else gpu
    Tensor.to, Tensor.cuda, Tensor.copy_, Tensor.__setitem__ = to, _cuda, _copy, _set_item
    Tensor.cpu = lambda tensor, **options: to(tensor, CPU, **options)
    # The parameters of lazy modules know by identity which methods they allow.
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods += [to, _cuda, _copy, Tensor.cpu]
    Tensor.type_as = lambda tensor, other: to(tensor, other)
    Tensor.pin_memory = lambda tensor, device=None: tensor
    Tensor.is_pinned = lambda tensor, device=None: gpu_of(tensor) is None
    Tensor.record_stream = constant(None)
    patches.around(torch._C._nn, "_parse_to")(_parse_to)
    patches.around(Tensor, "type")(_type)
    for name in ("tolist", "numpy", "__repr__"):  # these read memory without an operator
        patches.around(Tensor, name)(_read)
    patches.around(Tensor, "_make_wrapper_subclass")(_wrapper_subclass)
    Tensor._make_wrapper_subclass = staticmethod(Tensor._make_wrapper_subclass)
    for name in (f"{scalar}Tensor" for scalar in _SCALAR_TYPES):
        on_host = getattr(torch, name)
        fields = {"on_host": on_host, "dtype": on_host.dtype, "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, name, _CudaTensorType(name, (), fields))
