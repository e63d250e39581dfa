"""Runs what the GPUs of this process have been given, each task as soon as those before it have finished.

A task runs on whichever thread has made it ready, under one lock. A thread that waits for one sleeps.
"""

from __future__ import annotations

import _thread
import os
from collections import deque
from collections.abc import Callable, Iterable

import torch


class Task:
    """`action` begins it. It has finished once `remaining` calls of `advance` have followed."""

    __slots__ = ("action", "remaining", "needs", "followers", "sleepers", "done")

    def __init__(self, action: Callable[[Task], None], remaining: int = 0) -> None:
        self.action: Callable[[Task], None] | None = action
        self.remaining, self.needs, self.done = remaining + 1, 0, False
        self.followers: list[Task] = []
        self.sleepers: list[_thread.LockType] = []


class _SchedulerState:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = _thread.RLock()
        self.ready: deque[Callable[[], None]] = deque()
        self.running: int | None = None  # the thread that is inside `run`
        self.unfinished: set[Task] = set()
        self.error: Exception | None = None  # of a task; as on CUDA, it is raised where the host next waits


state = _SchedulerState()
os.register_at_fork(after_in_child=state.reset)


def submit(task: Task, after: Iterable[Task]) -> Task:
    with state.lock:
        state.unfinished.add(task)
        for earlier in after:
            if not earlier.done:
                task.needs += 1
                earlier.followers.append(task)
        if not task.needs:
            run(lambda: _begin(task))
    return task


def run(action: Callable[[], None]) -> None:
    """Run an action, and all that it makes ready, on plain tensors and outside autograd."""
    with state.lock:
        state.ready.append(action)
        if state.running:
            return
        state.running = _thread.get_ident()
        core = torch._C
        try:
            with core._DisableTorchDispatch(), core.DisableTorchFunction(), core._DisableAutocast():
                with core._AutoDispatchBelowADInplaceOrView():
                    while state.ready:
                        state.ready.popleft()()
        finally:
            state.running = None


def is_inside_kernel() -> bool:
    """Whether this thread computes what a GPU would, and so does not act for the job's host."""
    return not torch._C._len_torch_dispatch_stack() or state.running == _thread.get_ident()


def fail(error: Exception) -> None:
    state.error = state.error or error


def cancel(task: Task) -> None:
    """It counts as finished, whatever it still lacks."""

    def finish() -> None:
        if not task.done:
            task.action, task.remaining = lambda _: None, 1
            advance(task)

    run(finish)


def advance(task: Task) -> None:
    """Only from an action."""
    task.remaining -= 1
    if task.remaining:
        return
    task.done = True
    state.unfinished.discard(task)
    for sleeper in task.sleepers:
        sleeper.release()
    for follower in task.followers:
        follower.needs -= 1
        if not follower.needs:
            state.ready.append(lambda ready=follower: _begin(ready))  # type: ignore[misc]
    task.followers, task.sleepers = [], []


def _begin(task: Task) -> None:
    action, task.action = task.action, None
    assert action is not None
    try:
        action(task)
    except Exception as error:
        fail(error)
    advance(task)


def wait(task: Task, timeout_s: float = -1) -> bool:
    """Returns whether it has finished. A bare lock leaves no frame of `threading` on the waiting thread's stack."""
    if not task.done:
        sleeper = _thread.allocate_lock()
        sleeper.acquire()
        with state.lock:
            task.sleepers.append(sleeper)
        if not task.done:
            sleeper.acquire(timeout=timeout_s)
    if state.error is not None:
        error, state.error = state.error, None
        raise error
    return task.done
