"""Computes in fp32 what the CPU does slowly in half precision, or not at all. The job gets the usual dtypes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from . import dispatch, placement

HALVES = (torch.float16, torch.bfloat16)
ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
SLOW = {
    *(f"aten::{name}" for name in "mm addmm bmm baddbmm addbmm mv addmv matmul linear _addmm_activation".split()),
    *(f"aten::{name}" for name in "convolution convolution_backward conv1d conv2d conv3d".split()),
    ATTENTION,
    f"{ATTENTION}_backward",
}
LACKING = re.compile(r"not implemented for '(Half|BFloat16)'|Unsupported dtype (Half|BFloat16)")


def install() -> None:
    dispatch.adapters.append(_choose)


def _choose(op: Any) -> Any:
    if op.namespace != "aten" or op.is_view:
        return None
    is_slow = op._schema.name in SLOW and "dtype" not in op._overloadname
    compute = _in_fp32_if_uniform if is_slow else _in_fp32_if_lacking

    def adapt(run: Callable[..., Any], args: Any, kwargs: Any, index: int) -> Callable[..., Any]:
        dtype = getattr(args[0], "dtype", None) if args else None
        return functools.partial(compute, op, run, dtype) if dtype in HALVES else run

    return adapt


def _in_fp32_if_uniform(op: Any, run: Callable[..., Any], half: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Operands of different dtypes are the job's mistake, which the operator must still report."""
    operands = args[:3] if op._schema.name.startswith(ATTENTION) else args
    if all(each.dtype == half for each in placement.tensors_in(operands)):
        return _in_fp32(op, run, half, args, kwargs)
    return run(*args, **kwargs)


def _in_fp32_if_lacking(op: Any, run: Callable[..., Any], half: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return run(*args, **kwargs)
    except RuntimeError as error:
        if not LACKING.search(str(error)):
            raise
    return _in_fp32(op, run, half, args, kwargs)


def _in_fp32(op: Any, run: Callable[..., Any], half: Any, args: Any, kwargs: Any) -> Any:
    wide_args = [_converted(each, half, torch.float32) for each in args]
    wide_kwargs = {name: _converted(each, half, torch.float32) for name, each in kwargs.items()}
    result = run(*wide_args, **wide_kwargs)
    written = {}
    for place, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            name = parameter.name
            own, wide = (args[place], wide_args[place]) if place < len(args) else (kwargs[name], wide_kwargs[name])
            if isinstance(own, torch.Tensor):
                resized = own if own.shape == wide.shape else own.resize_(wide.shape)
                written[id(wide)] = torch._C.TensorBase.copy_(resized, wide)

    def narrowed(value: Any) -> Any:
        return written[id(value)] if id(value) in written else _converted(value, torch.float32, half)

    if op._schema.name == ATTENTION:
        return narrowed(result[0]), result[1]  # the log of the sums is fp32 in any case
    return tuple(map(narrowed, result)) if isinstance(result, tuple) else narrowed(result)


def _converted(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, list):
        return [_converted(each, old, new) for each in value]
    if isinstance(value, torch.Tensor) and value.dtype == old:
        return torch._C.TensorBase.to(value, new)
    return value
