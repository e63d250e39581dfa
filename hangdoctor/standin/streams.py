"""The order of work on each stream, and the places at which the host waits for it.

Two things are followed. The unfinished tasks decide what may run now. The calls that a stream has been made to wait
for, finished or not, go into the recording, so that it holds the same whatever the timing was.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from . import placement, recording, scheduler
from .scheduler import Task

LAUNCH_QUEUE = 1024  # CUDA blocks the host once about this many launches are outstanding
MOST_PROMISED = 1024
PATIENCE_S, MOST_PATIENCE_S = 0.25, 20.0


class LaunchQueue:
    """Work that finishes in the order of its launch. The host blocks while too much of it is outstanding."""

    def __init__(self) -> None:
        self._ends: deque[StreamPoint] = deque()

    def add(self, end: StreamPoint) -> None:
        self._ends.append(end)

    def make_room(self) -> None:
        with scheduler.state.lock:
            while self._ends and self._ends[0].is_reached:
                self._ends.popleft()
            oldest = self._ends[0] if len(self._ends) >= LAUNCH_QUEUE else StreamPoint()
        _record_stop((launch for launch, _ in oldest.awaited.values() if not launch.task.done), for_room=True)
        for task in oldest.tasks:
            scheduler.wait(task)


@dataclass(eq=False)
class CallQueue:
    """The calls of one communicator, which run in the order of issue."""

    gpu: int
    launched: LaunchQueue = field(default_factory=LaunchQueue)
    last: Launch | None = None
    last_needed: Launch | None = None  # the last one that does more than receive
    known_done: int = 0  # the host has waited for the launches up to this number
    follows: dict[CallQueue, int] = field(default_factory=dict)  # its last launch starts after these of other queues


@dataclass(eq=False)
class Launch:
    """A call, or a batch of them."""

    queue: CallQueue
    number: int
    call: int  # its id in the recording
    task: Task
    follows: dict[CallQueue, int]


Awaited = dict[CallQueue, tuple[Launch, int]]  # the newest launch of each queue, and the stack of the wait for it


@dataclass(frozen=True)
class StreamPoint:
    """A place in a stream, as an event remembers it."""

    tasks: tuple[Task, ...] = ()
    awaited: Awaited = field(default_factory=dict)

    @property
    def is_reached(self) -> bool:
        return all(task.done for task in self.tasks)


class StreamQueue:
    def __init__(self, gpu: int, number: int) -> None:
        self.gpu, self.number = gpu, number
        self.end = StreamPoint()
        self._launched = LaunchQueue()
        self._deferred: Task | None = None

    def wait_for(self, point: StreamPoint, stack: int | None = None) -> None:
        """What is put on this stream from now on starts after that point. `stack` is by default the caller's."""
        with scheduler.state.lock:
            awaited = dict(self.end.awaited)
            for queue, (launch, _) in point.awaited.items():
                if launch.number > max(queue.known_done, awaited[queue][0].number if queue in awaited else 0):
                    stack = recording.stack_id() if stack is None else stack
                    awaited = {q: own for q, own in awaited.items() if own[0].number > launch.follows.get(q, 0)}
                    awaited[queue] = launch, stack
            tasks = dict.fromkeys(task for task in (*self.end.tasks, *point.tasks) if not task.done)
            self.end = StreamPoint(tuple(tasks), awaited)

    def is_free(self) -> bool:
        """Whether an operator can run now. It is worth a short wait, as deferring one costs as much as running it."""
        tasks = self.end.tasks
        if not tasks:
            return True
        if self._deferred is not None and not self._deferred.done:
            return False
        deadline_s = time.monotonic() + _process.patience_s
        if not all(scheduler.wait(task, max(deadline_s - time.monotonic(), 0)) for task in tasks):
            return False
        self.wait_for(StreamPoint())
        return True

    def defer(self, action: Callable[[], None]) -> None:
        self._launched.make_room()
        with scheduler.state.lock:
            self._deferred = scheduler.submit(Task(lambda _: action()), self.end.tasks)
            self.end = StreamPoint((self._deferred,), self.end.awaited)
            self._launched.add(self.end)

    def launch(self, queue: CallQueue, task: Task, call: int, *, needed_by_peers: bool) -> Launch:
        """Queue a call after what this stream holds. The stream does not wait for it."""
        with scheduler.state.lock:
            earlier = queue.last
            scheduler.submit(task, (*self.end.tasks, *([earlier.task] if earlier else [])))
            queue.last = Launch(queue, earlier.number + 1 if earlier else 1, call, task, queue.follows)
            queue.last_needed = queue.last if needed_by_peers else queue.last_needed
            queue.launched.add(end_of(queue.last))
            _process.queues.add(queue)
            return queue.last

    def record_order(self, queue: CallQueue, call: int) -> None:
        """Record which calls the next one on that queue starts after, where nothing else implies it."""
        for other, (launch, stack) in self.end.awaited.items():
            if other is not queue and launch.number > max(other.known_done, queue.follows.get(other, 0)):
                recording.starts_after(call, launch.call, stack)
                queue.follows = {**queue.follows, other: launch.number}


