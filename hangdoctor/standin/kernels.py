"""CPU kernels for the operators that torch has only for CUDA."""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any

import torch

from . import dispatch, imports, placement

aten = torch.ops.aten
_libraries: list[Any] = []  # a library's kernels last as long as it does


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    kernels = {
        "batch_norm_stats": _batch_statistics,
        "batch_norm_gather_stats_with_counts": _joint_statistics,
        "batch_norm_elemt": _normalized,
        "batch_norm_backward_reduce": _gradient_sums,
        "batch_norm_backward_elemt": _input_gradient,
        "_scaled_dot_product_flash_attention": _flash_attention,
        "_scaled_dot_product_flash_attention_backward": _flash_attention_backward,
        **{f"{name}.dtype": functools.partial(_product_as, name) for name in ("mm", "bmm", "addmm", "baddbmm")},
    }
    for name, kernel in kernels.items():
        for key in ("CPU", "Meta") if name.startswith("batch_norm") else ("CPU",):
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
                library.impl(name, kernel, key)
    dispatch.adapters.append(lambda op: _ADAPTERS.get(op.name()))
    _keep_math_attention()
    imports.after("torch.nn.attention.flex_attention", _unfuse_flex_attention)
    imports.after("torch.distributed.tensor", _use_flash_attention_for_shards)


def _count_integers(run: Any, args: Any, *_: Any) -> Any:
    """Only CUDA makes a histogram of integers, which the routers of experts rely on."""
    if args[0].is_floating_point():
        return run
    return lambda values, *more, **options: run(values.double(), *more, **options).type(values.dtype)


def _pack_sequences(run: Any, args: Any, *_: Any) -> Any:
    """The lengths decide the shape, and the batch sizes stay on the host."""
    lengths = args[1].clone()

    def pack(values: Any, _: Any, batch_first: bool) -> Any:
        packed, batch_sizes = run(values, lengths, batch_first)
        return packed, placement.place(batch_sizes, None)

    return pack


_ADAPTERS = {"aten::histc": _count_integers, "aten::_pack_padded_sequence": _pack_sequences}


def _all_but_channels(values: Any) -> list[int]:
    return [0, *range(2, values.dim())]


def _per_channel(figures: Any, values: Any) -> Any:
    return figures.view(1, -1, *[1] * (values.dim() - 2))


def _wide(values: Any) -> Any:
    return values if values.dtype == torch.float64 else values.float()


def _batch_statistics(values: Any, eps: float) -> tuple[Any, Any]:
    variance, mean = torch.var_mean(_wide(values), _all_but_channels(values), correction=0)
    return mean, (variance + eps).rsqrt()


def _joint_statistics(
    _: Any, means: Any, invstds: Any, running_mean: Any, running_var: Any, momentum: float, eps: float, counts: Any
) -> tuple[Any, Any]:
    total = _wide(counts).sum()
    shares = (_wide(counts) / total).view(-1, 1)
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.mul_(1 - momentum).add_(mean, alpha=momentum)
    if running_var is not None:
        running_var.mul_(1 - momentum).add_(variance * total / (total - 1), alpha=momentum)
    return mean, (variance + eps).rsqrt()


def _normalized(values: Any, weight: Any, bias: Any, mean: Any, invstd: Any, eps: float) -> Any:
    result = (values - _per_channel(mean, values)) * _per_channel(invstd if weight is None else invstd * weight, values)
    return (result if bias is None else result + _per_channel(bias, values)).type(values.dtype)


def _gradient_sums(gradient: Any, values: Any, mean: Any, invstd: Any, weight: Any, *_: bool) -> tuple[Any, ...]:
    plain = _wide(gradient).sum(_all_but_channels(values))
    centred = (gradient * (values - _per_channel(mean, values))).sum(_all_but_channels(values))
    dtype = plain.dtype if weight is None else weight.dtype
    return plain, centred, (centred * invstd).type(dtype), plain.clone().type(dtype)


def _input_gradient(
    gradient: Any, values: Any, mean: Any, invstd: Any, weight: Any, plain: Any, centred: Any, counts: Any
) -> Any:
    total = counts.sum()
    slope = _per_channel(invstd.square() * centred / total, values)
    result = gradient - _per_channel(plain / total, values) - (values - _per_channel(mean, values)) * slope
    return (result * _per_channel(invstd if weight is None else invstd * weight, values)).type(values.dtype)


def _product_as(name: str, *args: Any, **kwargs: Any) -> Any:
    *operands, dtype = args
    return getattr(torch, name)(*map(_wide, operands), **kwargs).type(dtype)


def _flash_attention(
    query: Any, key: Any, value: Any, dropout: float = 0, is_causal: bool = False, _: bool = False, *, scale: Any = None
) -> tuple[Any, ...]:
    """Without its dropout, which the CPU's kernel lacks."""
    operands = map(_wide, (query, key, value))
    result, sums = aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, is_causal, scale=scale)
    seed, offset = (query.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    lengths = query.size(2), key.size(2)
    return result.type(query.dtype), sums.contiguous(), None, None, *lengths, seed, offset, query.new_empty(0)


def _flash_attention_backward(*args: Any, scale: Any = None) -> tuple[Any, ...]:
    operands, is_causal = map(_wide, args[:6]), args[11]
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(*operands, 0.0, is_causal, scale=scale)
    return tuple(each.type(args[1].dtype) for each in gradients)


def _keep_math_attention() -> None:
    """A job may allow only the attention kernels of a GPU. It reads back its choice, but the CPU keeps its own."""
    chosen = [torch._C._get_math_sdp_enabled()]
    torch._C._set_sdp_use_math = functools.partial(chosen.__setitem__, 0)
    torch._C._get_math_sdp_enabled = functools.partial(chosen.__getitem__, 0)


def _unfuse_flex_attention(module: Any) -> None:
    """Its operator traces the backward pass on a GPU. torch's reference needs only autograd."""
    module.flex_attention_hop = sys.modules["torch._higher_order_ops.flex_attention"].math_attention
    module._WARNINGS_SHOWN.add("flex_attention_performance")  # it would tell the job to compile it


def _use_flash_attention_for_shards(module: Any) -> None:
    """DTensor can shard CUDA's attention kernels, and context parallelism intercepts them. Neither knows the CPU's."""

    def attention(
        query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0, is_causal: bool = False, **options: Any
    ) -> Any:
        if isinstance(query, module.DTensor) and placement.gpu_of(query) is not None:
            if mask is None and query.dim() == 4 and query.size(-1) == value.size(-1):
                flash = aten._scaled_dot_product_flash_attention
                return flash(query, key, value, dropout, is_causal, scale=options.get("scale"))[0]
            return aten._scaled_dot_product_attention_math(query, key, value, _additive(mask, query), dropout,
                                                           is_causal, **options)[0]  # fmt: skip
        whole, composite = aten.scaled_dot_product_attention.default, torch._C.DispatchKey.CompositeImplicitAutograd
        return whole._op_dk(composite, *(query, key, value, mask, dropout, is_causal), **options)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        _libraries[0].impl("scaled_dot_product_attention", attention, "AutogradCPU")


def _additive(mask: Any, query: Any) -> Any:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, float("-inf"))
