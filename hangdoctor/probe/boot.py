"""Puts the first hooks in place as torch's modules are imported. Nothing is recorded until a group is made."""

from __future__ import annotations

import functools
import json
import os
from types import ModuleType
from typing import Any, Dict, Optional

from . import (
    background,
    cuda,
    dispatcher,
    exits,
    fallback,
    groups,
    handles,
    models,
    selftest,
    store_use,
    stores,
    timing,
    tracer,
    training,
)
from .recorder import Recorder
from .torch_compat import C10D
from .trace import Trace

SETTINGS_NAME = "settings.json"
_recorder: Optional[Recorder] = None


def imported(module: ModuleType, folder: str) -> None:
    global _recorder
    if module.__name__ == C10D:
        settings = _settings(folder)
        install = functools.partial(_install, settings=settings)
        _recorder = Recorder(os.path.dirname(folder), settings.get("spool"), install, background.start)
        groups.install(_recorder, module)
        stores.watch_prefixes()
        exits.watch_start(_recorder)
        handles.watch_batches(_recorder, module)
    elif _recorder:
        models.label_fsdp(_recorder, module)


def has_log() -> bool:
    return _recorder is not None and _recorder.opened is not None


def end_log() -> None:
    """Close the log of a process that goes on after its last group, as pytest's own process does."""
    if _recorder:
        _recorder.end_log()


def record_into(folder: Optional[str]) -> None:
    """Switch to the run whose copy of the probe is in `folder`. None stops the recording."""
    if _recorder:
        _recorder.end_log()
        _recorder.failed = folder is None
        if folder is not None:
            _recorder.run, _recorder.spool_folder = os.path.dirname(folder), _settings(folder).get("spool")


def _settings(folder: str) -> Dict[str, Any]:
    with open(os.path.join(folder, SETTINGS_NAME)) as file:
        return json.load(file)  # type: ignore[no-any-return]


def _install(recorder: Recorder, settings: Dict[str, Any]) -> None:
    """Install the remaining hooks at the first group: they need all of torch, and other processes do without them."""
    exits.install(recorder)
    recorder.observes += ["groups", "exit"]
    ddp_waits = timing.install(recorder, settings.get("gpu_timing", True))
    if selftest.dispatcher_hook_works():
        dispatcher.install(recorder, ddp_waits)
        recorder.observes.append("times")
    else:
        fallback.install(recorder)
        recorder.observes.append("python-only")
    handles.install(recorder)
    store_use.install(recorder)
    groups.watch_timeouts(recorder)
    models.watch_ddp(recorder)
    cuda.install(recorder)
    trace = Trace(recorder)
    training.install(trace)
    tracer.install(trace, settings.get("trace", "auto"))
    recorder.observes += ["calls", "p2p", "waits", "handles", "stores", "threads"]
