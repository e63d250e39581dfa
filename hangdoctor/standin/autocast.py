"""CUDA's autocast, with CUDA's lists of operators, for tensors on stand-in GPUs only.

To the dispatcher they are CPU tensors, so our kernels sit at the CPU's autocast key, which either autocast turns on.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import placement
from .patches import around

LOWERED = """
    _convolution convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
    baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell lstm.input lstm.data
    gru.input gru.data rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data scaled_dot_product_attention
    _scaled_dot_product_flash_attention
""".split()
# The CPU's own list already has the losses.
IN_FULL_PRECISION = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim
    cosine_similarity dist pdist renorm logsumexp softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList norm.Scalar norm.ScalarOpt_dim upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
""".split()
PROMOTED = "addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add".split()
# Only the CPU's autocast casts for these, and its `cat` rejects fp16.
UNTOUCHED = """
    cat stack index_copy reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d
    avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d
""".split()
CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_is_enabled = torch.is_autocast_enabled
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


class _HostAutocast(threading.local):
    enabled = False  # what the job has asked of the CPU's


_host = _HostAutocast()


def install() -> None:
    @around(torch, "set_autocast_enabled")
    def _(original: Any, *args: Any) -> None:
        original(*args)
        if args[0] == "cpu":
            _host.enabled = args[1]
        if _is_enabled("cuda"):
            _kernels()
        original("cpu", _host.enabled or _is_enabled("cuda"))

    @around(torch, "is_autocast_enabled")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        enabled = original(*args, **kwargs)
        return enabled and _host.enabled if "cpu" in (*args, *kwargs.values()) else enabled

    torch.is_autocast_cpu_enabled = lambda: torch.is_autocast_enabled("cpu")
    torch.set_autocast_cpu_enabled = lambda enabled: torch.set_autocast_enabled("cpu", enabled)


@functools.cache
def _kernels() -> Any:
    """The library that holds them, which must stay alive."""
    library = torch.library.Library("aten", "IMPL")
    policies: list[tuple[list[str], Callable[[list[Any]], Any]]] = [
        (LOWERED, lambda _: torch.get_autocast_dtype("cuda")),
        (IN_FULL_PRECISION + ["rms_norm"] * _has_kernel("rms_norm", "AutocastCUDA"), lambda _: torch.float32),
        (PROMOTED, lambda tensors: functools.reduce(torch.promote_types, (each.dtype for each in tensors))),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for name in UNTOUCHED:
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        for names, policy in policies:
            for name in names:
                lowers_on_host = names is LOWERED and _has_kernel(name, "AutocastCPU")
                if lowers_on_host or not _has_kernel(name, "AutocastCPU"):
                    library.impl(name, _kernel(name, policy, lowers_on_host), "AutocastCPU")
    return library


def _has_kernel(name: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key))


def _kernel(name: str, policy: Callable[[list[Any]], Any], lowers_on_host: bool) -> Callable[..., Any]:
    base, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, base), overload or "default")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_KEY), torch._C.DisableTorchFunction():
            tensors = [each for each in placement.tensors_in(args) if each.dtype in CASTABLE]
            if any(placement.gpu_of(each) is not None for each in tensors):
                if _is_enabled("cuda") and kwargs.get("dtype") is None:
                    args = _cast(args, policy(tensors))
            elif lowers_on_host and _host.enabled:
                args = _cast(args, torch.get_autocast_dtype("cpu"))
            return op(*args, **kwargs)

    return kernel


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in CASTABLE and value.dtype != dtype else value
    return [_cast(each, dtype) for each in value] if isinstance(value, (list, tuple)) else value
