"""Every private name of torch that the probe uses, and how it differs between releases."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from types import FrameType
from typing import Any, Callable, Dict, FrozenSet, Iterator, List, Optional, Tuple

C10D = "torch.distributed.distributed_c10d"
REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
BACKWARD_FUNCTIONS = ("_engine_run_backward", "backward")
SYNCHRONIZERS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
LEGACY = "nccl"  # the Flight Recorder of the first ProcessGroupNCCL
BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
# Where compiling begins: module and function. A backward graph is compiled apart from Dynamo.
COMPILERS = (("torch._dynamo.convert_frame", "_compile"), ("torch._inductor.compile_fx", "_compile_fx_inner"))


def torch() -> Any:
    return sys.modules["torch"]


def c10d() -> Any:
    return sys.modules[C10D]


def native() -> Any:
    return torch()._C._distributed_c10d


def version() -> str:
    return str(torch().__version__)


def release() -> Tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version())[:2]))


def build_facts() -> Dict[str, Any]:
    facts = {"torch": version(), "cuda": torch().version.cuda, "hip": getattr(torch().version, "hip", None)}
    if hasattr(torch()._C, "_nccl_version"):
        nccl = torch().cuda.nccl.version()
        facts["nccl"] = ".".join(map(str, nccl)) if isinstance(nccl, tuple) else str(nccl)
    return facts


def has_dispatcher_hook() -> bool:
    return hasattr(getattr(torch()._C, "_DispatchOperatorHandle", None), "redispatch_boxed")


def operators(namespace: str) -> Iterator[Tuple[str, Any]]:
    for full_name in torch()._C._dispatch_get_all_op_names():
        if full_name.startswith(namespace + "::"):
            name = full_name[len(namespace) + 2 :]
            base, _, overload = name.partition(".")
            yield name, getattr(getattr(getattr(torch().ops, namespace), base), overload or "default")


def parameters(operator: Any) -> List[Tuple[str, str, Any]]:
    """Name, type and default of each parameter."""
    return [(argument.name, str(argument.type), argument.default_value) for argument in operator._schema.arguments]


def redispatcher(operator: Any) -> Tuple[Callable[..., Any], Any, Any]:
    """The function that passes a call on, the keys that come after ours, and the key of fake tensors."""
    keys = torch()._C.DispatchKey
    return operator._handle.redispatch_boxed, torch()._C._dispatch_keyset_full_after(keys.BackendSelect), keys.Meta


def key_reader() -> Callable[[Any], Any]:
    """Gives a set of dispatch keys as something hashable. Torch 2.4 does not hand out its bits."""
    return getattr(torch()._C.DispatchKeySet, "raw_repr", repr)


def without_torch_function() -> Any:
    return torch()._C.DisableTorchFunction


def in_dispatch_mode() -> bool:
    return bool(torch()._C._len_torch_dispatch_stack())


def future_class() -> Any:
    return torch()._C.Future


def sender_of(work: Any) -> int:
    return int(work._source_rank())


def storage_of(tensor: Any) -> int:
    """A number for the tensor's storage. It reads no value and holds nothing."""
    return int(torch()._C._storage_id(tensor))


def backward_pass() -> int:
    """The number of the backward pass that this thread runs, or -1."""
    return int(torch()._C._current_graph_task_id())


def is_backward(frame: Optional[FrameType]) -> bool:
    """Whether the frame is the one that hands over to the autograd engine."""
    if frame is None or frame.f_code.co_name not in BACKWARD_FUNCTIONS:
        return False
    return frame.f_globals.get("__name__") in ("torch.autograd", "torch.autograd.graph")


def after_backward(callback: Callable[[], None]) -> None:
    """Add to the final callbacks of the pass that this thread runs. They run in order, on its caller's streams."""
    with contextlib.suppress(RuntimeError, AttributeError):
        torch().autograd.Variable._execution_engine.queue_callback(callback)


def buffer_broadcast_hook() -> Tuple[Any, Any, str]:
    """DDP calls it before a forward pass, and it waits for its own calls. Pickle looks in the first module."""
    return torch()._C._distributed_c10d, torch().distributed, "_broadcast_coalesced"


def compiling_test() -> Callable[[], bool]:
    """A function that Dynamo takes to be true, so that it traces nothing of a hook behind it."""
    owners: Any = (getattr(torch(), "compiler", None), torch()._utils)
    return next((owner.is_compiling for owner in owners if hasattr(owner, "is_compiling")), lambda: False)


