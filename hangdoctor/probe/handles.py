"""Records what Python does with each call's handle, a Work or its future: wait, poll or drop. None is kept alive."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable, Dict, Set, Tuple

from . import callbacks, frames, patching, torch_compat, wire
from .recorder import Recorder, ThreadState

METHODS = """
    broadcast allreduce allreduce_coalesced reduce gather scatter barrier send recv recv_anysource
    allgather _allgather_base all_gather_single allgather_coalesced all_gather_single_coalesced
    allgather_into_tensor_coalesced reduce_scatter _reduce_scatter_base reduce_scatter_single
    reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced alltoall alltoall_base all_to_all_single
    gather_single
""".split()


class Handle(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("key", "call", "polls", "consumed", "chained")
    key: int
    call: int
    polls: int  # -1 once a poll has returned true
    consumed: bool  # waited for, seen to be complete or handed on, so freeing it does not drop the call
    chained: bool  # a future that `then` has returned, which completes only after its callback


def waiting(
    recorder: Recorder, call: int, wait: Any, args: Any, kwargs: Any, frame: Any, timeout_ms: int, state: Any = None
) -> Any:
    """Run `wait`, and record its start and end. With no frame it has its call's stack. `state` saves a look-up."""
    spool, timer = recorder.spool, recorder.gpu_timer
    timed = recorder.attempt(timer.begin) if call in timer.calls else None
    if spool is not None:
        try:
            state = state or getattr(recorder.local, "state", None) or recorder.state()
            stack = 0 if frame is None else recorder.stack(spool, frame)
            spool.event(wire.WAITING, 0, state.number, call & wire.LOW_BITS, stack, timeout_ms)
            state.waiting_in = call
        except Exception as error:
            recorder.fail(error)
    try:
        result = wait(*args, **kwargs)
    except BaseException as error:
        recorder.attempt(wait_failed, recorder, call, error)
        raise
    if spool is not None and state is not None:
        try:
            state.waiting_in, sender = 0, 0
            if _any_source and call in _any_source:
                _any_source.discard(call)
                sender = torch_compat.sender_of(args[0]) + 1
            spool.event(wire.WAITED, 0, state.number, call & wire.LOW_BITS, 0, sender)
        except Exception as error:
            recorder.fail(error)
    if timed:
        recorder.attempt(timer.end, timed, call)
    return result


def wait_failed(recorder: Recorder, call: int, error: BaseException) -> None:
    recorder.state().waiting_in = 0
    recorder.mark(wire.WAIT_FAILED, call)
    recorder.raised(error, frames.here(), call=call)


_any_source: Set[int] = set()
_handles: Dict[int, Handle] = {}  # by the id of a Work or of its future


def install(recorder: Recorder) -> None:
    native = torch_compat.native()
    hooks = _Hooks(recorder)
    recorder.on_fork += [_handles.clear, _any_source.clear]
    for name in METHODS:
        patching.replace(native.ProcessGroup, name, hooks.calling)
    patching.after(native.ProcessGroup, "_start_coalescing", lambda *_, **__: recorder.attempt(_coalesce, recorder))
    patching.replace(native.ProcessGroup, "_end_coalescing", hooks.ending_batch)
    patching.replace(native.Work, "wait", hooks.waiting)
    hooks.our_wait = native.Work.wait
    patching.replace(native.Work, "is_completed", hooks.polling)
    for name in ("get_future", "get_future_result", "boxed", "block_current_stream", "synchronize"):
        patching.replace(native.Work, name, hooks.handing_on)
    patching.replace(torch_compat.future_class(), "wait", hooks.waiting)
    callbacks.install(recorder, _handles, hooks.track)
    for helper in (waiting, _Hooks.track, _Hooks.called):
        torch_compat.hide_from_dynamo(helper)


def watch_batches(recorder: Recorder, c10d: Any) -> None:
    """Marks the calls of `batch_isend_irecv`, which on Gloo is a plain loop."""

    def make(original: Any) -> Callable[..., Any]:
        def batch(*args: Any, **kwargs: Any) -> Any:
            recorder.attempt(_enter_batch, recorder)
            try:
                return original(*args, **kwargs)
            finally:
                recorder.attempt(_leave_batch, recorder)

        return batch

    patching.replace(c10d, "batch_isend_irecv", make)


def _enter_batch(recorder: Recorder) -> None:
    recorder.state().batch_flags = wire.BATCHED | wire.OPENS_BATCH


def _coalesce(recorder: Recorder) -> None:
    """Enter a batch whose calls the backend holds back until its end."""
    _enter_batch(recorder)
    state = recorder.state()
    state.before_batch, state.coalescing = state.call, True


def _leave_batch(recorder: Recorder) -> None:
    state = recorder.state()
    state.coalescing, state.batch_flags = False, 0


