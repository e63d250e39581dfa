"""Recognises a sampled thread: a library's own, asleep until another wakes it, or waiting for the GPU."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from itertools import takewhile

from hangdoctor.model.facts import ThreadSample
from hangdoctor.model.stacks import PYTHON

# Threads that begin in these never call torch.distributed, and wake no thread that does.
SERVICE_PACKAGES = frozenset(
    """aim clearml codecarbon comet_ml debugpy dvclive execnet mlflow neptune pydevd sentry_sdk swanlab tensorboard
    tensorboardX tqdm trackio wandb""".split()
)
QUEUE_CONSUMERS = (("multiprocessing/queues.py", "_feed"), ("logging/handlers.py", "_monitor"))
SERVICE_FUNCTIONS = (
    *QUEUE_CONSUMERS,
    ("multiprocessing/resource_sharer.py", "_serve"),
    ("utils/data/_utils/pin_memory.py", "_pin_memory_loop"),
    ("_inductor/compile_worker/subproc_pool.py", "_read_thread"),
    ("_inductor/compile_worker/timer.py", "check"),
    ("rich/live.py", "run"),
    ("strategies/launchers/subprocess_script.py", "run"),
    ("testing/_internal/common_distributed.py", "_event_listener"),
)
_SYNCHRONIZERS = ("torch/cuda/__init__.py", "torch/accelerator/__init__.py")
_READS_FROM_GPU = ("item", "tolist", "cpu")


class GpuWait(Enum):
    STREAM = "its current stream"
    DEVICE = "all streams"


def is_service(thread: ThreadSample) -> bool:
    """A library's own background thread, with none of the job's code on it."""
    frames = thread.stack.frames
    if thread.thread is not None or thread.name == "MainThread" or thread.stack.user:
        return False
    entry = next((frame for frame in reversed(frames) if frame.package != PYTHON), None)
    if entry is not None and entry.package in SERVICE_PACKAGES:
        return True
    return any(thread.stack.passes(file, function) for file, function in SERVICE_FUNCTIONS)


def is_anonymous(thread: ThreadSample) -> bool:
    """It was not started through `threading`, and runs nothing but the standard library."""
    return thread.name is None and all(frame.package == PYTHON for frame in thread.stack.frames)


def is_draining_a_queue(thread: ThreadSample) -> bool:
    """A service thread at work on one of the job's own queues. A `join` on that queue or thread will end."""
    return is_service(thread) and not thread.untimed and any(thread.stack.passes(*each) for each in QUEUE_CONSUMERS)


def is_passive(thread: ThreadSample) -> bool:
    """Asleep until another thread of its process wakes it."""
    frames = thread.stack.frames
    if frames and frames[0].function == "_worker" and frames[0].file.endswith("concurrent/futures/thread.py"):
        return True
    inside_library = takewhile(lambda frame: frame.package is not None, frames)
    by_service = any(frame.package in SERVICE_PACKAGES for frame in inside_library)
    return thread.untimed and not by_service and not thread.stack.passes("_inductor/async_compile.py")


def awaited_at_exit(threads: Iterable[ThreadSample]) -> list[ThreadSample]:
    """Those for which Python waits when the script has ended, the user's own first."""
    awaited = (thread for thread in threads if thread.daemon is False and thread.name != "MainThread")
    return sorted(awaited, key=lambda thread: not thread.stack.user)


def gpu_wait(thread: ThreadSample) -> GpuWait | None:
    """What the thread waits for, where its stack shows that it waits for the GPU."""
    top = thread.stack.frames[0] if thread.stack.frames else None
    if top is not None and top.function == "synchronize" and top.file.endswith(_SYNCHRONIZERS):
        return GpuWait.DEVICE
    return GpuWait.STREAM if thread.method in _READS_FROM_GPU else None
