"""Runs compiled and scripted code eagerly, and profiles only the host: a compiler or CUPTI would need a real GPU."""

from __future__ import annotations

from typing import Any

import torch

from . import imports
from .patches import around


def install() -> None:
    torch.jit._state.disable()
    imports.after("torch._dynamo", _stay_eager)

    # The job still gets its `OptimizedModule`, whose `_orig_mod` is in checkpoints and in scripts.
    @around(torch, "compile")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "backend": "eager", "mode": None, "options": None, "fullgraph": False})

    @around(torch.autograd.profiler.profile, "__init__")
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("use_cuda", None)
        original(*args, **{**kwargs, "use_device": None, "use_cpu": True})

    @around(torch.autograd.profiler.emit_nvtx, "__init__")
    def _(original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        context.enabled = False


def _stay_eager(dynamo: Any) -> None:
    frames = dynamo.eval_frame
    frames._stance = frames.DynamoStance("force_eager")
    frames._set_stance = dynamo.decorators._set_stance = lambda _: frames._stance
