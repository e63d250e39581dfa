"""Knows the callbacks on torch's futures that have not run yet. Each may still make a call, from a backend's thread."""

from __future__ import annotations

from typing import Any, Callable, Dict, List

from . import torch_compat

UNKNOWN_CALL = 0
_pending: Dict[int, int] = {}  # by the id of a Callback: the call whose completion runs it


class Callback:
    """Stands in for the job's callback. Only the future holds it, so it also goes when the future does."""

    def __init__(self, function: Callable[..., Any], call: int) -> None:
        self.function = function
        _pending[id(self)] = call

    def __call__(self, future: Any) -> Any:
        _pending.pop(id(self), None)
        return self.function(future)

    def __del__(self, pending: Dict[int, int] = _pending) -> None:  # at the interpreter's end globals may be gone
        pending.pop(id(self), None)


def install() -> None:
    torch_compat.hide_only_itself(Callback.__call__)


def pending() -> List[int]:
    return sorted(set(_pending.copy().values()))


def forget() -> None:
    _pending.clear()
