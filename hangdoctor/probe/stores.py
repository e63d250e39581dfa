"""Identifies stores, without sending them any request."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import sys
import weakref
from types import FrameType, FunctionType
from typing import Any, Dict, Optional, Tuple
from urllib.parse import urlparse

from . import frames, patching, torch_compat

_prefixed: Dict[int, Tuple[str, bool, Any]] = {}  # by id: identity, whether it is over a Python store, weak reference


def watch_prefixes() -> None:
    """A PrefixStore does not tell its prefix, so note it when the store is made."""
    patching.after(torch_compat.native().PrefixStore, "__init__", _note_prefix)


def _note_prefix(outer: Any, *args: Any, **kwargs: Any) -> None:
    """If this fails, the store is known by the one beneath it."""
    prefix, inner = [*args, *(kwargs[name] for name in ("prefix", "store") if name in kwargs)]
    key = id(outer)
    reference = weakref.ref(outer, lambda _, table=_prefixed: table.pop(key, None))  # type: ignore[misc]
    _prefixed[key] = "%s/%s" % (identity(inner), prefix), is_python(inner), reference


def identity(store: Any) -> str:
    if id(store) in _prefixed:
        return _prefixed[id(store)][0]
    native = torch_compat.native()
    if isinstance(store, native.PrefixStore):
        return identity(getattr(store, "underlying_store", None))
    if isinstance(store, native.TCPStore):
        return _tcp(getattr(store, "host", None), getattr(store, "port", None))
    if isinstance(store, native.FileStore):
        return "file:%s" % os.path.abspath(getattr(store, "path", ""))
    if isinstance(store, getattr(native, "HashStore", ())):
        return "memory:%s:%d:%x" % (socket.gethostname(), os.getpid(), id(store))
    return "class:%s" % type(store).__name__


def is_python(store: Any) -> bool:
    """Whether Python code decides where its keys go, as it also does in some subclasses of TCPStore."""
    if id(store) in _prefixed:
        return _prefixed[id(store)][1]
    return isinstance(getattr(type(store), "set", None), FunctionType)


def identity_of_url(init_method: Optional[str]) -> str:
    url = urlparse(init_method or "env://")
    if url.scheme == "env":
        return _tcp(os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
    if url.scheme == "tcp":
        return _tcp(url.hostname, url.port)
    return "%s:%s%s" % (url.scheme, url.hostname or "", os.path.abspath(url.path) if url.path else "")


def _tcp(host: Optional[str], port: Any) -> str:
    if host in ("localhost", "::1", "0.0.0.0", "::") or (host or "").startswith("127."):
        host = socket.gethostname()
    return "tcp:%s:%s" % (str(host).lower(), port)


class StoreWatcher:
    """Watches a store of a Python class while a world is made in it, since such a store has no address that we know.

    Gloo's rank 0 puts its own address there and all others fetch it, so that value is the same in all of one world.
    """

    def __init__(self) -> None:
        self.hash: Optional[str] = None
        if sys.getprofile() is None:
            sys.setprofile(self._see)

    def end(self) -> Optional[str]:
        if sys.getprofile() == self._see:
            sys.setprofile(None)
        return self.hash

    def _see(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame.f_code.co_name in ("set", "get", "multi_get"):
            with contextlib.suppress(Exception):  # an error of a profile hook would be raised in the job
                self._returned(frame, result)

    def _returned(self, frame: FrameType, result: Any) -> None:
        """Where one store calls another, the outer one returns last, and has the value as Gloo knows it."""
        code = frame.f_code
        store, key, *values = (frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount])
        if not isinstance(store, torch_compat.native().Store) or frames.is_ours(frame):
            return
        value = values[0] if code.co_name == "set" and values else result
        pairs = zip(key, value) if isinstance(key, list) and isinstance(value, list) else [(key, value)]
        for key, value in pairs:
            if isinstance(key, str) and key.endswith("/0") and isinstance(value, bytes):
                self.hash = hashlib.sha256(value).hexdigest()[:16]
