"""A stand-in for one of NCCL's communicators: how its ranks find each other, and how their transfers pair.

The k-th collective meets the k-th of every other rank, and the k-th send to a peer its k-th receive. Transfers that do
not fit together never complete.
"""

from __future__ import annotations

import itertools
import json
import socket
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from . import placement, scheduler, streams, transport, unsupported
from .scheduler import Task

T = TypeVar("T")
# A transfer yields the rank from which it needs a message and that message's size, and is resumed with the message.
Steps = Generator[tuple[int, int | None], bytearray, T]
# The probe would record these as the job's own use of the store.
_store_get, _store_set = dist.Store.get, dist.Store.set
_numbers = itertools.count()


@dataclass(frozen=True)
class Channel:
    """Where the messages of one transfer go."""

    communicator: NcclCommunicator
    name: str
    kind: str  # equal on all ranks whose transfers fit together

    @property
    def rank(self) -> int:
        return self.communicator.rank

    @property
    def size(self) -> int:
        return len(self.communicator.addresses)

    def send(self, peer: int, payload: bytes) -> None:
        transport.endpoint().send(self.communicator.addresses[peer], self.key(self.rank), self.kind, payload)

    def key(self, sender: int) -> str:
        return f"{self.communicator.name}/{self.name}/{sender}"


Transfer = tuple[Channel, Steps[None]]


def task_of(transfers: Sequence[Transfer]) -> Task:
    """They make progress side by side, and the task has finished once all have."""

    def begin(task: Task) -> None:
        for channel, steps in transfers:
            _resume(task, channel, steps, None)

    return Task(begin, len(transfers))


def _resume(task: Task, channel: Channel, steps: Steps[None], message: Any) -> None:
    try:
        sender, size = steps.send(message)
    except Exception as error:
        if not isinstance(error, StopIteration):
            scheduler.fail(error)
        scheduler.advance(task)
        return

    def receive(kind: str, payload: bytearray) -> None:
        if kind == channel.kind and size in (None, len(payload)):
            _resume(task, channel, steps, payload)

    transport.endpoint().expect(channel.key(sender), receive)


def _block_host(transfers: Sequence[Transfer]) -> None:
    scheduler.wait(scheduler.submit(task_of(transfers), ()))


def through_first(channel: Channel, own: bytes, answer: Callable[[list[bytearray]], list[bytes]]) -> Steps[bytearray]:
    """Each rank gives the first one a message, and gets its answer once all have. That takes few connections."""
    if channel.rank != 0:
        channel.send(0, own)
        return (yield 0, None)
    messages = [bytearray(own)]
    for rank in range(1, channel.size):
        messages.append((yield rank, None))
    answers = answer(messages)
    for rank in range(1, channel.size):
        channel.send(rank, answers[rank])
    return bytearray(answers[0])


class NcclCommunicator:
    def __init__(self, store: Any, key: str, rank: int, size: int, gpu: int) -> None:
        """Blocks the host until all its ranks have come. As in NCCL, they find the first one through the store."""
        self.rank, self.queue = rank, streams.CallQueue(gpu)
        self._counts: Counter[str] = Counter()
        self._connected: set[tuple[int, int]] = set()
        own = transport.endpoint().address
        if rank == 0:
            _store_set(store, key, json.dumps([socket.gethostname(), own, f"{own}-{next(_numbers)}"]))
        host, first, self.name = json.loads(_store_get(store, key))
        if host != socket.gethostname():
            unsupported.refuse("a network between machines", "start all ranks on one machine, as `--ranks` does")
        self.addresses: list[str] = [first] * size
        self.gpus: list[str] = []
        channel = self._channel("join", "join")
        _block_host([(channel, self._join(channel, [own, placement.uuid_of(gpu)], lambda: store.delete_key(key)))])
        if len(set(self.gpus)) < size:
            twins = [each for each, name in enumerate(self.gpus) if self.gpus.count(name) > 1]
            raise dist.DistBackendError(
                "NCCL error: invalid usage\nncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
                f"Last error:\nDuplicate GPU detected : rank {twins[0]} and rank {twins[1]} both on CUDA device {gpu}"
            )

    def _join(self, channel: Channel, own: list[str], forget_key: Callable[[], object]) -> Steps[None]:
        def introduce(messages: list[bytearray]) -> list[bytes]:
            forget_key()  # a later world may use the same store and the same key
            members = list(map(json.loads, messages))
            self.addresses = [address for address, _ in members]
            return [json.dumps(members).encode()] * len(members)

        members = json.loads((yield from through_first(channel, json.dumps(own).encode(), introduce)))
        self.addresses, self.gpus = [address for address, _ in members], [gpu for _, gpu in members]

    def _channel(self, sequence: str, kind: str) -> Channel:
        self._counts[sequence] += 1
        return Channel(self, f"{sequence}:{self._counts[sequence]}", kind)

    def collective(self, kind: str) -> Channel:
        return self._channel("collective", kind)

    def message(self, sender: int, receiver: int, *, sending: bool) -> Channel:
        """Both ends count for themselves, also where they are one rank."""
        self._counts[end := f"{sender}>{receiver}{sending}"] += 1
        return Channel(self, f"{sender}>{receiver}:{self._counts[end]}", "message")

    def connect(self, directions: Iterable[tuple[int, int]]) -> None:
        """The first message from a sender to a receiver blocks both hosts until each has posted its side."""
        new = {each for each in directions if each[0] != each[1]} - self._connected
        self._connected |= new

        def greet(channel: Channel, peer: int) -> Steps[None]:
            channel.send(peer, b"")
            yield peer, 0

        channels = {ends: Channel(self, f"connect:{ends[0]}>{ends[1]}", "connect") for ends in new}
        if channels:
            _block_host([(each, greet(each, sum(ends) - self.rank)) for ends, each in channels.items()])

    def split(self) -> None:
        """Blocks the host until every rank has made as many splits."""

        def meet(channel: Channel) -> Steps[None]:
            yield from through_first(channel, b"", lambda messages: [b""] * len(messages))

        channel = self._channel("split", "split")
        _block_host([(channel, meet(channel))])
