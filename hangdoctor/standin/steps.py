"""Counts the steps of training, and holds a rank after the last one that `--steps` asks for.

A step is one round in which each optimizer steps once, or is skipped for an overflow. It counts when the GPU has got
there. Holding the ranks ends their logs at one place in the program; the supervisor lets them go if others need them.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import boot, imports, recording, streams

# Steps that are more than one of torch's: they step several optimizers or none, and communicate afterwards.
OF_FRAMEWORKS = {
    "deepspeed.runtime.engine": ("DeepSpeedEngine._take_model_step",),
    "megatron.core.optimizer.optimizer": (
        "MixedPrecisionOptimizer.step",
        "FP32Optimizer.step",
        "ChainedOptimizer.step",
    ),
    "megatron.core.optimizer.layer_wise_optimizer": ("LayerWiseDistributedOptimizer.step",),
}
consumed = {"batches": 0, "passes": 0}  # `accidents` counts these, for the steps up to the limit


class _Nesting(threading.local):
    in_step = False


class _Rounds:
    """Tells from the order in which optimizers step where one step of training ends."""

    def __init__(self) -> None:
        self.ended = 0
        self._begun = 0
        self._current: list[weakref.ref[Any]] = []
        self._previous: list[weakref.ref[Any]] = []

    def add(self, optimizer: Any) -> None:
        stepped = [each() for each in self._current]
        if not stepped or any(each is None or each is optimizer for each in stepped):
            self.ended, self._begun = self._begun, self._begun + 1
            self._previous, self._current, stepped = self._current, [], []
        self._current.append(weakref.ref(optimizer))
        done = {id(each) for each in (*stepped, optimizer, None)}
        if all(id(each()) in done for each in self._previous):
            self.ended = self._begun


_nesting, _rounds = _Nesting(), _Rounds()
_reported: dict[str, int] = {}
_reached = 0


def install() -> None:
    hooked = torch.optim.Optimizer.profile_hook_step  # each class of optimizer has its `step` wrapped by this
    torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: _counted(hooked(step)))
    scaler = torch.amp.GradScaler
    scaler.step = _counted(scaler.step, lambda _, optimizer, *__, **___: optimizer)
    for module, methods in OF_FRAMEWORKS.items():
        imports.after(module, functools.partial(_count_methods, methods))


def current() -> int:
    """The step that the host is in, from 1."""
    return _rounds.ended + 1


def is_rank() -> bool:
    """False before the first group, and in a rank's children, such as the workers of a DataLoader."""
    recorder = recording.recorder()
    return recorder is not None and recorder.opened is not None


def _count_methods(methods: tuple[str, ...], module: Any) -> None:
    for method in methods:
        owner, name = method.split(".")
        with contextlib.suppress(AttributeError):
            setattr(getattr(module, owner), name, _counted(getattr(getattr(module, owner), name)))


def _counted(step: Any, optimizer_of: Callable[..., Any] = lambda self, *_, **__: self) -> Any:
    @functools.wraps(step)
    def counted(*args: Any, **kwargs: Any) -> Any:
        if _nesting.in_step:
            return step(*args, **kwargs)
        _nesting.in_step = True
        try:
            result = step(*args, **kwargs)
        finally:
            _nesting.in_step = False
        if is_rank():
            _stepped(optimizer_of(*args, **kwargs))
        return result

    return counted


def _stepped(optimizer: Any) -> None:
    before, limit = _rounds.ended, boot.options.get("steps") or math.inf
    _rounds.add(optimizer)
    if _rounds.ended == before:
        return
    if before < limit:
        _reported.update(consumed)
    may_end = _rounds.ended >= limit
    if may_end:
        _prepare_to_be_killed()
    streams.when_reached(functools.partial(_reach, _rounds.ended))
    if may_end and before < limit:
        _write(held=True)
        with contextlib.suppress(OSError), open(boot.options["hold"], "rb") as hold:
            fcntl.flock(hold, fcntl.LOCK_SH)


def _reach(count: int) -> None:
    global _reached
    _reached = max(_reached, count)
    _write(held=False)


def _write(*, held: bool) -> None:
    """Not as a permanent fact, since the newest is all that counts."""
    recording.recorder().fact("steps", count=_reached, held=held, **_reported)


def _prepare_to_be_killed() -> None:
    recorder = recording.recorder()
    recorder.end_trace()
    recorder.attempt(recorder.write_counts)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
