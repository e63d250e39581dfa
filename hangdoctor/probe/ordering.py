"""Finds calls of different threads that nothing orders, with vector clocks.

It costs nothing until a second thread communicates. Whatever happened before that moment counts as ordered, since it
was not watched. Starts, joins, queues, futures, events, conditions and semaphores order threads; a lock does not.
"""

from __future__ import annotations

import _thread
import queue
import threading
import weakref
from concurrent import futures
from types import FrameType
from typing import Any, Callable, Dict, Optional, Set, Tuple

from . import frames, torch_compat
from .recorder import Recorder, ThreadState, thread_name

Clock = Dict[int, int]  # per thread, its newest call that is known to lie in the past
MOST_PAIRS = 256
MOST_THREADS = 128
_BLOCKING_FILES = ("threading.py", "queue.py", "_base.py", "thread.py")
_current: Dict[str, Order] = {}
_patched = [False]


def backward_key(state: ThreadState) -> Tuple[int, ...]:
    """On autograd's own thread: the stack that waits in `backward()`. The two take turns, so they count as one."""
    backward = -1 if state.owner else torch_compat.backward_pass()
    if backward != state.backward[0]:
        state.backward = backward, frames.key(frames.backward_caller()) if backward >= 0 else ()
    return state.backward[1]


class Order:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.only: Optional[ThreadState] = None  # the one thread that has communicated so far
        self.active = False
        self.clocks: Dict[int, Clock] = {}  # by ident
        self.objects: Any = weakref.WeakKeyDictionary()
        self.latest: Dict[Tuple[int, int], Tuple[int, ThreadState]] = {}  # by thread and group
        self.unwatched: Set[int] = set()  # threads that were blocked when watching began
        self.reported: Set[Tuple[int, int, bool]] = set()
        _current["order"] = self

    def called(self, state: ThreadState, group: int, call: int) -> None:
        if thread_name(_thread.get_ident()) is None:  # a callback of a future, which its call orders
            return
        if not self.active:
            if self.only is None:
                self.only = state
                return
            self._activate(self.only, call)
        clock = self.clock()
        for (thread, other_group), (earlier, other) in list(self.latest.items()):
            if thread != state.number and clock.get(thread, 0) < earlier:
                self._report(call, earlier, (group, other_group, other.waiting_in == earlier))
        clock[state.number] = call
        self.latest.pop((state.number, group), None)
        self.latest[state.number, group] = call, state
        if len(self.latest) > MOST_THREADS:
            self.latest.pop(next(iter(self.latest)), None)

    def _activate(self, first: ThreadState, call: int) -> None:
        self.active, self.only = True, None
        if first.waiting_in:
            self._report(call, first.waiting_in, (-1, -1, True))
        if not _patched[0]:
            _patched[0] = True
            _patch()
        for ident, frame in frames.of_other_threads().items():
            if any(_is_blocking(each) for each in frames.walk(frame)[:1]):
                self.unwatched.add(ident)

    def _report(self, call: int, earlier: int, key: Tuple[int, int, bool]) -> None:
        if key not in self.reported and len(self.reported) < MOST_PAIRS:
            self.reported.add(key)
            self.recorder.fact("unordered", call=call, earlier_call=earlier, overlapped=key[2])

    def clock(self) -> Clock:
        ident = _thread.get_ident()
        clock = self.clocks.setdefault(ident, {})
        if ident in self.unwatched:  # it was woken by something that we did not see
            self.unwatched.discard(ident)
            for (thread, _), (call, _) in list(self.latest.items()):
                clock[thread] = max(clock.get(thread, 0), call)
        if len(clock) > 2 * MOST_THREADS:
            live = {thread for thread, _ in list(self.latest)}
            clock = self.clocks[ident] = {thread: call for thread, call in clock.items() if thread in live}
        return clock

    def release(self, thing: Any) -> None:
        clock = self.clock()
        if clock:
            _merge(self.objects.setdefault(thing, {}), clock)

    def acquire(self, thing: Any) -> None:
        _merge(self.clock(), self.objects.get(thing) or {})

    def joined(self, thread: threading.Thread) -> None:
        self.acquire(thread)
        _merge(self.clock(), self.clocks.get(thread.ident or 0) or {})

    def began(self, thread: threading.Thread) -> None:
        self.clocks[_thread.get_ident()] = dict(self.objects.get(thread) or {})


def _is_blocking(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(_BLOCKING_FILES)


def _merge(into: Clock, other: Clock) -> None:
    for thread, call in list(other.items()):
        if call > into.get(thread, 0):
            into[thread] = call


def _patch() -> None:
    from concurrent.futures import thread as pool

    work_item = getattr(pool, "_WorkItem", None)
    hooks = [
        (threading.Thread, "start", Order.release, None),
        (threading.Thread, "_bootstrap_inner", Order.began, Order.release),
        (threading.Thread, "join", None, Order.joined),
        (threading.Event, "set", Order.release, None),
        (threading.Event, "wait", None, Order.acquire),
        (threading.Event, "is_set", None, Order.acquire),
        (threading.Condition, "notify", Order.release, None),
        (threading.Condition, "wait", Order.release, Order.acquire),
        (threading.Condition, "wait_for", None, Order.acquire),
        (threading.Barrier, "wait", Order.release, Order.acquire),
        (threading.Semaphore, "release", Order.release, None),
        (threading.BoundedSemaphore, "release", Order.release, None),
        (threading.Semaphore, "acquire", None, Order.acquire),
        (threading.Semaphore, "__enter__", None, Order.acquire),
        (queue.Queue, "put", Order.release, None),
        (queue.Queue, "get", None, Order.acquire),
        (queue.Queue, "task_done", Order.release, None),
        (queue.Queue, "join", None, Order.acquire),
        (futures.Future, "set_result", Order.release, None),
        (futures.Future, "set_exception", Order.release, None),
        (futures.Future, "result", None, Order.acquire),
        (futures.Future, "exception", None, Order.acquire),
        (futures.Future, "done", None, Order.acquire),
        (work_item, "__init__", Order.release, None),
        (work_item, "run", Order.acquire, None),
    ]
    for owner, name, before, after in hooks:
        torch_compat.replace(owner, name, _synchronising(before, after))


def _synchronising(before: Any, after: Any) -> Callable[[Any], Callable[..., Any]]:
    def note(action: Any, thing: Any) -> None:
        order = _current["order"]
        if action and order.active and order.recorder.spool is not None:
            try:
                action(order, thing)
            except TypeError:  # it cannot be hashed, or weakly referred to
                pass
            except Exception as error:
                order.recorder.fail(error)

    def make(original: Any) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            note(before, self)
            try:
                return original(self, *args, **kwargs)
            finally:
                note(after, self)

        return method

    return make
