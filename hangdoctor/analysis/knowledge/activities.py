"""What a thread does outside communication, as its stack and the kernel show it, and what to do about that."""

from __future__ import annotations

import re
from enum import Enum

from hangdoctor.analysis.knowledge import stack_patterns, thread_kinds
from hangdoctor.model.facts import ThreadSample
from hangdoctor.model.stacks import Stack

_SLOW = "if it is only slow, let it finish or raise the timeout; otherwise look at the line where it stands"
_WAKER = "find the thread or process that should release or notify it"


class Activity(Enum):
    """`text` follows "the rank is"."""

    STOPPED = "stopped by a signal", "resume it with `kill -CONT {pid}`, and find out what stopped it"
    ENDED_UNSEEN = (
        "outside communication",
        "its node took no stacks before SIGTERM; give all nodes one shared `--dir`, and run it again",
    )
    NO_STACK = (
        "silent and gives no stack",
        "allow ptrace so that py-spy can show where it is; the line shown is its last call",
    )
    BREAKPOINT = "paused at a breakpoint", "remove the breakpoint, or run the job on a terminal"
    LOADER_WORKER = "waiting for a DataLoader worker", "look at what the worker does, or try `num_workers=0`"
    SCRIPT_ENDED = (
        "past the end of the script",
        "make the call on every rank, or drop it, unless it is left to the thread that keeps the rank from exiting",
    )
    GPU = (
        "waiting for the GPU",
        "no call holds it up, so a kernel is slow or never ends: see `nvidia-smi` and `dmesg` on its host",
    )
    STAND_IN_GPU = "waiting for the work on its stand-in GPU", _SLOW
    INPUT = "waiting for input", "answer the prompt by a flag or a variable: nobody can type here"
    RUNNING = "running", _SLOW
    SPINNING = "spinning", "if it is only slow, raise the timeout; otherwise see why this loop never ends"
    DISK = "waiting for a disk", "check the file system that this line uses"
    SAVING = "in `torch.save`", _SLOW
    LOADING = "in `torch.load`", _SLOW
    LOADER = "in its DataLoader", _SLOW
    CHILD = "waiting for a child process", _SLOW
    SOCKET = "waiting on a pipe or socket", _SLOW
    FILE_LOCK = "waiting for a file lock", _WAKER
    QUEUE = "waiting on a queue", _WAKER
    THREAD = "waiting for another thread", _WAKER
    LOCK = "waiting on a lock", _WAKER
    ASLEEP = "asleep", _SLOW

    def __init__(self, text: str, help: str) -> None:
        self.text, self.help = text, help


# The first of these with a file among the innermost frames counts.
_BY_FILE = (
    ((stack_patterns.DATA_LOADER,), Activity.LOADER),
    (("subprocess.py",), Activity.CHILD),
    (("/socket.py", "ssl.py", "http/client.py"), Activity.SOCKET),
    (("filelock/_api.py", "file_baton.py"), Activity.FILE_LOCK),
    (("queue.py", "queues.py"), Activity.QUEUE),
    (("threading.py",), Activity.THREAD),
)
_BY_KERNEL_WAIT = (
    ("tty_read", Activity.INPUT),
    ("sleep", Activity.ASLEEP),
    ("futex", Activity.LOCK),
    ("do_wait", Activity.CHILD),
    ("pipe|sk_wait|poll|select|unix", Activity.SOCKET),
)
_BY_STATE = {"R": Activity.RUNNING, "D": Activity.DISK}


def of_kernel(state: str, kernel_wait: str) -> Activity | None:
    """From the kernel's letter for the thread, and the kernel function in which it sleeps."""
    by_wait = (activity for pattern, activity in _BY_KERNEL_WAIT if re.search(pattern, kernel_wait))
    return _BY_STATE.get(state) or next(by_wait, Activity.ASLEEP if state == "S" else None)


def of_stack(stack: Stack) -> Activity | None:
    """Only where the innermost frames leave no doubt that the thread is not waiting for communication."""
    if stack_patterns.in_debugger(stack):
        return Activity.BREAKPOINT
    if not stack.frames or stack.frames[0].package is None:  # any line of the user's may wait for the GPU
        return None
    if stack_patterns.joins_threads_at_exit(stack):
        return Activity.SCRIPT_ENDED
    if stack_patterns.waits_for_loader_worker(stack):
        return Activity.LOADER_WORKER
    inner = Stack(stack.frames[:8])
    if inner.passes("torch/serialization.py"):
        return Activity.LOADING if stack.passes("torch/serialization.py", "load") else Activity.SAVING
    return next((activity for files, activity in _BY_FILE if any(map(inner.passes, files))), None)


def of_sample(thread: ThreadSample, code: str, state: str, kernel_wait: str, *, busy: bool, on_gpu: bool) -> Activity:
    """For a thread that is known to be in no call. `code` is its line."""
    by_stack, by_kernel = of_stack(thread.stack), of_kernel(state, kernel_wait)
    if by_stack in (Activity.BREAKPOINT, Activity.LOADER_WORKER, Activity.SAVING, Activity.LOADING):
        return by_stack
    if on_gpu and thread_kinds.gpu_wait(thread):
        return Activity.GPU
    if re.search(r"\binput\(|stdin|getpass", code) or by_kernel is Activity.INPUT:
        return Activity.INPUT
    if busy or by_kernel is Activity.RUNNING:
        return Activity.SPINNING
    if by_kernel is Activity.DISK:
        return by_kernel
    if by_stack is not None:
        return by_stack
    if "sleep" in kernel_wait or re.search(r"\bsleep\(", code):
        return Activity.ASLEEP
    if thread.untimed or re.search(r"lock|acquire", code, re.IGNORECASE):
        return Activity.LOCK
    return by_kernel or Activity.ASLEEP
