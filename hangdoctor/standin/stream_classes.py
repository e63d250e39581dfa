"""The streams and events that the job sees, in `torch.cuda`, `torch.accelerator` and `torch` itself."""

from __future__ import annotations

import itertools
import time
from typing import Any

import torch

from . import placement, streams
from .streams import StreamPoint

CUDA = 1  # as c10 numbers the types of device
_numbers = itertools.count(1)


def _gpu(device: Any) -> int:
    index = placement.index_of(device)
    return placement.current.device if index is None or index < 0 else index


class CudaStream:
    device_type = CUDA

    def __init__(self, device: Any = None, priority: int = 0, **known: Any) -> None:
        self.device_index = _gpu(known.get("device_index", device))
        self.stream_id = self.cuda_stream = known["stream_id"] if "stream_id" in known else next(_numbers)
        self.priority = priority
        self._outer: list[tuple[CudaStream, CudaStream]] = []

    @property
    def device(self) -> Any:
        return placement.Device("cuda", self.device_index)

    @property
    def queue(self) -> streams.StreamQueue:
        return streams.numbered(self.device_index, self.stream_id)

    def wait_event(self, event: CudaEvent) -> None:
        event.wait(self)

    def wait_stream(self, stream: CudaStream) -> None:
        self.queue.wait_for(stream.queue.end)

    def record_event(self, event: CudaEvent | None = None) -> CudaEvent:
        event = event or CudaEvent()
        event.record(self)
        return event

    def query(self) -> bool:
        return self.queue.end.is_reached

    def synchronize(self) -> None:
        streams.stop_host(self.queue.end)

    def is_capturing(self) -> bool:
        return False

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def __enter__(self) -> CudaStream:
        self._outer.append((_current_stream(self.device_index), _current_stream()))
        _set_stream(self.stream_id, self.device_index)
        return self

    def __exit__(self, *_: object) -> None:
        for outer in self._outer.pop():
            _set_stream(outer.stream_id, outer.device_index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CudaStream) and self.queue is other.queue

    def __hash__(self) -> int:
        return hash((self.device_index, self.stream_id))

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class CudaEvent:
    cuda_event = event_id = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        self.device: Any = None
        self._point, self._recorded_s = StreamPoint(), 0.0

    def record(self, stream: CudaStream | None = None) -> None:
        stream = stream or _current_stream()
        self.device, self._point, self._recorded_s = stream.device, stream.queue.end, time.perf_counter()

    def wait(self, stream: CudaStream | None = None) -> None:
        (stream.queue if stream else streams.current()).wait_for(self._point)

    def query(self) -> bool:
        return self._point.is_reached

    def synchronize(self) -> None:
        streams.stop_host(self._point)

    def elapsed_time(self, end_event: CudaEvent) -> float:
        """By the host's clock, and never 0, since jobs divide by it."""
        return max((end_event._recorded_s - self._recorded_s) * 1000, 0.001)


def _current_stream(device: Any = None) -> CudaStream:
    queue = streams.current(_gpu(device))
    return CudaStream(stream_id=queue.number, device_index=queue.gpu)


def _set_stream(stream_id: int, device_index: int, device_type: int = CUDA) -> None:
    placement.current.device = device_index
    streams.chosen.numbers[device_index] = stream_id


def _synchronize(device: Any = None) -> None:
    streams.stop_host(streams.end_of_device(_gpu(device)))


def install() -> None:
    for module in (torch, torch.cuda, torch.cuda.streams):
        module.Stream, module.Event = CudaStream, CudaEvent
    vars(torch._C).update(
        _cuda_getCurrentStream=lambda device: (streams.current(_gpu(device)).number, _gpu(device), CUDA),
        _cuda_getCurrentRawStream=lambda device: streams.current(_gpu(device)).number,
        _cuda_getDefaultStream=lambda device: (0, _gpu(device), CUDA),
        _cuda_setStream=_set_stream,
        _cuda_synchronize=_synchronize,
        _accelerator_getStream=_current_stream,
        _accelerator_setStream=lambda stream: _set_stream(stream.stream_id, stream.device_index),
        _accelerator_synchronizeDevice=_synchronize,
    )
