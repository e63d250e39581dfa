"""Tracks callbacks on torch's futures that have not run yet. Each may still make a call, from a backend's thread."""

from __future__ import annotations

from typing import Any, Callable, Dict, List

from . import patching, torch_compat
from .recorder import Recorder

UNKNOWN_CALL = 0
_pending: Dict[int, int] = {}  # by the id of a Callback: the call whose completion runs it


class Callback:
    """Wraps the job's callback. Only the future refers to it, so it stops being pending when the future is freed."""

    def __init__(self, function: Callable[..., Any], call: int) -> None:
        self.function = function
        _pending[id(self)] = call

    def __call__(self, future: Any) -> Any:
        _pending.pop(id(self), None)
        return self.function(future)

    def __del__(self, pending: Dict[int, int] = _pending) -> None:  # at the interpreter's end globals may be gone
        pending.pop(id(self), None)


def install(recorder: Recorder, handles: Dict[int, Any], track: Callable[..., None]) -> None:
    """`handles` has the futures whose calls are known, by their ids, and `track` adds one."""

    def noted(future: Any, function: Any, handle: Any) -> Any:
        """A callback chained to an earlier one is not tracked: until it runs, the earlier is pending or running."""
        if not callable(function) or future.done() or (handle is not None and handle.chained):
            return function
        return Callback(function, UNKNOWN_CALL if handle is None else handle.call)

    def make(original: Any) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            handle = handles.get(id(self))
            callback = recorder.attempt(noted, self, args[0], handle) if len(args) == 1 else None
            result = original(self, *(args if callback is None else [callback]), **kwargs)
            if handle is not None and result is not None:
                recorder.attempt(lambda: track(result, handle.call, consumed=True, chained=True))
            return result

        return method

    recorder.on_fork.append(_pending.clear)
    torch_compat.hide_from_dynamo(Callback.__call__, with_callees=False)
    for name in ("then", "add_done_callback"):
        patching.replace(torch_compat.future_class(), name, make)


def pending() -> List[int]:
    return sorted(set(_pending.copy().values()))