class _Hooks:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.c10d_globals = vars(torch_compat.c10d())
        self.our_wait: Any = None
        self.plain_group = torch_compat.native().ProcessGroup

    def track(self, work: Any, call: int, consumed: bool = False, chained: bool = False) -> None:
        handle = Handle(work, self.freed)
        handle.key, handle.call, handle.polls, handle.consumed, handle.chained = id(work), call, 0, consumed, chained
        _handles[id(work)] = handle

    def freed(self, handle: Handle, handles: Dict[int, Handle] = _handles) -> None:
        try:
            if handles.pop(handle.key, None) is handle and not handle.consumed:
                self.recorder.mark(wire.DROPPED, handle.call)
        except Exception:  # at the interpreter's end our own globals may be gone
            pass

    def calling(hooks, original: Any) -> Callable[..., Any]:
        recorder, c10d_globals = hooks.recorder, hooks.c10d_globals

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            state = getattr(recorder.local, "state", None) or recorder.attempt(recorder.state)
            if state is None or recorder.spool is None:
                return original(self, *args, **kwargs)
            try:
                caller: Any = sys._getframe(1)
            except ValueError:  # the first frame of its thread
                caller = None
            before, state.direct = state.call, (self, kwargs.get("opts") if kwargs or not args else args[-1], caller)
            try:
                work = original(self, *args, **kwargs)
            finally:
                state.direct = None
            watched = (
                state.wait_follows and state.call != before and getattr(type(work), "wait", None) is hooks.our_wait
            )
            if watched and caller is not None and caller.f_globals is c10d_globals:
                state.awaited_handle = id(work)
            else:
                try:
                    hooks.called(state, before, work, self, args)
                except Exception as error:
                    recorder.fail(error)
            return work

        return method

    def called(self, state: ThreadState, before: int, work: Any, group: Any, args: Tuple[Any, ...]) -> None:
        spool = self.recorder.spool
        if spool is None or state.call == before:
            self.check_unrecorded(group, args)
            return
        if state.wait_follows:
            state.wait_follows = False
            spool.event(wire.RETURNED, 0, state.number, state.call & wire.LOW_BITS)
        if work is not None and getattr(type(work), "wait", None) is not self.our_wait:
            # A handle of another class, whose waits we cannot see.
            spool.event(wire.FUTURE_TAKEN, 0, state.number, state.call & wire.LOW_BITS)
        elif work is not None:
            # Some backends return one handle for a whole batch, and only dummies for its calls.
            self.track(work, state.call, state.coalescing)
            if state.any_source:
                _any_source.add(state.call)

    def check_unrecorded(self, group: Any, args: Tuple[Any, ...]) -> None:
        """A call went past our kernel. Unless its tensors were fake, another library has replaced the kernel."""
        first = args[0] if args else None
        while isinstance(first, list) and first:
            first = first[0]
        real = type(first) is torch_compat.torch().Tensor and not first.is_meta  # type: ignore[union-attr]
        if real and self.recorder.spool and type(group) is self.plain_group and not torch_compat.in_dispatch_mode():
            raise RuntimeError("a call went past the dispatcher hook, which another library may have replaced")

    def ending_batch(hooks, original: Any) -> Callable[..., Any]:
        recorder = hooks.recorder

        def mark(kind: int) -> None:
            """Ending a batch blocks while its first connections are made."""
            state = recorder.state()
            if state.batch_flags == wire.BATCHED:
                recorder.mark(kind, state.call)

        def leave(work: Any) -> None:
            state = recorder.state()
            mark(wire.ENDED_BATCH)
            if work is not None and state.batch_flags == wire.BATCHED:
                hooks.track(work, state.call)
            _leave_batch(recorder)

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            work = None
            recorder.attempt(mark, wire.ENDING_BATCH)
            try:
                work = original(self, *args, **kwargs)
                return work
            finally:
                recorder.attempt(leave, work)

        return method

    def waiting(hooks, original: Any) -> Callable[..., Any]:
        recorder, c10d_globals = hooks.recorder, hooks.c10d_globals

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            handle = _handles.get(id(self))
            if handle is None:
                state = getattr(recorder.local, "state", None)
                if state is None or state.awaited_handle != id(self):
                    return original(self, *args, **kwargs)
                state.awaited_handle = 0
                return waiting(recorder, state.call, original, (self, *args), kwargs, None, 0, state)
            handle.consumed = True
            timeout_ms = (recorder.attempt(_timeout_ms, args, kwargs) or 0) if args or kwargs else 0
            caller = sys._getframe().f_back
            frame = None if caller is None or caller.f_globals is c10d_globals else caller
            result = waiting(recorder, handle.call, original, (self, *args), kwargs, frame, timeout_ms)
            _handles.pop(id(self), None)
            return result

        return method

    def polling(hooks, original: Any) -> Callable[..., Any]:
        recorder = hooks.recorder

        def method(self: Any) -> Any:
            result = original(self)
            handle = _handles.get(id(self))
            if handle is not None and handle.polls >= 0:
                handle.polls += 1
                if result or handle.polls & (handle.polls - 1) == 0:  # a busy loop must not flood the log
                    recorder.attempt(recorder.mark, wire.POLLED, handle.call, sys._getframe().f_back, int(result))
                if result:
                    handle.consumed, handle.polls = True, -1
            return result

        return method

    def handing_on(hooks, original: Any) -> Callable[..., Any]:
        def follow(handle: Handle, result: Any) -> None:
            if not handle.consumed:
                handle.consumed = True
                hooks.recorder.mark(wire.FUTURE_TAKEN, handle.call)
            if isinstance(result, torch_compat.future_class()) and handle.call not in _any_source:
                hooks.track(result, handle.call, True)

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            handle = _handles.get(id(self))
            if handle is not None:
                hooks.recorder.attempt(follow, handle, result)
            return result

        return method


def _timeout_ms(args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> int:
    timeout = args[0] if args else kwargs.get("timeout")
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout  # type: ignore[union-attr]
    return min(max(int(seconds * 1000), 0), wire.LOW_BITS) if isinstance(seconds, (int, float)) else 0
