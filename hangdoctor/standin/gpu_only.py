"""Refuses, at the line that asks for it, what only a real GPU can do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from . import imports, unsupported
from .patches import around, constant

GRAPHS = "CUDA graphs", "switch graph capture off for the rehearsal"
TRITON = "a Triton kernel", unsupported.PLAIN
SYMMETRIC = "symmetric memory and NVSHMEM", unsupported.COLLECTIVES
DATA_PARALLEL = "`nn.DataParallel`", "use `DistributedDataParallel`, with one rank for each GPU"


def install() -> None:
    for graph in (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)):
        if graph is not None:
            graph.__new__ = staticmethod(_refusal(*GRAPHS))
    torch.cuda.graphs._graph_pool_handle = constant((0, 1))
    torch.cuda._compile_kernel = _refusal("a CUDA kernel", unsupported.PLAIN)
    torch._C._cuda_jiterator_compile_and_launch_kernel = torch.cuda._compile_kernel
    _refuse(("_scatter", "_gather", "_broadcast", "_broadcast_coalesced"), DATA_PARALLEL, torch._C)
    symmetric = ("empty", "rendezvous", "get_symm_mem_workspace")
    imports.after("torch.distributed._symmetric_memory", functools.partial(_refuse, symmetric, SYMMETRIC))
    imports.after("triton.runtime.jit", lambda module: _refuse(("run",), TRITON, module.JITFunction))
    imports.after("triton.runtime.autotuner", lambda module: _refuse(("run",), TRITON, module.Autotuner))
    imports.after("torch.utils.cpp_extension", _refuse_cuda_builds)


def _refusal(feature: str, help: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: unsupported.refuse(feature, help)


def _refuse(names: tuple[str, ...], reason: tuple[str, str], owner: Any) -> None:
    for name in names:
        setattr(owner, name, _refusal(*reason))


def _refuse_cuda_builds(module: Any) -> None:
    @around(module, "_jit_compile")
    def _(original: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(module._is_cuda_file, sources)):
            unsupported.refuse(f"the CUDA extension `{name}`", unsupported.PLAIN)
        return original(name, sources, *args, **kwargs)
