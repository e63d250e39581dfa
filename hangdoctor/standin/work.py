"""The handles of calls. As on NCCL, a wait blocks the current stream, and the host only in a barrier or with a timeout.

A handle that torch's C++ holds works only while its Python object lives, so we keep those, but none that the job holds.
"""

from __future__ import annotations

import datetime
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import patches, scheduler, streams
from .streams import Launch

_native = torch._C._distributed_c10d
_kept: deque[StandInWork] = deque(maxlen=4096)
_of_reducers: dict[int, Any] = {}  # the newest that DDP's `Join` has given to each
_METHODS = (
    "allreduce",
    "allgather",
    "all_gather",
    "alltoall",
    "all_to_all",
    "reduce",
    "broadcast",
    "gather",
    "scatter",
)


class _PythonCall(threading.local):
    arguments: tuple[Any, ...] | None = None  # of the method of ProcessGroup that this thread is in


_python_call = _PythonCall()


class StandInWork(dist.Work):  # type: ignore[misc]
    """The methods that the probe records are replaced on the base class, since an override here would hide them."""

    def __init__(self, launch: Launch | None, timeout: datetime.timedelta, *, is_barrier: bool = False) -> None:
        """`launch` is None for a call that waits for the end of its batch. `timeout` is its group's."""
        super().__init__()
        self.launch, self.group_timeout, self.is_barrier = launch, timeout, is_barrier
        self.outputs: list[Any] = []
        self.is_kept = False
        self.is_synchronous = False

    def finish_synchronous(self) -> None:
        self.is_synchronous = True
        self._block_stream(0)
        self._block_host(None)

    def _wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._block_stream()
        self._block_host(timeout)
        self._release()
        return True

    def _release(self) -> None:
        """torch's C++ does not ask for the results again, and we may keep the handle for long."""
        if self.is_kept:
            self.outputs = []

    def _block_stream(self, stack: int | None = None) -> None:
        if self.launch is not None:
            streams.current(self.launch.queue.gpu).wait_for(streams.end_of(self.launch), stack)

    def _block_host(self, timeout: datetime.timedelta | None) -> None:
        timeout = timeout or (self.group_timeout if _waits_block() else None)
        if self.launch is None or not (self.is_barrier or timeout):
            return
        tasks = streams.current(self.launch.queue.gpu).end.tasks if self.is_barrier else ()
        if not all(
            scheduler.wait(task, timeout.total_seconds() if timeout else -1) for task in (self.launch.task, *tasks)
        ):
            streams.abandon([self.launch.queue])
            raise dist.DistBackendError(f"Timed out: the collective operation ran for {timeout} before timing out")

    def _is_completed(self) -> bool:
        return self.launch is None or self.launch.task.done

    def _future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self.outputs)
        if self.launch is not None:
            streams.promise(self.outputs, self.launch)
        self._release()
        return future

    def result(self) -> list[Any]:
        return self.outputs

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        return None


def _waits_block() -> bool:
    return os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").lower() in ("1", "y", "yes", "t", "true")


def is_from_python() -> bool:
    """Whether the job itself, and not torch's C++, is making the call."""
    return _python_call.arguments is not None


def reduce_op() -> Any:
    """The ReduceOp that the job has passed to this call, or None."""
    options = (getattr(each, "reduceOp", each) for each in _python_call.arguments or ())
    kinds = (dist.ReduceOp(each) if type(each) is dist.ReduceOp.RedOpType else each for each in options)
    return next((each for each in kinds if isinstance(each, dist.ReduceOp)), None)


def premultiplier() -> Any:
    """The factor of this call's PREMUL_SUM. Up to torch 2.14 an operator's own argument does not give it away."""
    given = reduce_op()
    return None if given is None else given.__getstate__()[1]


def hand_out(handle: StandInWork) -> Any:
    """The handle as an operator returns it."""
    _kept.append(handle)
    handle.is_kept = True
    return _boxed(handle)


_boxed = dist.Work.boxed


def _replace(owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """pybind11 takes a replaced method for an override, unless the running frame has the method's name."""
    if hasattr(owner, name):
        method = make(getattr(owner, name))
        method.__code__ = method.__code__.replace(co_name=name)
        setattr(owner, name, method)


def _for_our_handles(ours: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    def make(original: Any) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return (ours if isinstance(self, StandInWork) else original)(self, *args, **kwargs)

        return method

    return make


def _calling(original: Any) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer, _python_call.arguments = _python_call.arguments, (*args, *kwargs.values())
        try:
            handle = original(self, *args, **kwargs)
        finally:
            _python_call.arguments = outer
        if not isinstance(handle, StandInWork):
            return handle
        with scheduler.state.lock:
            _kept.pop() if _kept[-1] is handle else _kept.remove(handle)
        handle.is_kept = False
        return None if handle.is_synchronous else handle

    return method


def install() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "wait": StandInWork._wait,
        "synchronize": StandInWork._block_stream,
        "block_current_stream": StandInWork._block_stream,
        "is_completed": StandInWork._is_completed,
        "get_future": StandInWork._future,
        "boxed": hand_out,
    }
    for name, ours in methods.items():
        _replace(dist.Work, name, _for_our_handles(ours))
    for name in list(vars(_native.ProcessGroup)):
        if name.lstrip("_").startswith((*_METHODS, "send", "recv", "barrier", "monitored_barrier")):
            _replace(_native.ProcessGroup, name, _calling)

    @patches.around(_native.Reducer, "_set_forward_pass_work_handle")
    def keep(original: Any, reducer: Any, handle: Any, *args: Any) -> None:
        _of_reducers[id(reducer)] = handle
        original(reducer, handle, *args)
