"""Makes torch's process groups use the stand-in for `nccl`.

A group can only hold a backend that was written in C++, so it gets a placeholder, and we answer for that.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import backend, exits, patches, placement, recording, unsupported, work
from .backend import NcclOptions, ProcessGroupNCCL, ProcessGroupNCCL2

_native = torch._C._distributed_c10d
ProcessGroup = _native.ProcessGroup


def _register_backend(original: Any, group: Any, device: Any, kind: Any, given: Any = None) -> None:
    if not isinstance(given, ProcessGroupNCCL):
        original(group, device, kind, given)
        return
    fake = _native.FakeProcessGroup
    placeholder = getattr(fake, "_create_internal", fake)(given.rank(), given.size())
    backend.register(placeholder, given)
    original(group, device, kind, placeholder)
    if isinstance(given, ProcessGroupNCCL2):
        group.bound_device_id = placement.Device("cuda", given.bound_gpu)
    exits.install_once()


def _get_backend(original: Any, group: Any, device: Any) -> Any:
    return (placement.index_of(device) is not None and backend.of(group)) or original(group, device)


def _start_coalescing(original: Any, group: Any, device: Any) -> Any:
    own = backend.of(group) if placement.index_of(device) is not None else None
    return own.start_batch() if own else original(group, device)


def _end_coalescing(original: Any, group: Any, device: Any) -> Any:
    own = backend.of(group) if placement.index_of(device) is not None else None
    return work.StandInWork(own.end_batch(), own.options._timeout) if own else original(group, device)


def _also_on_the_stand_in(name: str) -> None:
    @patches.around(ProcessGroup, name)
    def method(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        own = backend.of(group)
        if own is None:
            return original(group, *args, **kwargs)
        if placement.CPU in group._device_types:
            getattr(group._get_backend(placement.CPU), name, patches.constant(None))(*args, **kwargs)
        return getattr(own, name)(*args, **kwargs)


def _split_group(original: Any, parent: Any, ranks: Sequence[int], **named: Any) -> Any:
    own = backend.of(parent)
    if own is None:
        return original(parent, ranks, **named)
    own.perform_nocolor_split()
    if parent.rank() not in ranks:
        return None
    name, rank, size = named.get("group_name") or f"split{own.splits}", list(ranks).index(parent.rank()), len(ranks)
    store = dist.PrefixStore(f"{name}/{own.splits}/{ranks[0]}/", parent.get_group_store())
    group, options = ProcessGroup(store, rank, size), NcclOptions()
    options._timeout = named.get("timeout") or own.options._timeout
    made = type(own)(store, rank, size, options, *([own.bound_gpu] if isinstance(own, ProcessGroupNCCL2) else []))
    made.eager_connect_single_device(own.barrier_gpu(()))
    group._set_default_backend(ProcessGroup.BackendType.NCCL)
    group._register_backend(placement.Device("cuda"), ProcessGroup.BackendType.NCCL, made)
    if placement.CPU in parent._device_types and placement.CPU in (named.get("device_types") or [placement.CPU]):
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("cpu/", store), rank, size, options._timeout)
        group._register_backend(placement.CPU, ProcessGroup.BackendType.GLOO, gloo)
    group._set_group_name(name)
    group._set_group_desc(named.get("group_desc") or "undefined")
    return group


def _wrap_for_debugging(original: Any, wrapped_pg: Any, *args: Any, **kwargs: Any) -> Any:
    """`TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps a backend in C++."""
    return wrapped_pg if isinstance(wrapped_pg, ProcessGroupNCCL) else original(wrapped_pg, *args, **kwargs)


def _refuse_lazy(*_: Any) -> None:
    unsupported.refuse("the `nccl-lazy` backend", "rehearse with the backend `nccl`")


def _pending(group: Any) -> list[tuple[int, int]] | None:
    own = backend.of(group)
    return own.pending() if own else None


def _hash_for_debugging(tensors: list[Any]) -> int:
    """Under `TORCH_DISTRIBUTED_DEBUG=DETAIL`, torch logs this of the bytes of each object that it sends."""
    return zlib.crc32(b"".join(bytes(each.tolist()) for each in tensors))


def install() -> None:
    classes = {"ProcessGroupNCCL": ProcessGroupNCCL}
    if hasattr(c10d, "_create_nccl2_process_group"):
        classes |= {"ProcessGroupNCCL2": ProcessGroupNCCL2}
        c10d._create_nccl_lazy_process_group = _refuse_lazy
    for module in (_native, c10d, dist):
        vars(module).update(classes)
    c10d._NCCL_AVAILABLE = True
    # From torch 2.14 they carry the backend to split from, and C++ would accept none of ours.
    options = _native._DistributedBackendOptions
    c10d._DistributedBackendOptions = type(options.__name__, (options,), {"split_from": None})
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = backend.TIMEOUT
    patches.around(c10d, "_create_process_group_wrapper")(_wrap_for_debugging)
    _native._hash_tensors = _hash_for_debugging
    replacements: dict[str, Callable[..., Any]] = {
        "_register_backend": _register_backend,
        "_get_backend": _get_backend,
        "get_backend": _get_backend,
        "_start_coalescing": _start_coalescing,
        "_end_coalescing": _end_coalescing,
        "split_group": _split_group,
    }
    for name, replacement in replacements.items():
        patches.around(ProcessGroup, name)(replacement)
    for name in (
        "shutdown",
        "abort",
        "set_timeout",
        "_set_sequence_number_for_group",
        "_get_sequence_number_for_group",
    ):
        _also_on_the_stand_in(name)
    work.install()
    recording.report_pending(_pending)
