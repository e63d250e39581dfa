"""The stand-in for torch's NCCL backend: which communicator a call uses, and when that is made.

It follows the same profiles as the analysis, which docs/nccl.md lists.
"""

from __future__ import annotations

import datetime
import itertools
import time
import types
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from . import collectives, communicators, placement, recording, scheduler, streams
from .communicators import NcclCommunicator, Steps, Transfer
from .scheduler import Task
from .streams import Launch

TIMEOUT = datetime.timedelta(minutes=10)


@dataclass(frozen=True)
class Collective:
    kind: str  # equal for calls that NCCL lets meet
    steps: Callable[..., Steps[None]]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Message:
    peer: int
    sending: bool
    tensor: Any


Request = Collective | Message
_backends: dict[int, tuple[Any, ProcessGroupNCCL]] = {}  # by the id of the placeholder that a group holds for it
_placeholder_of = dist.ProcessGroup._get_backend
_CUDA = placement.Device("cuda")


def of(group: Any) -> ProcessGroupNCCL | None:
    if group is None or _CUDA not in group._device_types:
        return None
    return _backends.get(id(_placeholder_of(group, _CUDA)), (None, None))[1]


def register(placeholder: Any, own: ProcessGroupNCCL) -> None:
    _backends[id(placeholder)] = placeholder, own


class NcclOptions:
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream, self.backend, self._timeout = is_high_priority_stream, "nccl", TIMEOUT
        self.config = types.SimpleNamespace()
        self.split_from: ProcessGroupNCCL | None = None
        self.global_ranks_in_group: list[int] = []
        self.group_name = ""


