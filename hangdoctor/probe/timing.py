"""Times the waits that a rank's other records do not: those of a GPU's streams, and those inside DDP.

On NCCL the host runs ahead, so a wait is timed by two CUDA events on the stream that waits. They are read later, on the
job's own threads and only once they have completed. An error here ends the timing, and nothing else.
"""

from __future__ import annotations

import collections
import time
from typing import Any, Callable, Deque, Dict, List, Optional, Tuple

from . import frames, patching, torch_compat, wire
from .cuda import captures
from .recorder import Recorder, ThreadState

# Waits are timed in blocks, and a busy rank leaves blocks out. Ranks that make the same calls choose the same ones.
WAITS_PER_BLOCK = 1 << 14
TIMED_WAITS_PER_S = 250
MOST_UNREAD = 4096
Begun = Tuple[Any, Any]  # the first event, and its stream
_inherited: List[Any] = []  # a forked process must not destroy its parent's events


class GpuTimer:
    def __init__(self, recorder: Recorder, enabled: bool) -> None:
        self.recorder, self.allowed = recorder, enabled
        self._reset()
        recorder.on_fork.append(self._forked)

    def _reset(self) -> None:
        self.enabled = self.allowed
        self.device: Any = None  # the first that a call has used; only its streams are timed
        self.calls: Dict[int, None] = {}  # the newest calls for which a stream waits, and not the host, in order
        self._unread: Deque[Tuple[int, int, Any, Any]] = collections.deque()  # call, flags and both events
        self._spare: List[Any] = []
        self._streams: Dict[int, Any] = {}
        self._previous: Any = None  # the first event of the wait that was read last
        self._clock_us = 0.0  # when the GPU passed that event
        self._waits, self._stride, self._block_began_s = 0, 1, time.monotonic()
        self._flags = wire.AFTER_PAUSE

    def _forked(self) -> None:
        _inherited.append((self._unread, self._spare, self._previous))
        self._reset()

    def add_call(self, call: int) -> None:
        if len(self.calls) > MOST_UNREAD:
            self.calls = dict.fromkeys(list(self.calls)[MOST_UNREAD // 2 :])
        self.calls[call] = None

    def begin(self) -> Optional[Begun]:
        """Call this before the current stream is made to wait. None if this wait is not timed."""
        if not self.enabled or self.device is None:
            return None
        try:
            if self._unread:
                self.read()
            is_timed = self._is_due() and not (captures.running or captures.has_calls)
            stream_id, capturing = torch_compat.stream_of(self.device) if is_timed else (0, False)
            if capturing or not is_timed:
                self._flags = wire.AFTER_PAUSE
                return None
            if stream_id not in self._streams:
                self._streams[stream_id] = torch_compat.torch().cuda.current_stream(self.device)
            stream = self._streams[stream_id]
            self._flags = self._flags & wire.AFTER_PAUSE | (wire.HOST_AHEAD if self._unread else 0)
            return self._event_on(stream), stream
        except Exception as error:
            self._give_up(error)
            return None

    def end(self, begun: Begun, call: int) -> None:
        try:
            flags, self._flags = self._flags, 0
            self._unread.append((call, flags, begun[0], self._event_on(begun[1])))
        except Exception as error:
            self._give_up(error)

    def read(self) -> None:
        """Write the waits that have ended. A query of an event would break a graph capture on any thread."""
        if not self._unread or not self.enabled or not captures.lock.acquire(False):
            return
        try:
            capturing = captures.running or torch_compat.stream_of(self.device)[1]
            while self._unread and not capturing and self._unread[0][3].query():
                self._write(*self._unread.popleft())
        except Exception as error:
            self._give_up(error)
        finally:
            captures.lock.release()

    def _write(self, call: int, flags: int, first: Any, last: Any) -> None:
        if self._previous is not None:
            self._clock_us += self._previous.elapsed_time(first) * 1000
            self._spare.append(self._previous)
        took_us = min(max(int(first.elapsed_time(last) * 1000), 1), wire.LOW_BITS)
        self._previous = first
        self._spare.append(last)
        spool = self.recorder.spool
        if spool is not None:
            spool.event(wire.GPU_WAITED, flags, 0, call & wire.LOW_BITS, int(self._clock_us) & wire.LOW_BITS, took_us)

    def _is_due(self) -> bool:
        self._waits += 1
        block, within = divmod(self._waits, WAITS_PER_BLOCK)
        if not within:
            began_s, self._block_began_s = self._block_began_s, time.monotonic()
            excess = WAITS_PER_BLOCK / TIMED_WAITS_PER_S / max(self._block_began_s - began_s, 0.001)
            self._stride = 1 << int(excess).bit_length()
        return block % self._stride == 0 and len(self._unread) < MOST_UNREAD

    def _event_on(self, stream: Any) -> Any:
        try:
            event = self._spare.pop()
        except IndexError:
            event = torch_compat.torch().cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def _give_up(self, error: Exception) -> None:
        if frames.came_from_signal_handler(error):
            raise error
        self.enabled = False


class DdpWaits:
    """DDP waits in C++: for its buffers before the forward pass, and for its buckets at the end of `backward`."""

    def __init__(self, recorder: Recorder, timer: GpuTimer) -> None:
        self.recorder, self.timer = recorder, timer
        self.backward = -1  # the newest pass that is being timed
        self.call = 0  # its newest call

    def called(self, call: int) -> None:
        """DDP's wait is a final callback of the pass. Ours is queued before it, and queues another behind it."""
        backward = torch_compat.backward_pass()
        if backward >= 0:
            self.call = call
            if backward != self.backward:
                self.backward = backward
                self._after_backward(self._before_buckets)

    def _before_buckets(self) -> None:
        call, began_ns = self.call, time.monotonic_ns()
        begun = self.timer.begin() if call in self.timer.calls else None
        self._after_backward(self._ended, call, began_ns, begun)

    def _after_backward(self, action: Callable[..., None], *args: Any) -> None:
        def callback() -> None:
            self.recorder.attempt(action, *args)

        torch_compat.after_backward(torch_compat.hide_from_dynamo(callback))

    def broadcasting(self, original: Any) -> Callable[..., Any]:
        def broadcast(*args: Any, **kwargs: Any) -> Any:
            state: Optional[ThreadState] = getattr(self.recorder.local, "state", None)
            before, began_ns, begun = (
                state.call if state else 0,
                time.monotonic_ns(),
                self.recorder.attempt(self.timer.begin),
            )
            result = original(*args, **kwargs)
            if state and state.call != before:
                self.recorder.attempt(self._ended, state.call, began_ns, begun)
            return result

        return broadcast

    def _ended(self, call: int, began_ns: int, begun: Optional[Begun]) -> None:
        if call not in self.timer.calls:
            took_us = min((time.monotonic_ns() - began_ns) // 1000, wire.LOW_BITS)
            self.recorder.mark(wire.DDP_WAITED, call, value=took_us)
        elif begun:
            self.timer.end(begun, call)


def install(recorder: Recorder, on_gpus: bool) -> DdpWaits:
    # An earlier torch holds the GIL while it records an event, which blocks once the GPU's queue is full.
    timer = recorder.gpu_timer = GpuTimer(recorder, on_gpus and torch_compat.release() >= (2, 5))
    ddp = DdpWaits(recorder, timer)
    home, public, name = torch_compat.buffer_broadcast_hook()
    if hasattr(home, name) and getattr(public, name, None) is getattr(home, name):
        patching.replace(home, name, ddp.broadcasting)
        setattr(public, name, getattr(home, name))
    for helper in (GpuTimer.begin, GpuTimer.end, GpuTimer.read, DdpWaits._before_buckets):
        torch_compat.hide_from_dynamo(helper)
    return ddp