def synced_forward_hook() -> Tuple[Any, str]:
    """DDP calls it after each forward pass whose gradients it will reduce: not under `no_sync` or `no_grad`."""
    return native().Reducer, "prepare_for_backward"


def backward_hook() -> Tuple[Any, str]:
    """It has returned before the pass begins, and Dynamo has no rule about it as it has about `backward`."""
    return torch().autograd, "_make_grads"


def starts_backward(caller: FrameType) -> bool:
    """For the caller of that hook. `autograd.grad` calls it too, and so does a reentrant checkpoint.

    torch 1.13 does not say whether a pass is running, so there a checkpoint's counts as one of its own.
    """
    can_tell = hasattr(torch()._C, "_current_graph_task_id")
    return caller.f_code.co_name == "backward" and (not can_tell or backward_pass() < 0)


def scaler_hook() -> Tuple[Any, str]:
    """It steps the optimizer unless a gradient has overflowed."""
    has_hooks = hasattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook")
    scaler = getattr(getattr(torch(), "amp", None), "GradScaler", None) or torch().cuda.amp.GradScaler
    return scaler if has_hooks else None, "_maybe_opt_step"


def loader_hook() -> Tuple[Any, str]:
    return torch().utils.data.dataloader._BaseDataLoaderIter, "__next__"


def after_optimizer_steps(hook: Callable[..., None]) -> None:
    """From torch 2.0."""
    register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook", None)
    if register:
        register(hook)


def stream_of(device: Any) -> Tuple[int, bool]:
    """The current stream of a CUDA device, and whether it is being captured. Neither query synchronises."""
    core = torch()._C
    return core._cuda_getCurrentStream(device.index)[0], core._cuda_isCurrentStreamCapturing()


def device_uuid(device: Any) -> Optional[str]:
    uuid = getattr(torch().cuda.get_device_properties(device.index), "uuid", None) if device.type == "cuda" else None
    return None if uuid is None else str(uuid)


def graph_classes() -> List[Any]:
    places = (("cuda", "CUDAGraph"), ("accelerator", "Graph"))
    return [getattr(getattr(torch(), module, None), name, None) for module, name in places]


def synchronized_device(args: Tuple[Any, ...]) -> Optional[int]:
    """The GPU that one of SYNCHRONIZERS has just waited for, given its arguments."""
    if not torch().cuda.is_initialized():
        return None
    return int(args[0]) if args and args[0] >= 0 else int(torch()._C._cuda_getDevice())


def backend_objects(group: Any) -> Dict[str, Any]:
    """By device type. One object may serve several."""
    found = {device.type: group._get_backend(device) for device in getattr(group, "_device_types", ())}
    return {kind: getattr(each, "wrapped_pg", each) for kind, each in found.items()}  # TORCH_DISTRIBUTED_DEBUG=DETAIL


def describe_backends(group: Any, objects: Dict[str, Any]) -> List[List[Optional[str]]]:
    """Device type, name and class of each backend of a group."""
    config = str(getattr(c10d()._world, "pg_backend_config", {}).get(group, ""))
    names = dict(part.split(":", 1) for part in config.split(",") if ":" in part)
    found = [[kind, names.get(kind) or each.name(), type(each).__name__] for kind, each in objects.items()]
    return found or [[kind, name, None] for kind, name in names.items()]


def timeouts_of(group: Any) -> Dict[str, float]:
    """Seconds, by device type."""
    found = {kind: _timeout_of(backend) for kind, backend in backend_objects(group).items()}
    return {kind: seconds for kind, seconds in found.items() if seconds}


def timeout_setters() -> List[Tuple[type, str]]:
    """Each class that has a method of its own for changing a group's timeout, and that method's name."""
    bases = (native().ProcessGroup, getattr(native(), "Backend", native().ProcessGroup))
    classes = {each for each in vars(native()).values() if isinstance(each, type) and issubclass(each, bases)}
    return [(each, name) for each in classes for name in ("set_timeout", "_set_default_timeout") if name in vars(each)]


def has_rpc_agent() -> bool:
    is_set = getattr(getattr(torch()._C, "_distributed_rpc", None), "_is_current_rpc_agent_set", None)
    return bool(is_set and is_set())


def _timeout_of(backend: Any) -> Optional[float]:
    try:
        return float(backend.options._timeout.total_seconds())
    except (AttributeError, RuntimeError):  # a backend need not have options
        return None


