"""Puts the first hooks in place as torch's modules are imported. Nothing is recorded until a group is made."""

from __future__ import annotations

import functools
import json
import os
from types import ModuleType
from typing import Optional

from . import attendant, exits, groups, handles, kernels, models, progress, stores, torch_compat
from .recorder import Recorder

SETTINGS_NAME = "settings.json"
_recorder: Optional[Recorder] = None


def imported(module: ModuleType, folder: str) -> None:
    global _recorder
    if module.__name__ == torch_compat.C10D:
        with open(os.path.join(folder, SETTINGS_NAME)) as file:
            settings = json.load(file)
        _recorder = Recorder(os.path.dirname(folder), settings.get("spool"), _install, attendant.start)
        groups.install(_recorder, module)
        stores.watch_prefixes()
        torch_compat.replace(module, "batch_isend_irecv", functools.partial(handles.batching, _recorder))
    elif _recorder:
        models.label_fsdp(_recorder, module)


def _install(recorder: Recorder) -> None:
    """The hooks that need all of torch, and that a process with no group is spared."""
    exits.install(recorder)
    recorder.observes += ["groups", "exit"]
    if not torch_compat.has_dispatcher_hook():
        recorder.blind_to = "torch %s has no hook on its dispatcher, so no call is recorded" % torch_compat.version()
        return
    handles.install(recorder)
    kernels.install(recorder)
    stores.install(recorder)
    models.watch_ddp(recorder)
    progress.watch_captures()
    recorder.observes += ["calls", "p2p", "waits", "handles", "stores", "threads"]
