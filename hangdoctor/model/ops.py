"""What a call asks of the backend."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Any, Literal

from msgspec import Meta

Shape = tuple[int, ...]
_Length = Annotated[int, Meta(ge=0, le=1 << 20)]

SEND, RECV = "send", "recv"
BARRIERS = frozenset({"barrier", "monitored_barrier"})
COLLECTIVES = BARRIERS | {
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "scatter",
}


@dataclass(frozen=True, slots=True)
class Signature:
    """The arguments of a call. Variants such as `all_gather_into_tensor` go by the name of their family."""

    op: str  # SEND, RECV, one of COLLECTIVES, or a name that this release does not know
    group: int  # `GroupOpening.group` of the same process
    dtype: str | None = None  # torch's name without the module: float32
    inputs: tuple[Shape, ...] | None = None  # for a receive, the buffer
    outputs: tuple[Shape, ...] | None = None
    root: int | None = None  # a group rank
    peer: int | None = None  # a group rank; None for a receive from any source
    tag: int | None = None
    reduce_op: str | None = None
    input_splits: tuple[int, ...] | None = None
    output_splits: tuple[int, ...] | None = None
    device: str | None = None  # cpu, cuda:3
    stream: int | None = None
    is_async: bool | None = None
    label: str | None = None  # what torch uses the call for: `gradient bucket 3`
    timeout_s: float | None = None  # its own, or its group's where that was changed after the group was made
    counts_as: str | None = None  # another device type, where one backend object serves both

    @property
    def is_p2p(self) -> bool:
        return self.op in (SEND, RECV)

    @property
    def device_type(self) -> str | None:
        return self.device and self.device.partition(":")[0]

    @property
    def sequence(self) -> str | None:
        """The device type that names its backend object. A group's calls pair only within one of those."""
        return self.counts_as or self.device_type


@dataclass(frozen=True, slots=True)
class SizeLayout:
    """Where a call's own numbers go in a signature whose sizes change from call to call. Tensors come first."""

    tensors: tuple[tuple[Literal["inputs", "outputs"], tuple[_Length, ...]], ...] = ()  # each one's dimensions
    splits: tuple[tuple[Literal["input_splits", "output_splits"], _Length], ...] = ()

    @property
    def count(self) -> int:
        return sum(sum(dimensions) for _, dimensions in self.tensors) + sum(length for _, length in self.splits)

    def filled(self, signature: Signature, numbers: Iterable[Any], no_dimensions: tuple[Any, ...] = ()) -> Signature:
        """The numbers may be columns, for many calls at once. A column of ones then stands for `no_dimensions`."""
        rest = iter(numbers)
        fields: dict[str, Any] = {}
        for name, dimensions in self.tensors:
            fields[name] = tuple(tuple(islice(rest, each)) or no_dimensions for each in dimensions)
        fields.update((name, tuple(islice(rest, length))) for name, length in self.splits)
        return replace(signature, **fields)


def numel(shapes: tuple[Shape, ...] | None) -> int | None:
    """The elements of all those tensors together."""
    return None if shapes is None else sum(math.prod(shape) for shape in shapes)
