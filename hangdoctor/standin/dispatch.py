"""The dispatch mode through which every operator passes, also in backward and below DTensor.

It runs an operator on GPU tensors on the CPU, in the order of its stream, and places the results on that GPU.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import deferral, operators, patches, placement, streams
from .placement import CPU, gpu_of, tensors_in

Run = Callable[..., Any]
# Called on the host when an operator on GPU tensors is issued, with what would compute it, its arguments and the GPU.
# It returns what computes it instead, at once or later on another thread, and perhaps also in a trial on other values.
Adapter = Callable[[Run, tuple[Any, ...], dict[str, Any], int], Run]
adapters: list[Callable[[Any], Adapter | None]] = []  # each is asked once about each operator; later ones wrap earlier

HOST = -1
_KEYS = torch._C.DispatchKey
_WITHOUT_VALUES = frozenset(
    """_unsafe_view empty_like new_empty new_empty_strided resize_ resize_as_ is_same_size is_pinned sym_size sym_stride
    sym_numel sym_storage_offset unsafe_split unsafe_split_with_sizes resize_storage_bytes_ is_set_to""".split()
)
_MASKS = (torch.bool, torch.uint8)


class OperatorKind(Enum):
    COMPUTES = auto()
    READS = auto()  # its result, or the shape of that, depends on values, so the host waits for them
    COPIES = auto()
    VIEWS = auto()  # it needs no values
    REPOINTS = auto()  # it gives a tensor another's storage, and with that its place
    COMMUNICATES = auto()
    COMPOSES = auto()  # it is made of other operators, which have to pass through here themselves
    DECOMPOSES = auto()  # the same for one of torch's own
    IGNORED = auto()


class _Destination(threading.local):
    gpu: int | None = None  # where the results go, if the job has said so in a way that the operator does not show


_destination = _Destination()


@contextlib.contextmanager
def results_on(gpu: int) -> Iterator[None]:
    """A GPU's index, or HOST."""
    earlier, _destination.gpu = _destination.gpu, gpu
    try:
        yield
    finally:
        _destination.gpu = earlier


@functools.cache
def _kind_of(operator: Any) -> OperatorKind:
    name = operator._schema.name.partition("::")[2]
    if operator.namespace == "c10d" and operators.is_known(operator):
        return OperatorKind.COMMUNICATES
    if name in ("record_stream", "check_for_nan"):
        return OperatorKind.IGNORED
    if name in ("set_", "set_data"):
        return OperatorKind.REPOINTS
    if _is_decomposed(operator):
        return OperatorKind.DECOMPOSES
    if operator.is_view or name in _WITHOUT_VALUES or torch.Tag.inplace_view in operator.tags:
        return OperatorKind.VIEWS
    if operator.namespace not in ("aten", "prims") and _composing_key(operator) is not None:
        return OperatorKind.COMPOSES
    if name in ("copy_", "_foreach_copy_"):
        return OperatorKind.COPIES
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operator.tags)
    return OperatorKind.READS if reads else OperatorKind.COMPUTES


