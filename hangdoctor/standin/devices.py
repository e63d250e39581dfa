"""Makes torch see GPUs, whichever build it is, and keeps it from the real ones.

Most of `torch.cuda` and `torch.accelerator` stays torch's own Python. What is replaced lies below it, in `torch._C`.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import types
import warnings
from typing import Any

import torch

from . import placement
from .patches import constant

CUDA_RELEASE = "12.8"  # what a CPU build claims
NCCL_RELEASE = (2, 28, 9)
CUDNN_RELEASE = 91002
MEMORY_BYTES = 80 << 30
PROPERTIES = {
    "name": "NVIDIA H100 80GB HBM3",
    "gcnArchName": "NVIDIA H100 80GB HBM3",
    "major": 9,
    "minor": 0,
    "total_memory": MEMORY_BYTES,
    "multi_processor_count": 132,
    "max_threads_per_multi_processor": 2048,
    "max_threads_per_block": 1024,
    "regs_per_multiprocessor": 65536,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_multiprocessor": 233472,
    "L2_cache_size": 50 << 20,
    "warp_size": 32,
    "clock_rate": 1980000,
    "memory_clock_rate": 2619000,
    "memory_bus_width": 5120,
    "is_integrated": 0,
    "is_multi_gpu_board": 0,
    "pci_device_id": 0,
    "pci_domain_id": 0,
}
POOLED_STATISTICS = """
    allocation segment active inactive_split allocated_bytes reserved_bytes active_bytes inactive_split_bytes
    requested_bytes
""".split()
COUNTERS = "num_alloc_retries num_ooms max_split_size num_sync_all_streams num_device_alloc num_device_free".split()
WITHOUT_EFFECT = """
    _cuda_init _cuda_ipc_collect _cuda_emptyCache _cuda_clearCublasWorkspaces _cuda_setMemoryFraction _cuda_sleep
    _cuda_resetAccumulatedMemoryStats _cuda_resetPeakMemoryStats _cuda_resetAccumulatedHostMemoryStats
    _cuda_resetPeakHostMemoryStats _cuda_record_memory_history _cuda_record_memory_history_legacy
    _cuda_attach_out_of_memory_observer _cuda_set_sync_debug_mode _cuda_setMemoryMetadata _host_emptyCache
    _cuda_cudaCachingAllocator_enable _cuda_cudaCachingAllocator_set_allocator_settings _cuda_set_cudnn_benchmark_limit
    _cuda_beginAllocateToPool _cuda_beginAllocateCurrentThreadToPool _cuda_endAllocateToPool _cuda_releasePool
    _accelerator_emptyCache _accelerator_emptyHostCache _accelerator_resetAccumulatedStats _accelerator_resetPeakStats
    _accelerator_setAllocatorSettings