def flight_recorder_of(backend: Any) -> Optional[str]:
    """The name of the recorder that follows an NCCL backend. On ROCm a dump also queries RCCL, and may hang."""
    if getattr(torch().version, "hip", None):
        return None
    if type(backend).__name__ == "ProcessGroupNCCL":
        return LEGACY
    by_backend = "backend" in (getattr(getattr(native(), "_dump_fr_trace", None), "__doc__", None) or "")
    return str(backend.name()) if by_backend and type(backend).__name__.startswith("ProcessGroupNCCL") else None


def flight_recorder_dump(recorder: str, *, only_active: bool = False) -> Optional[bytes]:
    """The legacy backend's dump queries CUDA events. No stacks are asked for: torch would import its compiler."""
    try:
        if recorder == LEGACY:
            return bytes(native()._dump_nccl_trace(True, False, only_active))
        return bytes(native()._dump_fr_trace(True, False, only_active, backend=recorder))
    except (AttributeError, TypeError, RuntimeError):  # other arguments in this release, or an error of CUDA
        return None


def start_flight_recorder() -> None:
    """Up to torch 2.9 at least it is off by default. It reads its size once, so the job need not see the variable."""
    chosen = any(name in os.environ for name in BUFFER_SIZES)
    if not chosen and (2, 4) <= release() < (2, 13) and torch().version.cuda and not waits_block():
        os.putenv(BUFFER_SIZES[1], "2000")
        try:
            flight_recorder_dump(LEGACY)
        finally:
            os.unsetenv(BUFFER_SIZES[1])


def waits_block() -> bool:
    return _is_on(os.environ.get("TORCH_NCCL_BLOCKING_WAIT", os.environ.get("NCCL_BLOCKING_WAIT", "")))


def keeps_events() -> bool:
    """Whether the CUDA events of a Work outlive it."""
    return _is_on(os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE", "1" if release() >= (2, 7) else "0"))


def _is_on(setting: str) -> bool:
    return setting.lower() in ("1", "y", "yes", "t", "true")


def unfinished_reduction(model: Any) -> Optional[str]:
    """DDP's error message, if it still waits for gradients. This takes the reducer's lock, but without the GIL."""
    try:
        model.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return str(error)
    except AttributeError:
        pass
    return None


def destroy(library: Any) -> None:
    library._destroy()


def tensors_in(output: Any) -> Any:
    return torch().nn.parallel.distributed._find_tensors(output)


def backend_name(group: Any) -> Any:
    return getattr(c10d(), "_pg_map", {}).get(group, ("",))[0]


def reducing_options() -> FrozenSet[type]:
    """The classes of options that hold a ReduceOp, provided that its hash is its place in `REDUCE_OPS`."""
    kinds = native().ReduceOp
    if any(hash(kinds(getattr(kinds, name.upper()))) != REDUCE_OPS.index(name) for name in ("sum", "max")):
        return frozenset()
    names = ("AllreduceOptions", "AllreduceCoalescedOptions", "ReduceOptions", "ReduceScatterOptions")
    return frozenset(getattr(native(), name) for name in names if hasattr(native(), name))


def boxed_reduce_op_reader() -> Callable[[Any], Optional[int]]:
    """Gives the number of the ReduceOp that a kernel gets, or None on torch 2.4, which does not tell."""
    unbox = getattr(native().ReduceOp, "unbox", None)
    if unbox and reducing_options():  # from torch 2.16, and three times as fast
        return lambda boxed: hash(unbox(boxed))
    return _boxed_reduce_op


def _boxed_reduce_op(boxed: Any) -> Optional[int]:
    try:
        return int(boxed.op())
    except (AttributeError, RuntimeError):
        return None


def reduce_op_named(reduce_op: Any) -> Optional[str]:
    """By comparison, since the numbers and the type of ReduceOp differ between the releases before 2.0."""
    kinds = native().ReduceOp
    known = (name for name in REDUCE_OPS if hasattr(kinds, name.upper()) and reduce_op == getattr(kinds, name.upper()))
    return next(known, None)


def hide_from_dynamo(function: Callable[..., Any], *, with_callees: bool = True) -> Callable[..., Any]:
    """Keep Dynamo from compiling or inlining one of our functions, and by default whatever that calls."""
    frames = getattr(getattr(torch()._C, "_dynamo", None), "eval_frame", None)
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        for_callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, for_callees)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif frames is not None and hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    return function