def _is_decomposed(operator: Any) -> bool:
    """autograd takes such an operator apart before it gets here, except under `inference_mode`."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_dispatched = torch._C._dispatch_has_kernel(operator.name())
    return bool(is_dispatched and has_kernel(_KEYS.CompositeImplicitAutograd) and not has_kernel(_KEYS.CPU))


@functools.cache
def _composing_key(operator: Any) -> Any:
    """The key of its kernel, unless that is one in C++ for the CPU, which may read memory by itself."""
    name = operator.name().partition("::")[2]
    for key in (_KEYS.CPU, _KEYS.CUDA):
        if f"{operator.namespace}/{name}/{key.name}" in torch.library._impls:
            return key
    return None if operator.has_kernel_for_dispatch_key(_KEYS.CPU) else _KEYS.CPU


@functools.cache
def _adapters_of(operator: Any) -> tuple[Adapter, ...]:
    return tuple(filter(None, (choose(operator) for choose in adapters)))


class StandInMode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler at the first operator

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(operator, "_schema"):
            return _run_higher_order(operator, args, kwargs)
        subclasses = types and [each for each in types if each.__torch_dispatch__ is not _PLAIN_DISPATCH]
        if subclasses and any(each.__name__ != "FakeTensor" for each in subclasses):
            return NotImplemented  # DTensor and its like unwrap their tensors, and come back with those
        kind = _kind_of(operator)
        if kind is OperatorKind.IGNORED:
            return None
        if kind is OperatorKind.COMMUNICATES and not subclasses:
            return operators.dispatch(operator, args, kwargs)
        if kind is OperatorKind.DECOMPOSES and not subclasses:
            with _active():
                return operator._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)
        source = next((gpu for gpu in map(gpu_of, tensors_in(args)) if gpu is not None), None)
        target = _retarget(kwargs, source) if kwargs or _destination.gpu is not None else source
        if subclasses or kind is OperatorKind.REPOINTS or (source is None and _makes_fakes()):
            return operator._op(*args, **kwargs)
        if kind is OperatorKind.COMPOSES:
            result = _run_parts(operator, args, kwargs)
        elif kind is OperatorKind.VIEWS or (source is None and target is None):
            result = operator._op(*args, **kwargs)
        else:
            result = _run_on_stream(operator, kind, args, kwargs, target if source is None else source)
        if target is not None and kind is not OperatorKind.COPIES:
            for tensor in tensors_in((result,)):
                if not placement.is_on_host(tensor):
                    placement.place(tensor, target)
        return result


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_mode = StandInMode()


def _run_parts(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    earlier, operators.outer_call.arguments = operators.outer_call.arguments, args
    try:
        with _active():
            return operator.redispatch(torch._C.DispatchKeySet(_composing_key(operator)), *args, **kwargs)
    finally:
        operators.outer_call.arguments = earlier


def _makes_fakes() -> bool:
    """DTensor works out shapes on fake tensors, which have no memory to place."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _retarget(kwargs: dict[str, Any], source: int | None) -> int | None:
    """The GPU of the results. torch's C++ takes every tensor to be on the CPU, so its `device="cpu"` says nothing."""
    device = kwargs.get("device")
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if device is not None and device.type == "cuda":
        kwargs["device"] = CPU
        return placement.index_of(device)
    if _destination.gpu == HOST or (device is not None and device.type == "meta"):
        return None
    if _destination.gpu is not None:
        return _destination.gpu
    return gpu_of(kwargs["out"]) if source is None and isinstance(kwargs.get("out"), torch.Tensor) else source


def _run_on_stream(operator: Any, kind: OperatorKind, args: Any, kwargs: dict[str, Any], gpu: Any) -> Any:
    run, placement.current.newest = operator._op, gpu
    for adapt in _adapters_of(operator):
        run = adapt(run, args, kwargs, gpu)
    if not any(gpu_of(each) is not None for each in tensors_in((*args, *kwargs.values()))):
        return run(*args, **kwargs)  # it only fills new memory
    stream = streams.using(args, gpu)
    if kind is OperatorKind.COPIES:
        _place_copy(args[0], gpu, stream)
    elif kind is OperatorKind.READS and _needs_values(operator, args, kwargs):
        streams.stop_host(stream.end)
    if stream.is_free():
        return run(*args, **kwargs)
    return deferral.run_later(stream, run, (args, kwargs), args[0] if kind is OperatorKind.COPIES else None)


def _needs_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if operator._schema.name == "aten::index":
        return any(each is not None and each.dtype in _MASKS for each in args[1])
    return kwargs.get("output_size") is None


def _place_copy(destination: Any, gpu: int, stream: streams.StreamQueue) -> None:
    """Settle where a tensor is that torch's C++ has made and now copies into.

    Its floats are buffers on the GPU, such as DDP's buckets. Its integers are bookkeeping that it reads on the host.
    """
    if isinstance(destination, torch.Tensor) and not hasattr(placement.storage_of(destination), "gpu"):
        if destination.is_floating_point() or destination.is_complex():
            placement.place(destination, gpu)
        else:
            streams.stop_host(stream.end)


def _run_higher_order(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Left to itself it would run its inner operators with this mode off."""
    keys = (_KEYS.BackendSelect, _KEYS.CompositeExplicitAutograd, _KEYS.CUDA, _KEYS.CPU)
    kernel = next((operator.py_kernels[key] for key in keys if key in operator.py_kernels), None)
    if kernel is None:
        return operator(*args, **kwargs)
    with _active():
        return kernel(*args, **kwargs)


@contextlib.contextmanager
def _active() -> Iterator[None]:
    torch._C._push_on_torch_dispatch_stack(_mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def install() -> None:
    torch._C._push_on_torch_dispatch_stack(_mode)
    # A mode that is still on the stack is freed after the interpreter has gone.
    atexit.register(lambda: torch._C._len_torch_dispatch_stack() and torch._C._pop_torch_dispatch_stack(None))

    @patches.around(threading.Thread, "_bootstrap_inner")
    def run_thread(original: Any, thread: threading.Thread) -> None:
        with _active():
            original(thread)
