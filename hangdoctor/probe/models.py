"""What only DDP and FSDP know: the names of parameters and modules behind their calls."""

from __future__ import annotations

import re
import sys
import weakref
from types import FrameType, ModuleType
from typing import Any, Callable, Dict, Iterable, List, Set, Tuple

from . import frames, patching, torch_compat
from .recorder import Recorder

MOST_PARAMETERS = 4000
MOST_STACK_PAIRS = 4096
_INDICES = re.compile(r"did not receive grad for rank \d+: ([\d ]+)")
wrapped: Any = weakref.WeakKeyDictionary()  # DDP wrapper: names of its trained parameters, in the reducer's order


def watch_ddp(recorder: Recorder) -> None:
    def describe(wrapper: Any, module: Any) -> None:
        if not hasattr(module, "named_parameters"):
            return
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        try:
            with torch_compat.without_torch_function()():
                trained = [(n, p) for n, p in module.named_parameters() if p.requires_grad and n not in ignored]
                listed = [[name, list(p.shape), str(p.dtype).rpartition(".")[2]] for name, p in trained]
        except RuntimeError:  # a lazy module has no shapes yet, which DDP is about to say
            return
        wrapped[wrapper] = [name for name, _ in trained]
        recorder.fact("model", parameters=listed[:MOST_PARAMETERS], stack=frames.here())

    def constructing(wrapper: Any, module: Any = None, *_: Any, **__: Any) -> None:
        recorder.attempt(describe, wrapper, module)

    recorder.on_fork.append(wrapped.clear)
    patching.before(torch_compat.torch().nn.parallel.DistributedDataParallel, "__init__", constructing)


def report_unfinished(recorder: Recorder, tops: Iterable[FrameType]) -> None:
    """Ask each reducer what it still waits for, unless some thread may be in the middle of a step."""
    for frame in (each for top in tops for each in frames.walk(top)):
        if torch_compat.is_backward(frame) or frame.f_globals.get("__name__") == "torch.nn.parallel.distributed":
            return
    for wrapper, names in list(wrapped.items()):
        complaint = torch_compat.unfinished_reduction(wrapper)
        if complaint:
            found = _INDICES.search(complaint)
            indices: List[int] = [int(index) for index in found.group(1).split()] if found else []
            recorder.fact("unfinished", parameters=[names[index] for index in indices if index < len(names)])


class ReducerPoll:
    """Asks DDP's reducers for missing gradients the first time that one call site follows another.

    A rank that has skipped its gradient buckets goes on to a call in a new order, and that call may abort the process.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.previous = 0
        self.seen: Set[Tuple[int, int]] = set()

    def before_call(self, stack: int, *, from_python: bool) -> None:
        pair, self.previous = (self.previous, stack), stack
        if from_python and pair not in self.seen:
            if len(self.seen) > MOST_STACK_PAIRS:
                self.seen.clear()
            self.seen.add(pair)
            if torch_compat.backward_pass() < 0:
                report_unfinished(self.recorder, [sys._getframe(), *frames.of_other_threads().values()])


def label_fsdp(recorder: Recorder, module: ModuleType) -> None:
    def labelling(action: str) -> Callable[[Any], Callable[..., Any]]:
        def label(group: Any) -> Any:
            state = recorder.state()
            earlier, name = state.label, getattr(group, "_module_fqn", None)
            state.label = "%s `%s`" % (action, name) if name else "%s the root module" % action
            return state, earlier

        def make(original: Any) -> Callable[..., Any]:
            def method(self: Any, *args: Any, **kwargs: Any) -> Any:
                labelled = None if is_compiling() else recorder.attempt(label, self)
                try:
                    return original(self, *args, **kwargs)
                finally:
                    if labelled:
                        labelled[0].label = labelled[1]

            return method

        return make

    is_compiling = torch_compat.torch().compiler.is_compiling
    actions: Dict[str, str] = {"unshard": "all-gather of", "post_backward": "gradients of"}
    for name, action in actions.items():
        patching.replace(getattr(module, "FSDPParamGroup", None), name, labelling(action))
