"""Finds calls of different threads that nothing orders.

A thread's call counts as ordered before all later calls once that thread has signalled anything, or has been joined.
Which thread the signal reached is not asked, since only wrappers on every wait of `threading` and `queue` could tell.
Nothing is wrapped until a second thread communicates, and whatever happened before that moment counts as ordered.
"""

from __future__ import annotations

import threading
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

from . import frames, patching, threads, torch_compat
from .recorder import Recorder, ThreadState

MOST_PAIRS = 256
MOST_THREADS = 128
# By ident: the thread's state, and its newest call on each group that it has made since it last signalled.
_unsignalled: Dict[int, Tuple[ThreadState, Dict[int, int]]] = {}
_patched = [False]


def backward_key(state: ThreadState) -> Tuple[int, ...]:
    """On autograd's own thread, the key of the stack that waits in `backward()`. On other C++ threads it is empty."""
    backward = torch_compat.backward_pass()
    if backward != state.backward[0]:
        state.backward = backward, frames.key(frames.backward_caller()) if backward >= 0 else ()
    return state.backward[1]


class ThreadOrder:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.only: Optional[ThreadState] = None  # the one thread that has communicated so far
        self.active = False
        self.joined_unseen: List[int] = []  # threads whose `join` had begun before it was wrapped
        self.reported: Set[Tuple[int, int, bool]] = set()
        _unsignalled.clear()

    def called(self, state: ThreadState, group: int, call: int) -> None:
        if state.owner is None:  # a C++ thread: autograd alternates with `backward()`, a callback follows its call
            return
        if not self.active:
            if self.only is None:
                self.only = state
                return
            self._activate(self.only, call)
        for ident, (other, calls) in list(_unsignalled.items()):
            if other is not state and not self._was_joined_unseen(ident, other):
                for other_group, earlier in list(calls.items()):
                    self._report(call, earlier, (group, other_group, other.waiting_in == earlier))
        self._remember(state, group, call)

    def _remember(self, state: ThreadState, group: int, call: int) -> None:
        ident = threads.get_ident()
        known = _unsignalled.get(ident)
        if known is None or known[0] is not state:  # an ident is used again after its thread has ended
            known = _unsignalled[ident] = state, {}
        known[1][group] = call
        if len(_unsignalled) > MOST_THREADS:
            _unsignalled.pop(list(_unsignalled)[0], None)

    def _was_joined_unseen(self, ident: int, state: ThreadState) -> bool:
        return ident in self.joined_unseen and (state.owner is None or state.owner() is not threads.find(ident))

    def _activate(self, first: ThreadState, call: int) -> None:
        self.active, self.only = True, None
        if first.waiting_in:
            self._report(call, first.waiting_in, (-1, -1, True))
        if not _patched[0]:
            _patched[0] = True
            _patch()
        for top in frames.of_other_threads().values():
            for frame in frames.walk(top)[:2]:
                if frame.f_globals is vars(threading) and frame.f_code.co_name == "join":
                    self.joined_unseen.append(frame.f_locals["self"].ident)
                elif frame.f_globals is vars(threading) and frame.f_code.co_name == "_shutdown":
                    self.joined_unseen += [thread.ident or 0 for thread in threading.enumerate() if not thread.daemon]

    def _report(self, call: int, earlier: int, key: Tuple[int, int, bool]) -> None:
        if key not in self.reported and len(self.reported) < MOST_PAIRS:
            self.reported.add(key)
            self.recorder.fact("unordered", call=call, earlier_call=earlier, overlapped=key[2])


def _patch() -> None:
    """Queues, events, futures, semaphores and barriers all signal through `Condition.notify`."""
    from concurrent.futures import ThreadPoolExecutor

    patching.replace(threading.Condition, "notify", _notifying)
    patching.replace(threading.Thread, "start", _signalling)
    patching.replace(ThreadPoolExecutor, "submit", _signalling)
    forget = _unsignalled.pop  # a finaliser may join a thread once this module's globals are gone
    patching.after(threading.Thread, "join", lambda thread, *_, **__: forget(thread.ident, None))


def _notifying(original: Any) -> Callable[..., Any]:
    """As `_signalling`, in the fewest steps: every `put` and `get` of a queue comes through here."""
    forget, get_ident = _unsignalled.pop, threads.get_ident

    def notify(self: Any, n: int = 1) -> Any:
        forget(get_ident(), None)
        return original(self, n)

    return notify


def _signalling(original: Any) -> Callable[..., Any]:
    forget, get_ident = _unsignalled.pop, threads.get_ident

    def method(*args: Any, **kwargs: Any) -> Any:
        forget(get_ident(), None)
        return original(*args, **kwargs)

    return method
