"""The accidents of training: a GPU runs out of memory, a loss is NaN, a shard ends early."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from . import boot, clock, dispatch, placement, provoking, steps
from .patches import around

ALLOCATING = frozenset("addmm mm bmm baddbmm mv convolution embedding native_layer_norm".split())
REDUCING = frozenset(
    """mean sum nansum dot linalg_vector_norm nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss multi_margin_loss""".split()
)
MOST_NODES = 200  # between a loss and the tensor whose backward pass is run
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB. (provoked by hangdoctor rehearse)"
_reductions: dict[int, str] = {}  # the places of those since the last backward pass, by their node's sequence number
_poisoned: list[int] = []


def install() -> None:
    if not boot.options.get("survey") and not boot.options.get("accident"):
        return
    dispatch.adapters.append(_choose)
    around(torch.autograd, "_engine_run_backward")(_backward)
    around(data.dataloader._BaseDataLoaderIter, "__init__")(_begin_loading)
    around(data.dataloader._BaseDataLoaderIter, "__next__")(_next_batch)
    around(torch.nn.Module, "_call_impl")(_PassCounter())
    clock.on_read = _is_clock_ahead


def _choose(op: Any) -> Any:
    name = op.overloadpacket.__name__
    if name in ALLOCATING and provoking.concerns("oom"):
        return _allocate
    if name in REDUCING and provoking.concerns("nan"):
        return lambda run, args, *_: _reduce(name, run, args)
    return None


def _is_early_training(args: Any) -> bool:
    """Whether an operator belongs to a forward pass that a backward pass can follow, in one of the first steps."""
    if steps.current() > provoking.LAST_STEP or not torch.is_grad_enabled() or torch._C._current_graph_task_id() >= 0:
        return False
    return any(tensor.requires_grad for tensor in placement.tensors_in(args))


def _allocate(run: Any, args: Any, *_: Any) -> Any:
    if _is_early_training(args):
        provoking.note_chance("oom", steps.current())
        if (plan := provoking.due("oom")) and plan["step"] == steps.current():
            provoking.strike("oom")
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
    return run


def _reduce(name: str, run: Any, args: Any) -> Any:
    """Which reduction gives the loss shows only in the backward pass, so a repeat knows it by its place."""
    if not _is_early_training(args):
        return run
    node = torch._C._autograd._get_sequence_nr() - 1  # autograd has just made the operator's node
    place = _reductions[node] = f"{name} at {provoking.calling_line()}"
    plan = provoking.due("nan")
    if not plan or (plan["step"], plan["place"]) != (steps.current(), place):
        return run
    provoking.strike("nan")
    _poisoned.append(node)

    def poisoned(*args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        next(placement.tensors_in([result])).fill_(float("nan"))
        return result

    return poisoned


def _backward(original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
    if _reductions:
        losses = [root for root in roots if isinstance(root, torch.Tensor) and root.numel() == 1]
        nodes = [node for node in _nodes_behind(losses) if node._sequence_nr() in _reductions]
        if nodes:
            provoking.note_chance("nan", steps.current(), _reductions[nodes[0]._sequence_nr()])
        for node in (node for node in nodes if node._sequence_nr() in _poisoned):
            node.register_prehook(lambda grads: tuple(None if each is None else each * float("nan") for each in grads))
        if steps.current() > provoking.LAST_STEP:
            _reductions.clear()
    return original(roots, *args, **kwargs)


def _nodes_behind(tensors: list[Any]) -> Iterator[Any]:
    """Nearest first."""
    waiting = deque(tensor.grad_fn for tensor in tensors)
    seen: set[Any] = set()
    while waiting and len(seen) < MOST_NODES:
        node = waiting.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting.extend(following for following, _ in node.next_functions)


class _PassCounter:
    """Counts the forward passes of the first module that is trained."""

    def __init__(self) -> None:
        self.model: weakref.ref[Any] | None = None

    def __call__(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and steps.is_rank():
            model = self.model and self.model()
            if model is None and any(parameter.requires_grad for parameter in module.parameters()):
                self.model, model = weakref.ref(module), module
            steps.consumed["passes"] += module is model
        return original(module, *args, **kwargs)


@dataclass
class _Epoch:
    """One pass of an iterator over its DataLoader."""

    number: int
    first_step: int
    batches: int = 0
    last_step: int = 0
    is_cut: bool = False


_epoch_numbers = itertools.count()
_epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()  # by iterator
_shards: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _begin_loading(original: Any, iterator: Any, loader: Any) -> None:
    original(iterator, loader)
    _shards[iterator] = _shard(loader)


def _shard(loader: Any) -> dict[str, Any]:
    """How a loader's length comes about. One of the job's own samplers may well make it equal on all ranks."""
    if isinstance(loader.dataset, data.IterableDataset):
        return {"source": "padded" if type(loader.dataset).__name__ == "IterableDatasetShard" else "stream"}
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if type(sampler) in (data.SequentialSampler, data.RandomSampler) and hasattr(loader.dataset, "__len__"):
        return {"source": "whole", "size": len(sampler)}
    return {"source": "padded" if isinstance(sampler, data.DistributedSampler) else "sampled"}


def _next_batch(original: Any, iterator: Any) -> Any:
    if not steps.is_rank() or iterator not in _shards:
        return original(iterator)
    if iterator not in _epochs or not getattr(iterator, "_num_yielded", 1):
        _epochs[iterator] = _Epoch(next(_epoch_numbers), steps.current())
    epoch, plan = _epochs[iterator], provoking.due("short-data")
    if plan and plan["place"] == f"{epoch.number}:{epoch.batches + 1}":
        provoking.strike("short-data")
        epoch.is_cut = True
        steps.consumed["batches"] += 1  # the rank is a batch further in its data all the same
    if epoch.is_cut:
        raise StopIteration
    try:
        batch = original(iterator)
    except StopIteration:
        if epoch.batches > 1:
            place, trains = f"{epoch.number}:{epoch.batches}", steps.current() > epoch.first_step
            provoking.note_chance("short-data", epoch.last_step, place, trains=trains, **_shards[iterator])
        raise
    epoch.batches, epoch.last_step = epoch.batches + 1, steps.current()
    steps.consumed["batches"] += 1
    return batch


def _is_clock_ahead(file: str, line: int) -> bool:
    if not steps.is_rank():
        return False
    provoking.note_chance("clock", min(steps.current(), provoking.LAST_STEP), f"{file}:{line}")
    if (plan := provoking.due("clock")) and steps.current() >= plan["step"]:
        provoking.strike("clock")
        clock.has_jumped = True
    return clock.has_jumped
