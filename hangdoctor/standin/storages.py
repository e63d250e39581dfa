"""Keeps a storage on its GPU when it is cloned, saved or loaded, and its memory for as long as a task may need it."""

from __future__ import annotations

from typing import Any

import torch

from . import patches, placement, scheduler, streams


def _clone(original: Any, storage: Any) -> Any:
    gpu = getattr(storage, "gpu", None)
    if gpu is None:
        return original(storage)
    clone = type(storage)(storage.nbytes())
    clone.gpu = gpu
    return clone.copy_(storage)


def _resize(original: Any, storage: Any, size: int) -> Any:
    """FSDP frees memory that queued work still uses, which CUDA's allocator allows. Then it only seems to be free."""
    with scheduler.state.lock:
        storage.seems_empty = (
            not size and getattr(storage, "gpu", None) is not None and bool(scheduler.state.unfinished)
        )
        return storage if storage.seems_empty else original(storage, size)


def _size(original: Any, storage: Any) -> int:
    return 0 if getattr(storage, "seems_empty", False) else int(original(storage))


def _saved_location(storage: Any) -> str | None:
    gpu = getattr(storage, "gpu", None)
    if gpu is None:
        return None
    streams.stop_host(streams.current(gpu).end)
    return f"cuda:{gpu}"


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    torch.cuda.init()
    storage.gpu = placement.index_of(location)
    return storage


def install() -> None:
    patches.around(torch.UntypedStorage, "clone")(_clone)
    patches.around(torch.UntypedStorage, "resize_")(_resize)
    for name in ("nbytes", "size"):
        patches.around(torch.UntypedStorage, name)(_size)
    torch.serialization.register_package(0, _saved_location, _restore)
