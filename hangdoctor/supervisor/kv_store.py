"""Places where the supervisors of a job leave values for each other: a shared folder, and the job's own store.

Each key has one writer. A store that fails raises OSError, and the job never notices.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

NAME = re.compile(r"\d{7}-[0-9a-f]{8}")
JOBS = ".jobs"
KEPT_S = 7 * 24 * 3600
MOST_BYTES = 4 << 20
MOST_NODES = 1 << 14


def node_name(lowest_rank: int) -> str:
    return f"{lowest_rank:07d}-{secrets.token_hex(4)}"


class FolderKVStore:
    """A value is a file that is replaced whole. It needs no lock, and may show late."""

    def __init__(self, runs: Path, key: str) -> None:
        self.path = runs / JOBS / key
        self.path.parent.mkdir(0o700, exist_ok=True)
        for other in self.path.parent.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - other.stat().st_mtime > KEPT_S:
                    shutil.rmtree(other)
        self.path.mkdir(0o700, exist_ok=True)

    def names(self) -> list[str]:
        return [name for name in os.listdir(self.path) if NAME.fullmatch(name)]

    def put(self, key: str, value: bytes) -> None:
        draft = self.path / f"{key}.new"
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(value)
        draft.replace(self.path / key)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._get(key) for key in keys]

    def _get(self, key: str) -> bytes | None:
        try:
            with open(self.path / key, "rb") as file:
                return file.read(MOST_BYTES)
        except OSError:
            return None


class TorchKVStore:
    """Every method but `close` may block for as long as the store does."""

    def __init__(self, python: str, torch_path: str, address: str, prefix: str) -> None:
        host, _, port = address.removeprefix("tcp:").rpartition(":")
        host = "127.0.0.1" if host == socket.gethostname().lower() else host
        program = Path(__file__).with_name("store_client.py").read_text()
        self._client = subprocess.Popen(
            [python, "-c", program, os.path.dirname(torch_path), host, port],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # it must outlive a signal to the job's group, for the final exchange
        )
        self._prefix = f"hangdoctor/{prefix}/"
        self._names: dict[int, str] = {}

    def join(self, name: str) -> str:
        """Registers this node. Returns a random id that is shared by exactly those who use this very store."""
        job_id = str(self._ask("claim", self._prefix + "job", secrets.token_hex(8)))
        if not re.fullmatch("[0-9a-f]{16}", job_id):
            raise OSError("the store holds something else under our keys")
        self.put(f"node/{self._ask('add', self._prefix + 'nodes', '1')}", name.encode())
        return job_id

    def names(self) -> list[str]:
        count = min(self._ask("add", self._prefix + "nodes", "0"), MOST_NODES)
        new = [number for number in range(1, count + 1) if number not in self._names]
        for number, value in zip(new, self.get([f"node/{number}" for number in new]), strict=False):
            if value and NAME.fullmatch(name := value.decode("ascii", "replace")):
                self._names[number] = name
        return list(self._names.values())

    def put(self, key: str, value: bytes) -> None:
        self._ask("set", self._prefix + key, base64.b64encode(value).decode())

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [_decoded(text) for text in self._ask("get", [self._prefix + key for key in keys], "")] if keys else []

    def close(self) -> None:
        self._client.kill()
        self._client.wait()
        for pipe in (self._client.stdin, self._client.stdout):
            with contextlib.suppress(OSError):
                if pipe:
                    pipe.close()

    def _ask(self, verb: str, keys: str | list[str], value: str) -> Any:
        assert self._client.stdin and self._client.stdout
        try:
            self._client.stdin.write(json.dumps([verb, keys, value]).encode() + b"\n")
            self._client.stdin.flush()
            return json.loads(self._client.stdout.readline(16 * MOST_BYTES))
        except ValueError:
            raise OSError("the job's store does not answer") from None


def _decoded(text: str) -> bytes | None:
    try:
        return base64.b64decode(text) if len(text) <= 2 * MOST_BYTES else None
    except ValueError:
        return None
