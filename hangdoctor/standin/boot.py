"""Installs the stand-ins as soon as the job has imported torch. Until then it costs nothing."""

from __future__ import annotations

import importlib
import json
import os
from typing import Any

from . import imports

# Each has an `install()`. They run in this order.
PARTS = ("recording", "devices", "tensors", "factories", "storages", "stream_classes", "groups", "dispatch")
options: dict[str, Any] = {}  # of this rehearsal, as the supervisor wrote them


def start(folder: str) -> None:
    with open(os.path.join(folder, "rehearsal.json")) as file:
        options.update(json.load(file))
    imports.after("torch", _install)


def _install(_: Any) -> None:
    for name in PARTS:
        importlib.import_module(f".{name}", __package__).install()
