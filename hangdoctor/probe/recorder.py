"""One process's recording state. After an error of its own, the probe warns once and stops recording."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

from . import frames, identity, spool, threads, wire
from .spool import Spool

MOST_PERMANENT_BYTES = 4 << 20
MOST_CODES = 20000


class ThreadState:
    """What the hooks of one thread tell each other."""

    def __init__(self, number: int, thread: Optional[threading.Thread]) -> None:
        self.number = number
        self.owner = None if thread is None else weakref.ref(thread)  # an ident is used again after its thread ends
        self.direct: Any = None  # group, options and caller, from a method of ProcessGroup to its kernel
        self.wait_follows = False  # its newest call is synchronous, so the record of its wait replaces RETURNED
        self.awaited_handle = 0  # the id of that call's Work
        self.call = 0  # its newest call
        self.inside = 0  # that call's index on its sequence until the operator returns, else 0
        self.any_source = False  # that call is a receive from any source
        self.waiting_in = 0  # the call that it waits for now
        self.batch_flags = 0  # for its next call
        self.coalescing = False
        self.before_batch = 0  # its newest call when the open batch began
        self.synchronized = (0, 0)  # the call and the device of the last synchronisation that was written
        self.label: Optional[str] = None  # what FSDP makes its calls for
        self.backward: Tuple[int, Tuple[int, ...]] = (-1, ())  # backward pass, key of the stack that began it
        self.bucket = (-1, 0)  # backward pass, calls made in it
        self.bucket_stack: Tuple[int, int, Any] = (0, 0, None)  # theirs, the last slot for which it holds, its `below`
        self.creating: Any = None  # the `Creation` of the group that it is making
        self.store_wait: Optional[Tuple[Any, ...]] = None  # the arguments of the store's method that it is in
        self.timed: Any = None  # how the timing of its newest call has begun, if a GPU's stream waits for that
        self.named = False

    @property
    def busy(self) -> bool:
        """Whether it has begun a call or a batch that the backend may not have got yet."""
        return bool(self.inside) or self.coalescing


class Recorder:
    def __init__(
        self,
        run: str,
        spool_folder: Optional[str],
        install: Callable[[Recorder], None],
        start_background: Callable[[Recorder, Spool], None],
    ) -> None:
        self.run, self.spool_folder = run, spool_folder
        self.observes: List[str] = []
        self.on_fork: List[Callable[[], None]] = []
        self.on_open: List[Callable[[], None]] = []
        self.on_exit: List[Callable[[], None]] = []
        self.gpu_timer: Any = None  # from `timing.py`
        # `trace.py` fills these in.
        self.pending_points: List[int] = []
        self.write_trace: Callable[[Spool, ThreadState], None] = lambda _, __: None
        self.write_counts: Callable[[], None] = lambda: None
        self.stop_tracer: Callable[[], None] = lambda: None
        self._install: Optional[Callable[[Recorder], None]] = install
        self._start_background = start_background
        self._reset()
        os.register_at_fork(after_in_child=threads.after_fork)
        os.register_at_fork(after_in_child=self._forked)

    def _reset(self) -> None:
        self.spool: Optional[Spool] = None  # None before the first group, and after a fault
        self.opened: Optional[Spool] = None
        self.failed = False
        self.local = threads.Local()
        self.threads: Dict[int, ThreadState] = {}  # by ident
        self.signatures: Dict[Any, Any] = {}
        self.callers: Set[Tuple[str, str]] = set()  # file and name of the functions on the stacks of calls
        self.renew_at = 0
        self._stacks: Dict[Tuple[Any, ...], Tuple[int, Any]] = {}
        self._codes: Dict[Tuple[str, str], int] = {}
        self._numbers = itertools.count(1)
        self._thread_numbers = itertools.count()
        self._permanent: List[Tuple[int, int, bytes]] = []
        self._permanent_bytes = self._overruns = 0
        self._opening = threads.RLock()

    def _forked(self) -> None:
        """A child starts with no log, and gets its own if it ever communicates."""
        inherited = self.opened
        self._reset()
        try:
            for forget in self.on_fork:
                forget()
            if inherited:
                inherited.close()
        except Exception:
            self.failed = True

    def end_log(self) -> None:
        """Close the log as if the process had exited. The next call starts a new log."""
        ended = self.opened
        if ended is not None:
            self.end_trace()
            self.attempt(lambda: self.fact("exiting", True, code=0))
            self.opened = None  # another thread may still write to the mapping, so only its lock is given up
            self._forked()
            os.close(ended.fd)

    def end_trace(self) -> None:
        """Write the points that no call has followed."""
        if self.pending_points:
            self.attempt(lambda: self.write_trace(self.spool, self.state()))  # type: ignore[arg-type]

    def open(self) -> bool:
        """Start the log if it has not started. Returns whether the process is being recorded."""
        with self._opening:
            if self.opened is None and not self.failed:
                try:
                    self._open()
                except Exception as error:
                    self.fail(error)
        return self.spool is not None

    def _open(self) -> None:
        folder = self.spool_folder if self.spool_folder and os.access(self.spool_folder, os.W_OK) else spool.root()
        self.spool = self.opened = Spool(folder, os.path.join(self.run, "logs", identity.log_name()))
        install, self._install = self._install, None
        try:
            if install:
                install(self)
        finally:
            self.fact("started", permanent=True, observes=self.observes, **identity.started())
            self._start_background(self, self.opened)
        for action in self.on_open:
            action()

    def fail(self, error: BaseException) -> None:
        """Stop recording. Every hook calls this from its `except`. An error of the job's own is raised again."""
        from_job = not isinstance(error, Exception) or frames.came_from_signal_handler(error)
        if not self.failed:
            self.failed = True
            reason = "the probe %s: %s" % ("was interrupted" if from_job else "failed", frames.summary(error))
            with contextlib.suppress(Exception):
                self.fact("blind", permanent=True, reason=reason)
            self.spool = None
            if not from_job:
                warn(reason + "; the job runs on, unrecorded")
        if from_job:
            raise error

    def attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run some of the probe's own work, if the process is being recorded."""
        if self.spool is not None:
            try:
                return action(*args)
            except Exception as error:
                self.fail(error)
        return None

    def state(self) -> ThreadState:
        try:
            return self.local.state  # type: ignore[no-any-return]
        except AttributeError:
            ident = threads.get_ident()
            # A C++ thread loses its thread-locals whenever it leaves Python, so its state is also kept by ident.
            thread = threads.find(ident)
            if ident not in self.threads or thread is not None:
                self.threads[ident] = ThreadState(next(self._thread_numbers) % 0xFFFF, thread)
            self.local.state = self.threads[ident]
            return self.threads[ident]

    def issued(self) -> int:
        """The id up to which every call has been handed to its backend."""
        states = list(self.threads.values())
        unissued = [each.before_batch if each.coalescing else each.call - 1 for each in states if each.busy]
        return min(unissued or [max([state.call for state in states], default=0)])

    def fact(self, kind: str, permanent: bool = False, **fields: Any) -> int:
        """Write a JSON record and return its id. A permanent one stays in the log however long the job runs."""
        target = self.spool
        if target is None:
            return 0
        fields["type"] = kind
        if fields.get("stack"):
            fields["keep"] = frames.files_to_save(frame[0] for frame in fields["stack"])
        state = getattr(self.local, "state", None)
        thread, payload = state.number if state else 0xFFFF, wire.encode(fields)
        try:
            slot = target.blob(spool.PERMANENT_FACT if permanent else spool.FACT, thread, payload)
        except OverflowError:
            if permanent:
                raise
            return 0
        if permanent and self._permanent_bytes < MOST_PERMANENT_BYTES:
            self._permanent_bytes += len(payload)
            self._permanent.append((slot, thread, payload))
        return slot

    def mark(self, kind: int, call: int, frame: Optional[FrameType] = None, value: int = 0) -> None:
        """Write an event of this thread about an earlier call, with the stack from `frame` if one is given."""
        target = self.spool
        if target is not None:
            stack = 0 if frame is None else self.stack(target, frame)
            target.event(kind, 0, self.state().number, call & wire.LOW_BITS, stack, value)

    def define(self, target: Spool, value: Any) -> int:
        return target.blob(spool.DEFINITION, 0, wire.encode(value)) & wire.LOW_BITS

    def renew(self, target: Spool) -> None:
        """Forget all definitions, so that they are written again. That bounds memory and replaces lost ones."""
        self.renew_at = target.last + target.slots // 4
        self.signatures, self._stacks = {}, {}
        self.repeat_lost_facts(target)

    def repeat_lost_facts(self, target: Spool) -> None:
        overruns = target.word(spool.OVERRUNS_AT)
        if overruns != self._overruns:
            self._overruns = overruns
            for slot, thread, payload in list(self._permanent):
                target.blob(spool.PERMANENT_FACT, thread, b'%s,"at":%d,"again":true}' % (payload[:-1], slot))

    def stack(self, target: Spool, top: Optional[FrameType], below: Tuple[int, ...] = ()) -> int:
        """The id of the stack from `top` outwards. On autograd's thread, `below` keys the stack in `backward()`."""
        if target.last > self.renew_at:
            self.renew(target)
        key: List[Any] = [sys.exc_info()[0], below]
        frame = top
        while frame is not None:  # `frames.key`, without the cost of a call
            key.append(id(frame.f_code))
            key.append(frame.f_lasti)
            frame = frame.f_back
        known = self._stacks.get(tuple(key))
        if known is None:
            walked = frames.walk(top) + frames.walk(frames.backward_caller() if below else None)
            known = self._stacks[tuple(key)] = self._define_stack(target, walked)
        return known[0]

    def _define_stack(self, target: Spool, walked: List[FrameType]) -> Tuple[int, Any]:
        named = [(frame.f_code.co_filename, frame.f_code.co_name) for frame in walked]
        self.callers.update(named)
        value: Dict[str, Any] = {"frames": [[self.code(*name), each.f_lineno] for name, each in zip(named, walked)]}
        if sys.exc_info()[1] is not None:
            value["handling"] = frames.handling()
        # Holding the code objects keeps their ids from being used again.
        return self.define(target, value), [frame.f_code for frame in walked]

    def code(self, filename: str, function: str) -> Any:
        """How a definition names a function."""
        key = filename, function
        if key not in self._codes:
            file = frames.absolute(filename)
            if len(self._codes) >= MOST_CODES:
                return [file, key[1]]
            number = next(self._numbers)
            self.fact("code", permanent=True, id=number, file=file, function=key[1], keep=frames.files_to_save([file]))
            self._codes[key] = number
        return self._codes[key]

    def name_thread(self, state: ThreadState) -> None:
        state.named = True
        self.fact("thread", permanent=state.number < 256, name=threads.name(threads.get_ident()) or "native thread")

    def raised(self, error: BaseException, stack: frames.Frames, **fields: Any) -> None:
        name, message = type(error).__name__, frames.message_of(error)
        self.fact("raised", exception=name, message=message, stack=stack, **fields)


def warn(message: str) -> None:
    if sys.__stderr__ is None:  # it was closed, so descriptor 2 may be any of the job's files by now
        return
    with contextlib.suppress(OSError):
        os.write(2, ("hangdoctor: process %d: %s\n" % (os.getpid(), message)).encode("utf-8", "replace"))
