"""Adds to a finding what its frameworks have to do with it: their versions, and a remedy in their own terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.stacks import PYTHON, TORCH, Frame, Stack

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
WITH_OWN_LOOP = (*LIGHTNING, "transformers")
_OUT_OF_STEP = (Kind.MISSING_CALL, Kind.OP_MISMATCH, Kind.GROUP_MISMATCH, Kind.WAIT_CYCLE, Kind.ARGUMENT_MISMATCH)
_SHARDED = "run the same modules in the same order on every rank: ZeRO-3 gathers each one's parameters as it is called"


@dataclass(frozen=True, slots=True)
class Remedy:
    packages: tuple[str, ...]
    functions: tuple[str, ...]  # of those packages, on the stack of the call; none for any
    help: str
    kinds: tuple[Kind, ...] = _OUT_OF_STEP

    def fits(self, kind: Kind, stack: Stack, parted_in: Frame | None) -> bool:
        inner = takewhile(lambda frame: frame != parted_in, stack.frames)
        own = (frame for frame in inner if frame.package in self.packages)
        return kind in self.kinds and any(not self.functions or frame.function in self.functions for frame in own)


# The first that fits is given.
REMEDIES = (
    Remedy(
        LIGHTNING,
        ("log", "log_dict"),
        "call `self.log(sync_dist=True)` on every rank, or log on one with `rank_zero_only=True` and no `sync_dist`",
    ),
    Remedy(LIGHTNING, ("save_checkpoint", "save"), "save on every rank: Lightning itself writes on rank 0 only"),
    Remedy(
        ("torchmetrics",),
        ("compute", "wrapped_func", "sync"),
        "call `compute()` on every rank, or make the metric with `sync_on_compute=False`",
    ),
    Remedy(
        ("transformers",),
        ("_maybe_log_save_evaluate",),
        "give every rank the same `logging_steps`, `eval_steps` and `save_steps`, and let a callback set "
        "`control.should_log`, `should_evaluate` and `should_save` alike on every rank",
    ),
    Remedy(
        ("transformers",),
        ("evaluate", "predict", "save_model"),
        "call `evaluate`, `predict` and `save_model` on every rank: the Trainer itself writes on one only",
    ),
    Remedy(
        ("deepspeed",),
        ("save_checkpoint", "load_checkpoint", "save_16bit_model"),
        "call `save_checkpoint`, `load_checkpoint` and `save_16bit_model` on every rank: each holds a shard",
    ),
    Remedy(("deepspeed",), ("fetch_sub_module",), _SHARDED),
    Remedy(
        ("accelerate",),
        ("gather", "gather_for_metrics", "gather_object", "reduce", "pad_across_processes"),
        "gather or reduce on every process, and put only the use of the result under `is_main_process`",
        (Kind.MISSING_CALL, Kind.OP_MISMATCH, Kind.WAIT_CYCLE),
    ),
    Remedy(
        ("accelerate",),
        ("gather", "gather_for_metrics"),
        "give the tensors one shape with `accelerator.pad_across_processes` before gathering them",
        (Kind.ARGUMENT_MISMATCH,),
    ),
    Remedy(
        ("accelerate",),
        ("save_state", "load_state", "get_state_dict", "wait_for_everyone"),
        "call `save_state`, `get_state_dict` and `wait_for_everyone` on every process, outside `is_main_process`",
    ),
    Remedy(
        ("accelerate",),
        ("backward",),
        "let `accelerator.prepare` shard the data with `even_batches=True`, or use `accelerator.join_uneven_inputs`",
        (Kind.UNEVEN_INPUTS,),
    ),
    Remedy(
        LIGHTNING,
        (),
        'give every parameter a gradient, or pass `strategy="ddp_find_unused_parameters_true"`',
        (Kind.DDP_UNUSED_PARAMETERS,),
    ),
    Remedy(
        ("transformers",),
        ("train",),
        "give every parameter a gradient, or set `ddp_find_unused_parameters=True` in `TrainingArguments`",
        (Kind.DDP_UNUSED_PARAMETERS,),
    ),
    Remedy(
        ("accelerate",),
        (),
        "give every parameter a gradient, or pass `DistributedDataParallelKwargs(find_unused_parameters=True)`",
        (Kind.DDP_UNUSED_PARAMETERS,),
    ),
    Remedy(
        ("colossalai",),
        ("save_model", "save_optimizer"),
        "call the booster's `save_model` and `save_optimizer` on every rank: they gather the shards first",
    ),
)


def advised(finding: Finding, versions: Mapping[str, str], parted_in: Frame | None = None) -> Finding:
    """The remedy is for the first side, which holds the line to look at. With no side at fault, it is for any.

    `parted_in` is the frame in which the ranks went different ways, such as a callback. All ranks ran its callers.
    """
    stacks = [label.stack for label in finding.calls if label.stack]
    suspects = stacks[:1] if finding.culprits or finding.kind is Kind.MISSING_CALL else stacks
    remedy = next((each for each in REMEDIES for stack in suspects if each.fits(finding.kind, stack, parted_in)), None)
    packages = dict.fromkeys(frame.package or "" for stack in stacks for frame in stack.frames)
    known = [f"{name} {versions[name]}" for name in packages if name in versions and name not in (TORCH, PYTHON)]
    details = (*finding.details, f"versions: {', '.join(known[:4])}") if known else finding.details
    return replace(finding, help=remedy.help if remedy else finding.help, details=details)


def trains(frame: Frame) -> bool:
    """Whether it is the function that runs a framework's whole training loop."""
    return frame.package in WITH_OWN_LOOP and frame.function in ("train", "fit")


def gathers_parameters(stack: Stack | None) -> bool:
    """Whether a framework's hook made the call to fetch a module, so that the job's own code made none."""
    return stack is not None and stack.passes("zero/partitioned_param_coordinator.py", "fetch_sub_module")