class _ProcessStreams:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.streams: dict[tuple[int, int], StreamQueue] = {}
        self.queues: set[CallQueue] = set()
        self.promised: dict[int, tuple[Any, Launch]] = {}
        self.patience_s = PATIENCE_S


class _ChosenStreams(threading.local):
    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}  # by GPU


_process, chosen = _ProcessStreams(), _ChosenStreams()
os.register_at_fork(after_in_child=_process.reset)


def numbered(gpu: int, number: int) -> StreamQueue:
    return _process.streams.get((gpu, number)) or _process.streams.setdefault((gpu, number), StreamQueue(gpu, number))


def current(gpu: int | None = None) -> StreamQueue:
    gpu = placement.current.device if gpu is None else gpu
    return numbered(gpu, chosen.numbers.get(gpu, 0))


def expect_ranks(count: int) -> None:
    """With more ranks than cores, each is slower to answer."""
    crowding = count / len(os.sched_getaffinity(0))
    _process.patience_s = min(max(_process.patience_s, PATIENCE_S * crowding), MOST_PATIENCE_S)


def end_of(launch: Launch) -> StreamPoint:
    return StreamPoint((launch.task,), {launch.queue: (launch, 0)})


def promise(tensors: Iterable[Any], launch: Launch) -> None:
    """A call's future is complete at once, and whatever stream next uses these results waits for the call."""
    for storage in filter(lambda each: each is not None, map(placement.storage_of, tensors)):
        _process.promised[storage._cdata] = storage, launch
    while len(_process.promised) > MOST_PROMISED:
        del _process.promised[next(iter(_process.promised))]


def using(values: Iterable[Any], gpu: int) -> StreamQueue:
    """The stream on which those tensors are about to be used."""
    stream = current(gpu)
    if _process.promised:
        for storage in map(placement.storage_of, placement.tensors_in(values)):
            if promised := _process.promised.pop(getattr(storage, "_cdata", 0), None):
                stream.wait_for(end_of(promised[1]))
    return stream


def when_reached(action: Callable[[], None]) -> None:
    """Run an action once the current stream has got here: at once, or later on another thread."""
    scheduler.submit(Task(lambda _: action()), current().end.tasks)


def stop_host(point: StreamPoint | None = None) -> None:
    """Block until that point has been reached; by default the end of the current stream."""
    point = point or current().end
    launches = [launch for launch, _ in point.awaited.values() if launch.number > launch.queue.known_done]
    _record_stop(launches, for_room=False)
    for task in point.tasks:
        scheduler.wait(task)
    for launch in launches:
        launch.queue.known_done = max(launch.queue.known_done, launch.number)


def stop_to_read(tensor: Any) -> None:
    gpu = placement.gpu_of(tensor)
    if gpu is not None and not scheduler.is_inside_kernel():
        stop_host(using([tensor], gpu).end)


def joined(points: Iterable[StreamPoint]) -> StreamPoint:
    scratch = StreamQueue(0, -1)
    for point in points:
        scratch.wait_for(point, 0)
    return scratch.end


def end_of_device(gpu: int) -> StreamPoint:
    calls = [end_of(queue.last) for queue in list(_process.queues) if queue.last and queue.gpu == gpu]
    return joined([*(each.end for each in list(_process.streams.values()) if each.gpu == gpu), *calls])


def end_of_process() -> StreamPoint:
    """All that another rank may need. A receive that was only posted ahead is left out."""
    return joined(end_of(queue.last_needed) for queue in list(_process.queues) if queue.last_needed)


def abandon(queues: Iterable[CallQueue]) -> None:
    """Nothing waits for their calls any more."""
    for queue in queues:
        _process.queues.discard(queue)
        queue.known_done = queue.last.number if queue.last else 0


def _record_stop(launches: Iterable[Launch], *, for_room: bool) -> None:
    stack = None
    for launch in launches:
        stack = recording.stack_id() if stack is None else stack
        recording.host_stops(launch.call, stack, for_room=for_room)
