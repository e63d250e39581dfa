"""Carries messages between the ranks of one machine. Sending never waits, and an idle rank uses no CPU.

Each process listens on one Unix socket, which only its own user may use. A message waits under its key until it is
expected, so all are buffered without limit.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import queue
import select
import signal
import socket
import struct
from collections.abc import Callable

from . import scheduler

_HEADER = struct.Struct("<IQ")  # lengths of the key with the kind, and of the payload
_CREDENTIALS = struct.Struct("3i")  # pid, user, group
Receiver = Callable[[str, bytearray], None]  # gets the message's kind and its payload


class Endpoint:
    def __init__(self) -> None:
        self.address = f"hangdoctor-{os.getpid()}-{os.urandom(8).hex()}"
        self._arrived: dict[str, tuple[str, bytearray]] = {}
        self._expected: dict[str, Receiver] = {}
        self._outbox: queue.SimpleQueue[tuple[str, bytes, bytes] | _thread.LockType] = queue.SimpleQueue()
        self._outgoing: dict[str, socket.socket] = {}
        self._incoming: dict[int, socket.socket] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.settimeout(None)  # whatever default the job has set
        self._listener.bind("\0" + self.address)
        self._listener.listen(socket.SOMAXCONN)
        for loop in (self._receive_all, self._send_all):
            _thread.start_new_thread(_serve, (loop,))  # not through `threading`, whose list is the job's

    def send(self, address: str, key: str, kind: str, payload: bytes) -> None:
        if address == self.address:
            scheduler.run(functools.partial(self._deliver, key, kind, bytearray(payload)))
        else:
            label = f"{key} {kind}".encode()
            self._outbox.put((address, _HEADER.pack(len(label), len(payload)) + label, payload))

    def expect(self, key: str, receiver: Receiver) -> None:
        """Only from an action of the scheduler, which also runs the receiver."""
        if key in self._arrived:
            scheduler.run(functools.partial(receiver, *self._arrived.pop(key)))
        else:
            self._expected[key] = receiver

    def flush(self) -> None:
        """Wait until all that was sent has left this process."""
        sent = _thread.allocate_lock()
        sent.acquire()
        self._outbox.put(sent)
        sent.acquire()

    def close(self) -> None:
        for each in (self._listener, *self._outgoing.values(), *self._incoming.values()):
            each.close()

    def _deliver(self, key: str, kind: str, payload: bytearray) -> None:
        if key in self._expected:
            self._expected.pop(key)(kind, payload)
        else:
            self._arrived[key] = kind, payload

    def _send_all(self) -> None:
        while True:
            message = self._outbox.get()
            if not isinstance(message, tuple):
                message.release()
                continue
            address, head, payload = message
            with contextlib.suppress(ConnectionError):  # that rank has ended, and NCCL would not notice either
                if address not in self._outgoing:
                    connection = socket.socket(socket.AF_UNIX)
                    connection.settimeout(None)
                    connection.connect("\0" + address)
                    self._outgoing[address] = connection
                self._outgoing[address].sendall(head + payload, socket.MSG_NOSIGNAL)

    def _receive_all(self) -> None:
        poller = select.epoll()
        poller.register(self._listener, select.EPOLLIN)
        while True:
            for descriptor, _ in poller.poll():
                if descriptor == self._listener.fileno():
                    self._accept(poller)
                elif not self._receive(self._incoming[descriptor]):
                    poller.unregister(descriptor)
                    self._incoming.pop(descriptor).close()

    def _accept(self, poller: select.epoll) -> None:
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
            connection.close()
            return
        connection.settimeout(None)
        self._incoming[connection.fileno()] = connection
        poller.register(connection, select.EPOLLIN)

    def _receive(self, connection: socket.socket) -> bool:
        """Returns false once the sender has ended."""
        try:
            label_bytes, payload_bytes = _HEADER.unpack(_read(connection, _HEADER.size))
            key, _, kind = _read(connection, label_bytes).decode().partition(" ")
            payload = _read(connection, payload_bytes)
        except ConnectionError:
            return False
        scheduler.run(functools.partial(self._deliver, key, kind, payload))
        return True


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionResetError
        rest = rest[count:]
    return data


def _serve(loop: Callable[[], None]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        loop()
    except Exception as error:  # such as too many open files; the rank could only hang from here on
        from . import recording

        advice = "if it has run out of something, raise that limit or use fewer ranks; otherwise please report this"
        recording.fact("unsupported", feature=f"NCCL here, as its transport failed with {error!r}", help=advice)
        os._exit(1)


_endpoints: list[Endpoint] = []  # at most one


def endpoint() -> Endpoint:
    with scheduler.state.lock:
        if not _endpoints:
            _endpoints.append(Endpoint())
        return _endpoints[0]


def flush() -> None:
    for each in _endpoints:
        each.flush()


def _forget() -> None:
    while _endpoints:
        _endpoints.pop().close()


os.register_at_fork(after_in_child=_forget)
