"""Runs an action right after a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_actions: dict[str, list[Callable[[Any], None]]] = {}


def after(name: str, action: Callable[[Any], None]) -> None:
    """`action` gets the module: now, if it has been imported already."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    if not any(isinstance(finder, _WatchingFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _WatchingFinder())
    _actions.setdefault(name, []).append(action)


class _WatchingFinder:
    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _actions or self.searching:
            return None
        self.searching = True
        try:
            specs = (each.find_spec(name, path, target) for each in list(sys.meta_path) if hasattr(each, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _ActingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _ActingLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        for action in _actions.pop(name, ()):
            action(module)