""".split()
ANSWERS = {
    "_accelerator_getAccelerator": placement.Device("cuda"),
    "_get_accelerator": placement.Device("cuda"),
    "_accelerator_isAllocatorInitialized": True,
    "_accelerator_getMemoryInfo": (MEMORY_BYTES, MEMORY_BYTES),
    "_cuda_isInBadFork": False,
    "_cuda_isCurrentStreamCapturing": False,
    "_cuda_isHistoryEnabled": False,
    "_cuda_hasPrimaryContext": True,
    "_cuda_canDeviceAccessPeer": True,
    "_cuda_cudaCachingAllocator_is_enabled": True,
    "_cuda_getAllocatorBackend": "native",
    "_cuda_getArchFlags": "sm_90",
    "_cuda_getMemoryFraction": 1.0,
    "_cuda_getMemoryMetadata": "",
    "_cuda_get_sync_debug_mode": 0,
    "_cuda_get_cudnn_benchmark_limit": 10,
}
SENSORS = ("utilization", "memory_usage", "device_memory_used", "temperature", "power_draw", "clock_rate")


def install() -> None:
    if torch.version.cuda or torch.version.hip:
        _hide_real_gpus()
    if not torch.version.cuda:
        _claim_cuda_build()
    _replace_native()
    _replace_python()


def set_device(index: int) -> None:
    torch.cuda.init()  # a device mesh chooses the rank's GPU only if nothing has done this yet
    if index >= placement.gpu_count():
        raise getattr(torch, "AcceleratorError", RuntimeError)("CUDA error: invalid device ordinal")
    if index >= 0:
        placement.current.device = index


def _current_device() -> int:
    torch.cuda.init()
    return placement.current.device


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before = placement.current.device
    set_device(index)
    return before


def _hide_real_gpus() -> None:
    """The driver and torch each read the variable once. Only C sees it change, so the job and its children do not."""
    name = "CUDA_VISIBLE_DEVICES"
    os.putenv(name, "-1")
    try:
        with contextlib.suppress(OSError, AttributeError):  # no driver
            ctypes.CDLL("libcuda.so.1").cuInit(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch._C._cuda_getDeviceCount()
    finally:
        if name in os.environ:
            os.putenv(name, os.environ[name])
        else:
            os.unsetenv(name)


def _claim_cuda_build() -> None:
    major, minor, patch = NCCL_RELEASE
    torch.version.cuda, torch.version.hip = CUDA_RELEASE, None
    torch.backends.cuda.is_built = constant(True)
    torch.backends.cudnn.version = constant(CUDNN_RELEASE)
    torch._C._nccl_version = constant(major << 32 | minor << 16 | patch)
    torch._C._nccl_version_suffix = constant(b"")
    torch._C._cuda_getCompiledVersion = constant(12080)


def _replace_native() -> None:
    native = vars(torch._C)
    native.update(dict.fromkeys(WITHOUT_EFFECT, constant(None)))
    native.update({name: constant(answer) for name, answer in ANSWERS.items()})
    native.update(
        _cuda_getDeviceCount=placement.gpu_count,
        _cuda_getDevice=_current_device,
        _cuda_setDevice=set_device,
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=_exchange_device,
        _cuda_memoryStats=_memory_statistics,
        _cuda_hostMemoryStats=dict,
        _cuda_memorySnapshot=lambda *_: {"segments": [], "device_traces": []},
        _accelerator_getDeviceIndex=_current_device,
        _accelerator_setDeviceIndex=set_device,
        _accelerator_exchangeDevice=_exchange_device,
        _accelerator_maybeExchangeDevice=_exchange_device,
        _accelerator_getDeviceStats=_memory_statistics,
    )


def _replace_python() -> None:
    """The names that torch bound while it was imported, and those that would ask NVML or the runtime."""
    vars(torch.cuda).update(
        _is_in_bad_fork=constant(False),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _get_device_properties=_properties,
        _device_count_nvml=placement.gpu_count,
        _raw_device_count_nvml=placement.gpu_count,
        _cudart=_runtime(),
        device_count=placement.gpu_count,  # torch's own keeps its first answer, which a forked rank would inherit
        list_gpu_processes=constant(""),
        **dict.fromkeys(SENSORS, constant(0)),
    )
    torch.backends.cudnn.is_acceptable = constant(False)  # or an RNN would hand its weights to cuDNN
    torch.cuda.random.device_count = placement.gpu_count
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = constant(False)
    ranges = "rangePushA rangePop rangeStartA rangeEnd markA deviceRangeStart deviceRangeEnd".split()
    torch.cuda.nvtx._nvtx = types.SimpleNamespace(**dict.fromkeys(ranges, constant(0)))


def _properties(index: int) -> Any:
    return types.SimpleNamespace(**PROPERTIES, uuid=placement.uuid_of(index), pci_bus_id=index)


def _runtime() -> Any:
    """What `torch.cuda.cudart()` gives."""
    succeeding = "cudaProfilerStart cudaProfilerStop cudaHostRegister cudaHostUnregister".split()
    return types.SimpleNamespace(
        cudaError=types.SimpleNamespace(success=0),
        cudaMemGetInfo=constant((MEMORY_BYTES, MEMORY_BYTES)),
        **dict.fromkeys(succeeding, constant(0)),
    )


def _memory_statistics(_: int) -> dict[str, Any]:
    """Every figure that the caching allocator has, as zero: a rehearsal says nothing about a GPU's memory."""
    figures = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
    pools = ("all", "small_pool", "large_pool")
    return {
        **{name: {pool: dict(figures) for pool in pools} for name in POOLED_STATISTICS},
        **{name: dict(figures) for name in ("oversize_allocations", "oversize_segments")},
        **dict.fromkeys(COUNTERS, 0),
    }
