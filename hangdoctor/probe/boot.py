"""Puts the first hooks in place as torch's modules are imported. Nothing is recorded until a group is made."""

from __future__ import annotations

import functools
import json
import os
from types import ModuleType
from typing import Optional

from . import (
    background,
    cuda,
    exits,
    fallback,
    groups,
    handles,
    kernels,
    models,
    patching,
    selftest,
    store_use,
    stores,
    timeouts,
    torch_compat,
)
from .recorder import Recorder, warn

SETTINGS_NAME = "settings.json"
_recorder: Optional[Recorder] = None


def imported(module: ModuleType, folder: str) -> None:
    global _recorder
    if module.__name__ == torch_compat.C10D:
        _recorder = Recorder(os.path.dirname(folder), _spool_folder(folder), _install, background.start)
        groups.install(_recorder, module)
        stores.watch_prefixes()
        exits.watch_start(_recorder)
        patching.replace(module, "batch_isend_irecv", functools.partial(handles.batching, _recorder))
    elif _recorder:
        models.label_fsdp(_recorder, module)


def has_log() -> bool:
    return _recorder is not None and _recorder.opened is not None


def end_log() -> None:
    """For a process that outlives its worlds, as pytest's does."""
    if _recorder:
        _recorder.end_log()


def record_into(folder: Optional[str]) -> None:
    """Go on in the run that has this copy of the probe, or in none."""
    if _recorder:
        _recorder.end_log()
        _recorder.failed = folder is None
        if folder is not None:
            _recorder.run, _recorder.spool_folder = os.path.dirname(folder), _spool_folder(folder)


def _spool_folder(folder: str) -> Optional[str]:
    with open(os.path.join(folder, SETTINGS_NAME)) as file:
        return json.load(file).get("spool")  # type: ignore[no-any-return]


def _install(recorder: Recorder) -> None:
    """The hooks that need all of torch, and that a process with no group is spared."""
    exits.install(recorder)
    recorder.observes += ["groups", "exit"]
    problem = selftest.problem()
    if problem:
        warn(
            "torch %s fails our self-test (%s); only calls from Python are recorded" % (torch_compat.version(), problem)
        )
    if problem or not torch_compat.has_dispatcher_hook():
        fallback.install(recorder)
        recorder.observes.append("python-only")
    else:
        kernels.install(recorder)
    handles.install(recorder)
    store_use.install(recorder)
    timeouts.install(recorder)
    models.watch_ddp(recorder)
    cuda.install(recorder)
    torch_compat.start_flight_recorder()
    recorder.observes += ["calls", "p2p", "waits", "handles", "stores", "threads"]
