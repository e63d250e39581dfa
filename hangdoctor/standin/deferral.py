"""Puts an operator on a stream that is blocked, so that the host can go on as it would with a GPU.

The host needs the results' shapes at once. They come from a trial on scratch tensors, which needs no meta kernel. The
real run later fills the tensors that the trial has made.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from . import placement, streams

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Each is a valid input to some operators for which the other is not: an index, a divisor, a probability.
TRIAL_VALUES = (0, 1)


def run_later(stream: streams.StreamQueue, run: Callable[..., Any], arguments: Arguments, destination: Any) -> Any:
    """`destination` is the tensor that the operator writes to, if that is on the host."""
    for value in TRIAL_VALUES:
        try:
            result, fresh = _try(run, arguments, value)
        except Exception:
            continue
        if any(each.layout != torch.strided for each in placement.tensors_in(tree_leaves((arguments, result)))):
            break  # the size of a sparse tensor depends on values
        args, kwargs = tree_map(lambda each: _snapshot(each, destination), arguments)
        _queue(stream, run, (args, kwargs), [None if each is None else alias(each) for each in fresh])
        return result
    streams.stop_host(stream.end)
    return run(*arguments[0], **arguments[1])


def _queue(stream: streams.StreamQueue, run: Callable[..., Any], arguments: Arguments, targets: list[Any]) -> None:
    def compute() -> None:
        for target, value in zip(targets, tree_leaves(run(*arguments[0], **arguments[1])), strict=True):
            if target is not None:
                target.copy_(value)

    stream.defer(compute)


def _try(run: Callable[..., Any], arguments: Arguments, value: int) -> tuple[Any, list[Any]]:
    """What the operator returns, and for each leaf of that the new tensor, or None."""
    originals: dict[int, tuple[Any, Any]] = {}  # by the id of a scratch tensor

    def scratch(each: Any) -> Any:
        if isinstance(each, torch._C.Generator):
            return torch._C.Generator()
        if not isinstance(each, torch.Tensor):
            return each
        made = torch.ops.aten.empty_strided(each.shape, each.stride(), dtype=each.dtype).fill_(value)
        originals[id(made)] = made, each
        return made

    args, kwargs = tree_map(scratch, arguments)
    tried = run(*args, **kwargs)
    for made, original in originals.values():
        if made.shape != original.shape:  # an `out=` that the operator has resized
            original.resize_(made.shape)
    fresh = [
        each if isinstance(each, torch.Tensor) and id(each) not in originals else None for each in tree_leaves(tried)
    ]
    return tree_map(lambda each: originals[id(each)][1] if id(each) in originals else each, tried), fresh


def _snapshot(value: Any, destination: Any) -> Any:
    """The host may overwrite its own tensors before the operator runs."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.clone() if placement.is_on_host(value) and value is not destination else alias(value)


def alias(tensor: Any) -> Any:
    """The same memory, whatever the job later does to the tensor's shape or `data`."""
    return torch.ops.aten.alias.default(tensor)
