"""What each of NCCL's calls does to the values. A rank waits only for the ranks whose data it needs."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .communicators import Channel, Steps, through_first

# A barrier is an all-reduce of one element, and meets one of any type.
SCALAR_BYTES = 16
_COMBINE = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


@dataclass(frozen=True)
class Reduction:
    name: str = "SUM"  # as ReduceOp has it
    factor: Any = None  # of PREMUL_SUM

    def prepared(self, tensor: Any) -> bytes:
        return _bytes_of(tensor if self.factor is None else (tensor * self.factor).to(tensor.dtype))

    def of(self, messages: Sequence[bytearray], dtype: Any) -> bytes:
        parts = [_tensor_of(each, dtype) for each in messages]
        if dtype.is_floating_point and dtype.itemsize < 4:
            parts = [part.float() for part in parts]
        total = functools.reduce(_COMBINE.get(self.name, torch.add), parts)
        if self.name == "AVG":
            exact = dtype.is_floating_point or dtype.is_complex
            total = torch.div(total, len(parts), rounding_mode=None if exact else "trunc")
        return _bytes_of(total.to(dtype))


def _bytes_of(tensor: Any) -> bytes:
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.nbytes else b""


def _tensor_of(data: bytearray, dtype: Any) -> Any:
    return torch.frombuffer(data, dtype=dtype) if data else torch.ops.aten.empty([0], dtype=dtype)


def _fill(tensors: Sequence[Any], data: bytearray) -> None:
    start = 0
    for tensor in tensors:
        part, start = data[start : start + tensor.nbytes], start + tensor.nbytes
        tensor.copy_(_tensor_of(part, tensor.dtype).view(tensor.shape))


def barrier(channel: Channel) -> Steps[None]:
    yield from through_first(channel, bytes(SCALAR_BYTES), lambda messages: [bytes(SCALAR_BYTES)] * len(messages))


def all_reduce(channel: Channel, tensor: Any, reduction: Reduction) -> Steps[None]:
    own = reduction.prepared(tensor).ljust(SCALAR_BYTES if tensor.numel() == 1 else 0, b"\0")
    _fill([tensor], (yield from through_first(channel, own, lambda all: [reduction.of(all, tensor.dtype)] * len(all))))


def all_gather(channel: Channel, outputs: Sequence[Any], tensor: Any) -> Steps[None]:
    _fill(outputs, (yield from through_first(channel, _bytes_of(tensor), lambda all: [b"".join(all)] * len(all))))


def reduce_scatter(channel: Channel, output: Any, inputs: Sequence[Any], reduction: Reduction) -> Steps[None]:
    """`inputs` holds a tensor for each rank, or one for all."""
    sizes = [each.nbytes for each in inputs] if len(inputs) == channel.size else [output.nbytes] * channel.size

    def scattered(messages: list[bytearray]) -> list[bytes]:
        total, start, parts = reduction.of(messages, output.dtype), 0, []
        for size in sizes:
            parts.append(total[start : start + size])
            start += size
        return parts

    _fill([output], (yield from through_first(channel, b"".join(map(reduction.prepared, inputs)), scattered)))


def reduce(channel: Channel, tensor: Any, root: int, reduction: Reduction) -> Steps[None]:
    channel.send(root, reduction.prepared(tensor))
    if channel.rank == root:
        messages = []
        for rank in range(channel.size):
            messages.append((yield rank, tensor.nbytes))
        _fill([tensor], bytearray(reduction.of(messages, tensor.dtype)))


def exchange(channel: Channel, sent: dict[int, Any], received: dict[int, Any]) -> Steps[None]:
    """Tensors by peer. Broadcasts, gathers, scatters, all-to-alls and messages all come down to this."""
    payloads: dict[int, bytes] = {}  # a broadcast sends one tensor to all
    for peer, tensor in sent.items():
        if tensor.nbytes:
            channel.send(peer, payloads.get(id(tensor)) or payloads.setdefault(id(tensor), _bytes_of(tensor)))
    for peer, tensor in received.items():
        if tensor.nbytes:
            _fill([tensor], (yield peer, tensor.nbytes))
