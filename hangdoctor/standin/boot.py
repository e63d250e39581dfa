"""Installs the stand-ins as soon as the job has imported torch. Until then it costs nothing."""

from __future__ import annotations

import importlib
import json
import os
from typing import Any

from . import gaps, imports

# Each has an `install()`. They run in this order.
PARTS = ("recording", "devices", "tensors", "factories", "storages", "stream_classes", "groups", "dispatch")
FEATURES = (
    "user_files",
    "generators",
    "autocast",
    "precision",
    "kernels",
    "compilers",
    "memory",
    "gpu_only",
    "libraries",
)
TRAINING = ("steps", "accidents")
options: dict[str, Any] = {}  # of this rehearsal, as the supervisor wrote them


def start(folder: str) -> None:
    with open(os.path.join(folder, "rehearsal.json")) as file:
        options.update(json.load(file))
    gaps.watch()
    if "clock" in (*options.get("survey", ()), (options.get("accident") or {}).get("accident")):
        importlib.import_module(".clock", __package__).install()
    imports.after("torch", _install)


def _install(torch: Any) -> None:
    try:
        for name in (*PARTS, *FEATURES, *TRAINING):
            importlib.import_module(f".{name}", __package__).install()
    except Exception as error:
        gaps.refuse_torch(torch, error)
