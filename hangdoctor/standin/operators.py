"""Turns each of c10d's operators, when it is called on GPU tensors of an NCCL group, into calls of the stand-in."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import backend, collectives, deferral, placement, streams, unsupported, work
from .backend import Collective, Message, Request
from .collectives import Reduction
from .placement import tensors_in

# Our kernels sit under the key of a device that nobody has. They come after the probe's, which records the call.
_KEY = torch._C.DispatchKey.VE
_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
_library = torch.library.Library("c10d", "IMPL")


class _OuterCall(threading.local):
    arguments: Sequence[Any] = ()  # of the functional collective that this thread is in


outer_call = _OuterCall()


class _CallArguments:
    """Those of one call: its tensors in the operator's order, and the others by name."""

    def __init__(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        parameters = operator._schema.arguments
        self.named = {each.name: each.default_value for each in parameters} | kwargs
        self.named.update(zip((each.name for each in parameters), args, strict=False))
        self.tensors = [list(map(deferral.alias, tensors_in([each]))) for each in args[:2]]
        self.group = dist.ProcessGroup.unbox(self.named["process_group"])
        self.rank, self.size = self.group.rank(), self.group.size()

    @property
    def root(self) -> int:
        root = int(self.named["root_rank"])
        if not 0 <= root < self.size:
            raise ValueError(f"invalid root rank: {root}")
        return root

    @property
    def reduction(self) -> Reduction:
        boxed = self.named["reduce_op"]
        name = _REDUCTIONS[boxed.op()] if hasattr(boxed, "op") else _reduction_asked_for()
        return Reduction(name, work.premultiplier() if name == "PREMUL_SUM" else None)


def _reduction_asked_for() -> str:
    """In torch 2.9 the operator's argument is opaque. A functional collective names it, and DDP's C++ always sums."""
    given = work.reduce_op()
    if given is not None:
        return _REDUCTIONS[int(given.op)]
    words = (each.upper() for each in outer_call.arguments if isinstance(each, str))
    return next((word for word in words if word in _REDUCTIONS), "SUM")


def _all_reduce(call: _CallArguments) -> Iterator[Request]:
    for tensor in call.tensors[0]:
        kind = "barrier" if tensor.numel() == 1 else f"all_reduce {tensor.nbytes}"
        yield from _unless_empty([tensor], Collective(kind, collectives.all_reduce, (tensor, call.reduction)))


def _unless_empty(tensors: Sequence[Any], request: Request) -> Iterator[Request]:
    """NCCL drops a collective of no elements."""
    if any(tensor.nbytes for tensor in tensors):
        yield request


def _barrier(call: _CallArguments) -> Iterator[Request]:
    yield Collective("barrier", collectives.barrier, ())


def _broadcast(call: _CallArguments) -> Iterator[Request]:
    tensor, root = call.tensors[0][-1], call.root
    sent = {rank: tensor for rank in range(call.size) if rank != root and call.rank == root}
    moved = sent, {} if call.rank == root else {root: tensor}
    yield from _unless_empty([tensor], Collective(f"broadcast {root} {tensor.nbytes}", collectives.exchange, moved))


def _reduce(call: _CallArguments) -> Iterator[Request]:
    tensor, root = call.tensors[0][-1], call.root
    request = Collective(f"reduce {root} {tensor.nbytes}", collectives.reduce, (tensor, root, call.reduction))
    yield from _unless_empty([tensor], request)


def _sizes(whole: Sequence[Any], own: Any, call: _CallArguments) -> str:
    """`whole` has a tensor for each rank, or one for all. It has to fit this rank's part."""
    sizes = [each.nbytes for each in whole]
    if len(whole) != call.size and sizes != [own.nbytes * call.size]:
        raise ValueError("the larger tensor, or the list, must hold exactly one part for each rank")
    if len(whole) == call.size and sizes[call.rank] != own.nbytes:
        raise ValueError("this rank's tensor in the list must have the size of its own tensor")
    return str(own.nbytes) if len(set(sizes)) == 1 else ",".join(map(str, sizes))


def _parts(call: _CallArguments, whole: int) -> Iterator[tuple[list[Any], Any]]:
    """For each collective of a call that may be coalesced: what spans all ranks, and this rank's part."""
    wholes, own = call.tensors[whole], call.tensors[1 - whole]
    count = len(wholes) // len(own)
    return ((wholes[number * count : (number + 1) * count], each) for number, each in enumerate(own))


def _all_gather(call: _CallArguments) -> Iterator[Request]:
    for outputs, tensor in _parts(call, 0):
        kind = f"all_gather {_sizes(outputs, tensor, call)}"
        yield from _unless_empty(outputs, Collective(kind, collectives.all_gather, (outputs, tensor)))


def _reduce_scatter(call: _CallArguments) -> Iterator[Request]:
    for inputs, output in _parts(call, 1):
        kind = f"reduce_scatter {_sizes(inputs, output, call)}"
        yield from _unless_empty(inputs, Collective(kind, collectives.reduce_scatter, (output, inputs, call.reduction)))


def _by_rank(tensors: Sequence[Any], size: int, splits: Sequence[int] = ()) -> dict[int, Any]:
    """From a tensor for each rank, or from one that is split among them."""
    if len(tensors) == size and not splits:
        return dict(enumerate(tensors))
    if len(tensors) != 1:
        raise ValueError(f"the list must hold {size} tensors, one for each rank, and not {len(tensors)}")
    if splits and (len(splits) != size or sum(splits) != len(tensors[0])):
        raise RuntimeError("Split sizes doesn't match total dim 0 size")
    if not splits and len(tensors[0]) % size:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    return dict(enumerate(tensors[0].split(list(splits) or [len(tensors[0]) // size] * size)))


def _gather(call: _CallArguments) -> Iterator[Request]:
    received = _by_rank(call.tensors[0], call.size) if call.rank == call.root else {}
    yield Collective(f"gather {call.root}", collectives.exchange, ({call.root: call.tensors[1][-1]}, received))


def _scatter(call: _CallArguments) -> Iterator[Request]:
    sent = _by_rank(call.tensors[1], call.size) if call.rank == call.root else {}
    yield Collective(f"scatter {call.root}", collectives.exchange, (sent, {call.root: call.tensors[0][-1]}))


def _all_to_all(call: _CallArguments) -> Iterator[Request]:
    received = _by_rank(call.tensors[0], call.size, call.named.get("output_split_sizes", ()))
    sent = _by_rank(call.tensors[1], call.size, call.named.get("input_split_sizes", ()))
    yield Collective("all_to_all", collectives.exchange, (sent, received))


def _message(call: _CallArguments) -> Iterator[Request]:
    peer = call.named.get("dst", call.named.get("src"))
    if peer is None:
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    if not 0 <= peer < call.size:
        raise ValueError(f"invalid peer rank: {peer}")
    yield Message(peer, "dst" in call.named, call.tensors[0][-1])


_FAMILIES: dict[str, Callable[[_CallArguments], Iterator[Request]]] = {
    "allreduce": _all_reduce,
    "allgather": _all_gather,
    "alltoall": _all_to_all,
    "reducescatter": _reduce_scatter,
    "reduce": _reduce,
    "barrier": _barrier,
    "broadcast": _broadcast,
    "gather": _gather,
    "scatter": _scatter,
    "send": _message,
    "recv": _message,
}


def is_known(operator: Any) -> bool:
    return any(each.name == "process_group" for each in operator._schema.arguments)


def dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For the dispatch mode."""
    position = [each.name for each in operator._schema.arguments].index("process_group")
    group, tensors = dist.ProcessGroup.unbox(args[position]), list(tensors_in(args))
    gpu = next((gpu for gpu in map(placement.gpu_of, tensors) if gpu is not None), None)
    own = backend.of(group)
    if own is None or (gpu is None and _goes_to_the_cpu(group, tensors)):
        # Gloo copies them to the host. A barrier's tensor only chooses the backend.
        if gpu is not None and "barrier" not in operator._schema.name:
            streams.stop_host(streams.using(tensors, gpu).end)
        return operator._op(*args, **kwargs)
    for tensor in tensors:
        if placement.gpu_of(tensor) is None:
            placement.place(tensor, own.own_gpu(placement.current.newest) if gpu is None else gpu)
    _register(operator)
    keys = torch._C.DispatchKeySet(_KEY)
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.BackendSelect):
        keys = keys.add(torch._C.DispatchKey.BackendSelect)
    return operator.redispatch(keys, *args, **kwargs)


def _goes_to_the_cpu(group: Any, tensors: list[Any]) -> bool:
    """For tensors that are not known to be on a GPU. Those that torch's C++ has made for its own calls are."""
    if not work.is_from_python():
        return any(map(placement.is_on_host, tensors))
    return placement.CPU in group._device_types or all(map(placement.is_on_host, tensors))


@functools.cache
def _register(operator: Any) -> None:
    name = operator._schema.name.partition("::")[2]
    family = next((each for each in _FAMILIES if name.replace("_", "").startswith(each)), None)
    if family is None:
        unsupported.refuse(f"NCCL's `{name.strip('_')}`", "use a Gloo group for it, or skip it in the rehearsal")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        call = _CallArguments(operator, args, kwargs)
        handle = _issue(call, list(_FAMILIES[str(family)](call)), is_barrier=family == "barrier")
        handle.outputs = list(tensors_in(args[:1]))
        boxed = work.hand_out(handle)
        return boxed if len(operator._schema.returns) == 1 else (args[0], boxed)

    _library.impl(name, kernel, _KEY.name)


def _issue(call: _CallArguments, requests: list[Request], *, is_barrier: bool) -> work.StandInWork:
    own, tensors = backend.of(call.group), [each for part in call.tensors for each in part]
    assert own is not None
    gpu = own.barrier_gpu(call.named["device_ids"]) if is_barrier else placement.gpu_of(tensors[0])
    assert gpu is not None
    streams.using(tensors, gpu)
    handle = work.StandInWork(own.issue(requests, gpu), own.options._timeout, is_barrier=is_barrier)
    if not call.named.get("async_op", True):
        handle.finish_synchronous()
    return handle
