"""Records calls where the dispatcher cannot be hooked: at the methods of ProcessGroup, and at DDP's steps.

Calls that torch's C++ makes are not seen. Each backward pass of DDP stands for all of its reductions, as one call.
"""

from __future__ import annotations

import sys
from datetime import timedelta
from typing import Any, Callable, List, Optional

from . import frames, groups, handles, patching, torch_compat, wire
from .arguments import family
from .calls import CallRecorder, Entered, Fields
from .recorder import Recorder

NO_JOIN = "DDP's `Join` answers calls of torch's C++, which this torch does not let us see"
_ONE_TENSOR_LIST = ("broadcast", "all_reduce", "reduce", "send", "recv")


def install(recorder: Recorder) -> None:
    """Call this before `handles.install`, whose wrappers must lie outside these."""
    torch, calls = torch_compat.torch(), _WrappedCalls(recorder)
    for name in (*handles.METHODS, "monitored_barrier"):
        patching.replace(torch_compat.native().ProcessGroup, name, calls.method(name))
    for name, op in (("_broadcast_coalesced", "broadcast"), ("_verify_params_across_processes", "all_gather")):
        patching.replace(torch.distributed, name, calls.step(op))
    patching.replace(torch.nn.parallel.DistributedDataParallel, "forward", calls.forward)
    join = getattr(sys.modules.get("torch.distributed.algorithms.join"), "Join", None)
    patching.before(join, "__enter__", calls.joining)


class _WrappedCalls(CallRecorder):
    def enter(self, process_group: Any, fields: Fields, caller: Any, flags: int = 0) -> Entered:
        recorder = self.recorder
        spool, state = recorder.spool, recorder.state()
        assert spool is not None
        group = groups.live.get(id(process_group)) or groups.find(recorder, process_group)
        stack = recorder.stack(spool, caller)
        if "device" not in fields:  # a barrier has no tensor
            fields["device"] = "cuda" if "nccl" in str(torch_compat.backend_name(process_group)) else "cpu"
        key = (group, *fields.items())
        known = recorder.signatures.get(key)
        if known is None:
            known = recorder.signatures[key] = self.define(spool, group, fields)
        entered = self.record(spool, state, group, known, stack, flags)
        state.inside = 0  # these wrappers do not see when the backend gets a call
        return entered

    def blocking(self, entered: Entered, original: Any, args: Any, kwargs: Any) -> Any:
        """Run a function that waits for its own communication, and record it as a wait."""
        self.recorder.attempt(self.returned, entered)
        return handles.waiting(self.recorder, entered[3], original, args, kwargs, None, 0)

    def method(calls, name: str) -> Callable[[Any], Callable[..., Any]]:
        recorder = calls.recorder
        op = family(name)

        def enter(group: Any, args: Any, kwargs: Any, caller: Any) -> Optional[Entered]:
            try:
                with torch_compat.without_torch_function()():
                    fields = _describe(op, name, [*args, *kwargs.values()])
            except (AttributeError, IndexError, TypeError):  # torch is about to reject these arguments itself
                return None
            return calls.enter(group, fields, caller)

        def make(original: Any) -> Callable[..., Any]:
            def method(self: Any, *args: Any, **kwargs: Any) -> Any:
                entered = recorder.attempt(enter, self, args, kwargs, sys._getframe().f_back)
                if entered is None:
                    return original(self, *args, **kwargs)
                if op == "monitored_barrier":
                    return calls.blocking(entered, original, (self, *args), kwargs)
                try:
                    work = original(self, *args, **kwargs)
                except BaseException as error:
                    recorder.attempt(calls.rejected, entered, error)
                    raise
                recorder.attempt(calls.returned, entered)
                return work

            return method

        return make

    def step(self, op: str) -> Callable[[Any], Callable[..., Any]]:
        """Wraps a C++ function of DDP's set-up, which takes a group and tensors and blocks while it communicates."""

        def enter(args: Any, caller: Any) -> Optional[Entered]:
            if len(args) < 2 or not isinstance(args[0], torch_compat.native().ProcessGroup) or not args[1]:
                return None
            root = {"root": args[3] if len(args) > 3 else 0} if op == "broadcast" else {}
            return self.enter(args[0], {"op": op, "device": str(args[1][0].device), **root}, caller, wire.INTERNAL)

        def make(original: Any) -> Callable[..., Any]:
            def step(*args: Any, **kwargs: Any) -> Any:
                entered = self.recorder.attempt(enter, args, sys._getframe().f_back)
                return self.blocking(entered, original, args, kwargs) if entered else original(*args, **kwargs)

            return step

        return make

    def forward(calls, original: Any) -> Callable[..., Any]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            output = original(self, *args, **kwargs)
            calls.recorder.attempt(calls.await_backward, self, output)
            return output

        return forward

    def await_backward(self, model: Any, output: Any) -> None:
        """Record DDP's all-reduce when a backward pass reaches the model's output. The hooks hold no tensor."""
        torch = torch_compat.torch()
        if not torch.is_grad_enabled() or not model.require_backward_grad_sync:
            return
        fields = {"op": "all_reduce", "label": "gradient bucket 0", "device": str(model.device)}
        due = [model.process_group]

        def reduce(caller: Any) -> None:
            caller = caller or frames.backward_caller()
            if due and (caller is None or torch_compat.is_backward(caller)):
                self.returned(self.enter(due.pop(), fields, caller, wire.INTERNAL))

        def reached(*_: Any) -> None:
            self.recorder.attempt(reduce, sys._getframe().f_back)

        for tensor in torch_compat.tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_hook(reached)

    def joining(self, join: Any) -> None:
        self.recorder.attempt(lambda: self.recorder.fact("blind", True, reason=NO_JOIN))
        self.recorder.spool = None


def _flat(tensors: Any) -> List[Any]:
    return [each for part in tensors for each in _flat(part)] if isinstance(tensors, (list, tuple)) else [tensors]


def _describe(op: str, name: str, args: List[Any]) -> Fields:
    fields: Fields = {"op": op, "operator": name}
    for given in args:
        timeout = given if isinstance(given, timedelta) else getattr(given, "timeout", None)
        if isinstance(timeout, timedelta) and timeout > timedelta():
            fields["timeout_s"] = timeout.total_seconds()
    if op.endswith("barrier"):
        return fields
    sides = ("inputs",) if op in _ONE_TENSOR_LIST else ("outputs", "inputs")
    for number, side in enumerate(sides):
        tensors = _flat(args[number])
        fields[side] = tuple(tuple(tensor.shape) for tensor in tensors)
        if tensors:
            fields.update(device=str(tensors[0].device), dtype=str(tensors[0].dtype).rpartition(".")[2])
    rest = args[len(sides) :]
    if op in ("send", "recv"):
        fields.update(zip(("tag", "peer"), map(int, reversed(rest))))
    elif op == "all_to_all" and len(rest) >= 2:
        fields.update(output_splits=tuple(rest[0]), input_splits=tuple(rest[1]))
    options: Any = rest[-1] if rest else None
    if hasattr(options, "rootRank"):
        fields["root"] = options.rootRank
    if hasattr(options, "reduceOp"):
        fields["reduce_op"] = torch_compat.reduce_op_named(options.reduceOp)
    return fields
