"""Records how a process ends: the exception that nothing caught, or the line that chose to exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Any, Callable, Dict, Optional

from . import frames, models, patching, store_use, threads
from .recorder import Recorder


def install(recorder: Recorder) -> None:
    exits = _Exits(recorder)
    recorder.on_open.append(exits.begin)
    atexit.register(exits.leave)
    patching.before(sys, "excepthook", exits.process_hook)
    patching.before(threading, "excepthook", exits.thread_hook)
    patching.replace(sys, "exit", lambda original: exits.exiting(original, False))
    patching.replace(os, "_exit", lambda original: exits.exiting(original, True))


def watch_start(recorder: Recorder) -> None:
    """Start a log for a rank that raises before `init_process_group`, which would otherwise only be missing."""
    pid = os.getpid()

    def hook(kind: Any, error: BaseException, traceback: Any) -> None:
        unrecorded = recorder.opened is None and os.getpid() == pid and not hasattr(sys, "ps1")
        has_torch = hasattr(sys.modules.get("torch"), "nn")
        if unrecorded and isinstance(error, Exception) and has_torch and recorder.open():
            recorder.attempt(_Exits(recorder).crash, error)

    if "RANK" in os.environ and "MASTER_PORT" in os.environ:
        patching.before(sys, "excepthook", hook)


class _Exits:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.reset()

    def reset(self) -> None:
        self.pid = os.getpid()
        self.crashed = self.left = False
        self.request: Dict[str, Any] = {}
        self.request_call = 0

    def begin(self) -> None:
        self.reset()
        # A child of multiprocessing never calls the excepthook, but runs finalisers while the exception is raised.
        util, process = sys.modules.get("multiprocessing.util"), sys.modules.get("multiprocessing.process")
        if util and process and getattr(process, "_parent_process", None) is not None:
            util.Finalize(None, lambda: self.recorder.attempt(self.crash, sys.exc_info()[1]), exitpriority=1000)

    def crash(self, error: Optional[BaseException]) -> None:
        if error is not None and not isinstance(error, SystemExit) and not self.crashed:
            self.crashed = True
            self.uncaught(error, "process")
            models.report_unfinished(self.recorder, ())

    def uncaught(self, error: BaseException, ends: str) -> None:
        self.recorder.state()
        self.recorder.raised(error, frames.raised_at(error.__traceback__), ends=ends, cause=_cause(error))

    def process_hook(self, kind: Any, error: BaseException, traceback: Any) -> None:
        if not hasattr(sys, "ps1"):  # at a prompt the process lives on
            self.recorder.attempt(self.crash, error)

    def thread_hook(self, args: Any) -> None:
        if args.exc_value is not None and not isinstance(args.exc_value, SystemExit):
            self.recorder.attempt(self.uncaught, args.exc_value, "thread")

    def exiting(self, original: Any, at_once: bool) -> Callable[..., Any]:
        def note(status: Any) -> None:
            if not at_once and threads.get_ident() != threads.main_ident:
                return  # that only ends the thread
            code = status if isinstance(status, int) else int(status is not None)  # `exit("text")` gives 1
            stack, call = frames.here(), self.recorder.state().call
            # multiprocessing ends every child with its own exit, which must not hide the job's.
            if not (self.request and self.request_call == call and "multiprocessing" in stack[0][0]):
                self.request, self.request_call = {"code": int(code), "stack": stack}, call
            if code:
                self.crash(sys.exc_info()[1])

        def exit(*args: Any, **kwargs: Any) -> Any:
            if self.pid == os.getpid():
                self.recorder.attempt(note, args[0] if args else kwargs.get("status"))
                if at_once:
                    self.leave()
            return original(*args, **kwargs)

        return exit

    def leave(self) -> None:
        if self.pid == os.getpid() and not self.left:
            self.left = True
            self.recorder.attempt(self._exit_fact)
            for action in self.recorder.on_exit:
                action()

    def _exit_fact(self) -> None:
        # If the job has replaced our excepthook, the uncaught exception is still in `sys.last_value`.
        last = getattr(sys, "last_value", None)
        traceback = getattr(last, "__traceback__", None)
        if traceback is not None and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1"):
            self.crash(last)
        if not self.crashed:
            models.report_unfinished(self.recorder, [sys._getframe(), *frames.of_other_threads().values()])
        store_use.report(self.recorder)
        self.recorder.gpu_timer.read()
        self.recorder.stop_tracer()
        self.recorder.end_trace()
        self.recorder.write_counts()
        request = self.request if self.request_call == self.recorder.state().call else {}
        self.recorder.fact("exiting", True, **({"code": 1} if self.crashed else request))


def _cause(error: BaseException) -> Optional[str]:
    """The first exception of a chain, if it is another one."""
    first = error
    for _ in range(16):
        first = first.__cause__ or first.__context__ or first
    return None if first is error else frames.summary(first, 400)
