"""Puts the probe into pytest's own process, which can be a rank, and hands it on to the ranks that it forks."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any

_BOOT = "_hangdoctor_probe.boot"
_GAPS = "_hangdoctor_standin.gaps"
_C10D = "torch.distributed.distributed_c10d"
_hook: Any = None  # the probe's start-up hook, if it was we who loaded it


def load_probe(folder: str) -> None:
    """A process that runs under `hangdoctor run` has a probe already, and keeps it."""
    global _hook
    if _hook is None and not has_probe():
        spec = importlib.util.spec_from_file_location("_hangdoctor_hook", os.path.join(folder, "sitecustomize.py"))
        assert spec is not None and spec.loader is not None
        _hook = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(_hook)
    if _hook is None:
        return
    _hook._HERE = folder
    if _BOOT in sys.modules:  # an earlier session in this process
        sys.modules[_BOOT].record_into(folder)
        return
    if not any(isinstance(finder, _hook._Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _hook._Finder())
    for name in _hook._WATCHED:
        if name in sys.modules:
            _hook._imported(sys.modules[name])
    _export_wrappers()
    if hasattr(_hook, "_start_stand_in"):  # of a rehearsal; it needs the probe in place if torch is imported already
        _hook._start_stand_in()


def has_probe() -> bool:
    return any(getattr(finder, "is_hangdoctor", False) is True for finder in sys.meta_path)


def is_rank() -> bool:
    return _hook is not None and _BOOT in sys.modules and bool(sys.modules[_BOOT].has_log())


def examine_failure(error: BaseException) -> None:
    """pytest catches a test's exception, so the stand-in GPUs have to be asked whether it is their doing."""
    if _hook is not None and _GAPS in sys.modules:
        sys.modules[_GAPS].examine_again(error)


def end_log() -> None:
    """To the watcher, this rank exits here. The next call of this process starts another log."""
    sys.modules[_BOOT].end_log()


def stop_recording() -> None:
    if _hook is not None and _BOOT in sys.modules:
        sys.modules[_BOOT].record_into(None)
    elif _hook is not None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _hook._Finder)]


def _export_wrappers() -> None:
    """Where torch was imported before us, its other modules still hold the functions that the probe has wrapped."""
    if _C10D not in sys.modules:
        return
    wrappers = {name: value for name, value in vars(sys.modules[_C10D]).items() if type(value) is type(load_probe)}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torch.distributed"):
            held = getattr(module, "__dict__", {})
            for name in wrappers.keys() & held.keys():
                if held[name] is getattr(wrappers[name], "__wrapped__", wrappers[name]):
                    held[name] = wrappers[name]
