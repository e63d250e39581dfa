"""Tells stores apart without talking to them, and records the keys that a rank sets and waits for."""

from __future__ import annotations

import os
import socket
import weakref
from typing import Any, Callable, Dict, List, Optional, Tuple
from urllib.parse import urlparse

from . import frames, torch_compat
from .recorder import Recorder

MOST_KEYS = 8
_prefixed: Dict[int, Tuple[str, Any]] = {}  # by id: identity, weak reference


def watch_prefixes() -> None:
    """A PrefixStore does not tell its prefix, so note it when the store is made."""

    def make(original: Any) -> Callable[..., Any]:
        def construct(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            try:
                prefix, inner = [*args, *(kwargs[name] for name in ("prefix", "store") if name in kwargs)]
                key = id(self)
                reference = weakref.ref(self, lambda _, table=_prefixed: table.pop(key, None))  # type: ignore[misc]
                _prefixed[key] = "%s/%s" % (identity(inner), prefix), reference
            except Exception:  # it is then known by the store beneath it
                pass

        return construct

    torch_compat.replace(torch_compat.native().PrefixStore, "__init__", make)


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


def install(recorder: Recorder) -> None:
    def note(action: str, args: Tuple[Any, ...], with_stack: bool) -> bool:
        if recorder.state().creating is not None:
            return False
        keys: List[Any] = list(args[0]) if args and isinstance(args[0], list) else list(args[:1])
        stack = frames.here() if with_stack else None
        recorder.fact("store", action=action, keys=[str(key)[:200] for key in keys[:MOST_KEYS]], stack=stack)
        return True

    def waiting(original: Any) -> Callable[..., Any]:
        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            noted, outcome = recorder.attempt(note, "wait", args, False), "failed"
            try:
                result = original(self, *args, **kwargs)
                outcome = "done"
                return result
            finally:
                if noted:
                    recorder.attempt(note, outcome, (), outcome == "failed")

        return wait

    def setting(original: Any) -> Callable[..., Any]:
        def put(self: Any, *args: Any, **kwargs: Any) -> Any:
            recorder.attempt(note, "set", args, False)
            return original(self, *args, **kwargs)

        return put

    for name, make in (("wait", waiting), ("get", waiting), ("multi_get", waiting), ("set", setting)):
        torch_compat.replace(torch_compat.native().Store, name, make)