class ProcessGroupNCCL:
    """The analysis tells the profiles apart by the class's name."""

    Options, NCCLConfig = NcclOptions, types.SimpleNamespace
    supports_splitting = supports_coalescing = True
    supports_time_estimate = _supports_time_estimate = supports_shrinking = supports_abort_hooks = False

    def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
        self.store, self._rank, self._size = store, rank, size
        self.options = options if isinstance(options, NcclOptions) else NcclOptions()
        self.bound_gpu: int | None = None  # where it has one, messages use the group's communicator
        self.communicators: dict[tuple[int, ...], NcclCommunicator] = {}  # by GPU, and for a pair by its ranks too
        self.launches = self.splits = 0
        self._parent = self.options.split_from
        self._global_rank = (self.options.global_ranks_in_group or range(size))[rank]
        self._batch: list[Request] | None = None
        self._batch_gpu: int | None = None
        self._batch_began_ns = 0
        self._unfinished: deque[tuple[Task, int, int]] = deque()  # with the times of its first and last call
        streams.expect_ranks(size)

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return "nccl"

    def eager_connect_single_device(self, device: Any) -> None:
        self.bound_gpu = placement.index_of(device)
        assert self.bound_gpu is not None
        self._communicator(self.bound_gpu)

    def perform_nocolor_split(self, device: Any = None) -> None:
        self.splits += 1
        self._communicator(placement.current.device if self.bound_gpu is None else self.bound_gpu).split()

    def comm_split_count(self) -> int:
        return self.splits

    def own_gpu(self, otherwise: int) -> int:
        """The one that it is bound to, or has used."""
        return next(
            (gpu for gpu in (self.bound_gpu, *(key[0] for key in self.communicators)) if gpu is not None), otherwise
        )

    def barrier_gpu(self, device_ids: Sequence[int]) -> int:
        return device_ids[0] if device_ids else self.own_gpu(self._global_rank % placement.gpu_count())

    def _communicator(self, gpu: int, peer: int | None = None) -> NcclCommunicator:
        pair = () if peer is None else tuple(sorted({self._rank, peer}))
        if (gpu, *pair) not in self.communicators:
            if self._parent is not None and not pair:
                self._parent.perform_nocolor_split()
            made = sum(key[1:] == pair for key in self.communicators)
            rank, size = (pair.index(self._rank), len(pair)) if pair else (self._rank, self._size)
            name = ":".join(map(str, (*pair, made)))
            self.communicators[(gpu, *pair)] = NcclCommunicator(self.store, name, rank, size, gpu)
        return self.communicators[(gpu, *pair)]

    def issue(self, requests: list[Request], gpu: int) -> Launch | None:
        """None within a batch, whose calls are launched together at its end."""
        if self.bound_gpu not in (None, gpu):
            raise dist.DistBackendError(
                f"Tensor found on device cuda:{gpu} but backend constrained to cuda:{self.bound_gpu}"
            )
        if self._batch is None:
            alone = requests[0] if requests else None
            peer = alone.peer if isinstance(alone, Message) and self.bound_gpu is None else None
            return self._launch(requests, gpu, peer, time.time_ns())
        self._batch_began_ns = self._batch_began_ns or time.time_ns()
        self._batch, self._batch_gpu = self._batch + requests, gpu
        return None

    def start_batch(self) -> None:
        self._batch, self._batch_gpu, self._batch_began_ns = [], None, 0

    def end_batch(self) -> Launch | None:
        requests, self._batch = self._batch or [], None
        return None if self._batch_gpu is None else self._launch(requests, self._batch_gpu, None, self._batch_began_ns)

    def _launch(self, requests: list[Request], gpu: int, pair_with: int | None, began_ns: int) -> Launch:
        stream, call, ended_ns = streams.current(gpu), recording.newest_call(), time.time_ns()
        communicator = self._communicator(gpu, pair_with)
        stream.record_order(communicator.queue, call)

        def peer_of(message: Message) -> int:
            return message.peer if pair_with is None else sorted({self._rank, pair_with}).index(message.peer)

        def direction(message: Message) -> tuple[int, int]:
            return (communicator.rank, peer_of(message)) if message.sending else (peer_of(message), communicator.rank)

        def transfer(request: Request) -> Transfer:
            if isinstance(request, Collective):
                channel = communicator.collective(request.kind)
                return channel, request.steps(channel, *request.arguments)
            channel = communicator.message(*direction(request), sending=request.sending)
            moved = {peer_of(request): request.tensor}
            return channel, collectives.exchange(channel, *((moved, {}) if request.sending else ({}, moved)))

        communicator.connect(direction(each) for each in requests if isinstance(each, Message))
        communicator.queue.launched.make_room()
        task = communicators.task_of(list(map(transfer, requests)))
        while self._unfinished and self._unfinished[0][0].done:
            self._unfinished.popleft()
        self._unfinished.append((task, began_ns, ended_ns))
        self.launches += 1
        only_receives = bool(requests) and all(isinstance(each, Message) and not each.sending for each in requests)
        return stream.launch(communicator.queue, task, call, needed_by_peers=not only_receives)

    def pending(self) -> list[tuple[int, int]]:
        """The times of the first and the last call of each run of unfinished ones."""
        runs = itertools.groupby(self._unfinished.copy(), lambda each: each[0].done)
        return [(run[0][1], run[-1][2]) for run in (list(each) for done, each in runs if not done)]

    def shutdown(self) -> None:
        lasts = (each.queue.last for each in self.communicators.values())
        streams.stop_host(streams.joined(streams.end_of(last) for last in lasts if last))
        self.store = None  # it may be a server, whose port and keys a later world must not find

    def abort(self) -> None:
        streams.abandon(each.queue for each in self.communicators.values())
        for task, _, _ in self._unfinished:
            scheduler.cancel(task)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.options._timeout = timeout

    _set_default_timeout = set_timeout

    def _add_ephemeral_timeout(self, timeout: datetime.timedelta) -> None:
        """No watchdog runs in a rehearsal."""

    def _set_sequence_number_for_group(self) -> None:
        """They start at 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self.launches

    def _is_initialized(self) -> bool:
        return bool(self.communicators)

    def supports_tensor_alloc(self, device: Any = None) -> bool:
        return False


class ProcessGroupNCCL2(ProcessGroupNCCL):
    """The default from torch 2.15. It always belongs to one GPU, and makes its communicator at once."""

    def __init__(self, store: Any, rank: int, size: int, options: Any = None, device: Any = None) -> None:
        super().__init__(store, rank, size, options)
        self.eager_connect_single_device(self.barrier_gpu(()) if device is None else device)

    def split(self, store: Any, ranks: Sequence[int], options: Any) -> ProcessGroupNCCL2 | None:
        self.perform_nocolor_split()
        members = list(ranks) or range(self._size)
        if self._rank not in members:
            return None
        return type(self)(store, members.index(self._rank), len(members), options, self.bound_gpu)
