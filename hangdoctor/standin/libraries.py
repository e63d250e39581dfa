"""What single libraries need beyond the stand-ins for torch's own CUDA."""

from __future__ import annotations

import types
from typing import Any

import torch

from . import imports
from .patches import around, constant


def install() -> None:
    imports.after("deepspeed.ops.adam.fused_adam", _replace_fused_adam)
    imports.after("torch.distributed.pipelining.stage", _greet_with_one_dtype)


def _greet_with_one_dtype(module: Any) -> None:
    """In torch 2.9 a stage opens its connections with an int64 that its neighbour receives as a float32.

    Nobody reads it, and the job cannot change it. Later releases send a float32.
    """

    @around(module._PipelineStageBase, "_get_init_p2p_neighbors_ops")
    def _(original: Any, stage: Any) -> Any:
        messages = original(stage)
        for message in messages:
            message.tensor = message.tensor.float()
        return messages


def _replace_fused_adam(module: Any) -> None:
    """DeepSpeed would compile this one kernel for its default optimizer."""
    built = types.SimpleNamespace(multi_tensor_adam=_multi_tensor_adam)
    module.FusedAdamBuilder = constant(types.SimpleNamespace(load=constant(built)))


def _multi_tensor_adam(_chunk: int, _overflow: Any, lists: Any, *settings: Any) -> None:
    rate, beta1, beta2, eps, step, decouples_decay, corrects_bias, decay = settings
    first, second = (1 - beta1**step, 1 - beta2**step) if corrects_bias else (1, 1)
    with torch.no_grad():
        for gradient, parameter, mean, square in zip(*lists, strict=True):
            gradient = gradient if decouples_decay else gradient + decay * parameter
            mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
            square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
            update = (mean / first) / ((square / second).sqrt() + eps)
            parameter.sub_(rate * (update + decay * parameter if decouples_decay else update))
