"""Each GPU's own random numbers. As on CUDA, their state is a seed and an offset, and the host's are left alone."""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import dispatch, imports, placement
from .patches import around

HostGenerator = torch.Generator
STATE = struct.Struct("<QQ")
OFFSET_PER_DRAW = 4
_by_address: weakref.WeakValueDictionary[int, DeviceGenerator] = weakref.WeakValueDictionary()


class DeviceGenerator(HostGenerator):  # type: ignore[misc,valid-type]
    """A host generator only so that operators accept it."""

    def __new__(cls, index: int) -> Any:
        return super().__new__(cls)

    def __init__(self, index: int) -> None:
        self.device_index, self.key, self.offset = index, int(super().initial_seed()), 0
        _by_address[self._cdata] = self

    @property
    def device(self) -> Any:
        return placement.Device("cuda", self.device_index)

    def manual_seed(self, seed: int) -> DeviceGenerator:
        self.key, self.offset = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(6), "little")).key

    def initial_seed(self) -> int:
        return self.key

    def get_offset(self) -> int:
        return self.offset

    def set_offset(self, offset: int) -> DeviceGenerator:
        self.offset = int(offset)
        return self

    def get_state(self) -> Any:
        return torch.tensor(list(STATE.pack(self.key, self.offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Any) -> DeviceGenerator:
        if state.numel() not in (STATE.size, STATE.size // 2):  # old checkpoints hold no offset
            raise RuntimeError("RNG state is wrong size")
        self.key, self.offset = STATE.unpack(bytes(state.tolist()).ljust(STATE.size, b"\0"))
        return self

    def clone_state(self) -> DeviceGenerator:
        return self.graphsafe_get_state()

    def graphsafe_get_state(self) -> DeviceGenerator:
        return DeviceGenerator(self.device_index).graphsafe_set_state(self)

    def graphsafe_set_state(self, other: DeviceGenerator) -> DeviceGenerator:
        self.key, self.offset = other.key, other.offset
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Generator, (self.device,), (self.key, self.offset, self.get_state())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.set_state(state[2])

    def draw(self) -> int:
        """A seed for one operator, which may run much later."""
        self.offset += OFFSET_PER_DRAW
        return hash((self.key, self.offset)) % 2**32


class _DefaultGenerators(Sequence[Any]):
    """Made at first use, so that forked ranks differ until they are seeded, as processes on CUDA do."""

    def __init__(self) -> None:
        self.made: dict[int, DeviceGenerator] = {}

    def __len__(self) -> int:
        return placement.gpu_count()

    def __getitem__(self, index: Any) -> Any:
        return self.of(range(len(self))[index])

    def of(self, index: int) -> DeviceGenerator:
        if index not in self.made:
            self.made[index] = DeviceGenerator(index)
            self.made[index].seed()
        return self.made[index]


_defaults = _DefaultGenerators()


class _AnyGeneratorType(type(HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGeneratorType):  # type: ignore[misc,valid-type]
    __module__ = "torch"

    def __new__(cls, device: Any = "cpu") -> Any:
        index = placement.index_of(device)
        return HostGenerator(device) if index is None else DeviceGenerator(index)


def install() -> None:
    torch.Generator = Generator
    torch.cuda.default_generators = _defaults
    torch._C._accelerator_getDefaultGenerator = _defaults.of
    dispatch.adapters.insert(0, _choose)  # innermost: it calls the kernel itself
    imports.after("torch.distributed.tensor._random", _accept_generators_in_shards)


def _ours(generator: Any) -> Any:
    """The dispatcher hands on a new Python object for the same generator."""
    return generator and _by_address.get(generator._cdata, generator)


def _choose(op: Any) -> Any:
    if torch.Tag.nondeterministic_seeded not in op.tags or "_attention_for_cpu" in op._schema.name:
        return None
    position = _generator_position(op)

    def adapt(run: Callable[..., Any], args: Any, kwargs: Any, index: int) -> Callable[..., Any]:
        given = args[position] if position is not None and position < len(args) else kwargs.get("generator")
        source = _ours(given) or _defaults.of(index)
        if not isinstance(source, DeviceGenerator):
            return run
        seed = source.draw()
        return lambda *args, **kwargs: _Drawing(seed).__torch_dispatch__(op, (), args, kwargs)

    return adapt


def _generator_position(op: Any) -> int | None:
    return next((place for place, each in enumerate(op._schema.arguments) if each.name == "generator"), None)


class _Drawing:
    """A dispatch mode that gives its generator to an operator, or else to those that the operator's kernel calls.

    Swapping the state of the host's generator instead would race with the host, when the operator is deferred.
    """

    def __init__(self, seed: int) -> None:
        self.generator = HostGenerator().manual_seed(seed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, position = kwargs or {}, _generator_position(op)
        if position is None and torch.Tag.nondeterministic_seeded in op.tags:
            return self._enter_kernel(op, args, kwargs)
        if position is not None and position < len(args):
            args = (*args[:position], self.generator, *args[position + 1 :])
        elif position is not None:
            kwargs = {**kwargs, "generator": self.generator}
        with torch._C._DisableTorchDispatch():
            return op(*args, **kwargs)

    def _enter_kernel(self, op: Any, args: Any, kwargs: Any) -> Any:
        keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with excluded(keys.Python, False), excluded(keys.PythonTLSSnapshot, False):  # deferred work has modes off
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return op.redispatch(torch._C.DispatchKeySet(keys.CPU), *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)


def _accept_generators_in_shards(module: Any) -> None:
    @around(module.OffsetBasedRNGTracker, "_distribute_region")
    def _(original: Any, tracker: Any, spec: Any, generator: Any = None) -> Any:
        return original(tracker, spec, _ours(generator))
