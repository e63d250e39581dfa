"""Hands dumps to worker processes, several at once. A worker that dies costs only its dump."""

from __future__ import annotations

import marshal
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hangdoctor.sources.files.is_text import is_pickle
from hangdoctor.sources.flight import worker

MOST_WORKERS = 4
Decoded = tuple[str, dict[str, Any] | str]  # the file's name, and its content or why there is none
_KEYS = (b"pg_config", b"pg_status", b"profiling_name", b"collective_seq_id")


def is_dump(head: bytes) -> bool:
    if is_pickle(head):
        return any(key in head for key in _KEYS) or (b"seq_id" in head and b"input_sizes" in head)
    return head.lstrip()[:1] in (b"{", b"[") and any(b'"%s":' % key in head for key in _KEYS)


class DumpDecoder:
    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._busy: deque[tuple[str, subprocess.Popen[bytes]]] = deque()
        self._workers = min(MOST_WORKERS, os.cpu_count() or 1)

    def submit(self, name: str, pieces: list[bytes]) -> list[Decoded]:
        """Returns the earlier dumps that had to finish first."""
        done = [self._collect()] if len(self._busy) >= self._workers else []
        process = self._idle.pop() if self._idle else _start()
        assert process.stdin
        with suppress(OSError):  # its answer will be missing
            process.stdin.write(worker.LENGTH.pack(sum(map(len, pieces))))
            process.stdin.writelines(pieces)
            process.stdin.flush()
        self._busy.append((name, process))
        return done

    def drain(self) -> Iterator[Decoded]:
        while self._busy:
            yield self._collect()

    def _collect(self) -> Decoded:
        name, process = self._busy[0]
        assert process.stdout
        header = process.stdout.read(worker.LENGTH.size)
        size = worker.LENGTH.unpack(header)[0] if len(header) == worker.LENGTH.size else -1
        answer = process.stdout.read(max(size, 0))
        self._busy.popleft()
        if len(answer) != size:
            _end(process)
            return name, "decoding it crashed, or took far longer than a dump of its size needs"
        self._idle.append(process)
        return name, marshal.loads(answer)

    def close(self) -> None:
        for process in (*self._idle, *(process for _, process in self._busy)):
            _end(process)
        self._idle.clear()
        self._busy.clear()


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-S", worker.__file__]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    if sys.platform == "linux":
        import fcntl

        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):  # with room for a whole dump, neither side waits for the other
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()
    process.wait()
