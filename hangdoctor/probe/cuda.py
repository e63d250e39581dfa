"""Records when the job captures a CUDA graph or synchronises with a GPU, and turns on the Flight Recorder."""

from __future__ import annotations

from typing import Any, Callable, Set

from . import patching, threads, torch_compat, wire
from .recorder import Recorder, ThreadState


class Captures:
    """Querying a CUDA event from any thread breaks a graph capture, so no capture begins while `lock` is held."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threads.RLock()
        self.running: Set[int] = set()
        self.has_calls = False  # some call has been captured, and now runs unseen at each replay


captures = Captures()


def install(recorder: Recorder) -> None:
    recorder.on_fork.append(captures.forget)
    for graph in torch_compat.graph_classes():
        patching.before(graph, "capture_begin", _beginning)
        patching.replace(graph, "capture_end", _ending)
    for name in torch_compat.SYNCHRONIZERS:
        patching.replace(torch_compat.torch()._C, name, lambda original: _synchronizing(recorder, original))
    torch_compat.start_flight_recorder()


def _beginning(graph: Any, *_: Any, **__: Any) -> None:
    with captures.lock:
        captures.running.add(id(graph))


def _ending(original: Any) -> Callable[..., Any]:
    def end(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        finally:
            captures.running.discard(id(self))

    return end


def _synchronizing(recorder: Recorder, original: Any) -> Callable[..., Any]:
    def note(state: ThreadState, issued: int, args: Any) -> None:
        device = torch_compat.synchronized_device(args)
        if device is not None and state.synchronized != (issued, device):
            state.synchronized = issued, device
            recorder.mark(wire.SYNCHRONIZED, issued, value=device)

    def synchronize(*args: Any, **kwargs: Any) -> Any:
        state = getattr(recorder.local, "state", None)
        issued = recorder.attempt(recorder.issued) if state else 0
        result = original(*args, **kwargs)
        if issued:
            recorder.attempt(note, state, issued, args)
            recorder.attempt(recorder.gpu_timer.read)
        return result

    return synchronize
