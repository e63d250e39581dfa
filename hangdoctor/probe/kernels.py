"""A kernel on every c10d operator, which records each call before it starts, whether Python or C++ made it."""

from __future__ import annotations

import re
import sys
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

from . import frames, groups, handles, models, ordering, torch_compat, wire
from .arguments import Operator
from .cuda import captures
from .recorder import Recorder, ThreadState
from .spool import Spool

MOST_STORAGES = 256
# Whether its wait follows at once, spool, thread, id, its channel's count, index.
Entered = Tuple[bool, Spool, ThreadState, int, List[int], int]
_WIRE = re.compile("Detected mismatch|monitoredBarrier|Timed out|Connection (closed|reset)|gloo/transport|ncclUniqueId")
_libraries: List[Any] = []  # a kernel lives as long as its library


def install(recorder: Recorder) -> None:
    calls = KernelCalls(recorder)
    for namespace in ("c10d", "_c10d_functional"):
        library = torch_compat.torch().library.Library(namespace, "IMPL")
        _libraries.append(library)
        for name, overload in torch_compat.operators(namespace):
            if namespace == "c10d":
                operator = Operator(name, torch_compat.parameters(overload))
                kernel = calls.kernel(operator, overload) if operator.group is not None else None
            else:
                kernel = calls.waiting_kernel(overload) if name == "wait_tensor" else None
            if kernel:
                library.impl(name, torch_compat.hide(kernel), "BackendSelect", with_keyset=True)
    for helper in (KernelCalls.enter, KernelCalls.returned, Operator.read, Recorder.state, Recorder.stack, Spool.event):
        torch_compat.hide(helper)  # torch 2.4 cannot skip a function's callees along with it


class KernelCalls:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.unbox = torch_compat.native().ProcessGroup.unbox
        self.plainly = torch_compat.without_torch_function()
        self.forget()
        recorder.on_fork.append(self.forget)

    def forget(self) -> None:
        self.by_storage: Dict[int, int] = {}  # the calls of C++ that `wait_tensor` may wait for
        self.devices: Set[str] = set()
        self.order = ordering.ThreadOrder(self.recorder)
        self.turns = models.ReducerPoll(self.recorder)

    def kernel(self, operator: Operator, overload: Any) -> Callable[..., Any]:
        redispatch, after, fake = torch_compat.redispatcher(overload)
        recorder, enter, bits_of = self.recorder, self.enter, torch_compat.key_reader()
        onward: Dict[int, Tuple[Any, bool]] = {}  # by the keys' bits: those that come after ours, and if it is real

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            bits, entered = bits_of(keys), None
            rest, real = onward.get(bits) or onward.setdefault(bits, (keys & after, not keys.has(fake)))
            if real and (recorder.spool is not None or recorder.open()):
                try:
                    entered = enter(operator, args)
                except BaseException as error:
                    recorder.fail(error)
            if entered is None:
                return redispatch(rest, *args, **kwargs)
            try:
                result = redispatch(rest, *args, **kwargs)
            except BaseException as error:
                recorder.attempt(self.rejected, operator, entered, error)
                raise
            finally:
                entered[2].inside = 0
            if not entered[0]:
                recorder.attempt(self.returned, entered)
            return result

        return kernel

    def enter(self, operator: Operator, args: Tuple[Any, ...]) -> Optional[Entered]:
        """The hot path: every line here is paid for by every call."""
        recorder = self.recorder
        spool, state = recorder.spool, getattr(recorder.local, "state", None) or recorder.state()
        if spool is None:
            return None
        direct, flags, label, stream = state.direct, state.batch_flags, state.label, None
        below: Tuple[int, ...] = ()
        state.direct, state.batch_flags = None, flags & wire.BATCHED
        if direct is None:
            process_group, options = self.unbox(args[operator.group]), None  # type: ignore[index]
            caller = sys._getframe(1).f_back
            flags, label = flags | wire.INTERNAL, label or _bucket(state, caller)
        else:
            process_group, options, caller = direct
        group = groups.live.get(id(process_group)) or groups.find(recorder, process_group)
        with self.plainly():
            values, first = operator.read(args, options)
            dtype = None if first is None else first.dtype
            device = None if first is None or first.is_cpu else first.device
            on_gpu = device is not None and first.is_cuda
        if on_gpu:
            stream, capturing = torch_compat.stream_of(device)
            if capturing:
                flags, captures.has_calls = flags | wire.CAPTURED, True
            below = ordering.backward_key(state)
        stack = recorder.stack(spool, caller, below)
        if models.wrapped.data:
            self.turns.took(stack, from_python=direct is not None)
        key = (operator, group, dtype, device, stream, label, *values)
        known = recorder.signatures.get(key)
        if known is None:
            with self.plainly():
                fields = {"group": group.number, "stream": stream, "label": label, **operator.describe(values, first)}
            known = recorder.signatures[key] = self._define(spool, group, fields, device)
        signature, position, any_source, synchronous = known
        position[0] = index = position[0] + 1
        call = spool.event(wire.CALL, flags, state.number, signature, stack, index & 0xFFFFFFFF)
        if direct is None:
            self._remember_storages(operator, args, call)
        if self.order.only is not state:
            self._another_thread(state, group, call, is_autograd=bool(below))
        # torch waits for a synchronous call at once, and that wait also shows that the call has returned.
        brief = synchronous and direct is not None and not flags
        state.inside, state.call, state.any_source, state.brief = index, call, any_source, brief
        return brief, spool, state, call, position, index

    def _another_thread(self, state: ThreadState, group: groups.RecordedGroup, call: int, *, is_autograd: bool) -> None:
        if not state.named:
            self.recorder.name_thread(state)
        if not is_autograd:
            self.order.called(state, group.number, call)

    def returned(self, entered: Entered) -> None:
        _, spool, state, call, _, _ = entered
        spool.event(wire.RETURNED, 0, state.number, call & wire.LOW_BITS)

    def rejected(self, operator: Operator, entered: Entered, error: BaseException) -> None:
        _, spool, state, call, position, index = entered
        if operator.op == "monitored_barrier" or _failed_on_the_wire(error):  # it has used its position
            spool.event(wire.WAITING, 0, state.number, call & wire.LOW_BITS, 0, operator.op == "monitored_barrier")
            handles.wait_failed(self.recorder, call, error)
            return
        if position[0] == index:
            position[0] -= 1
        spool.event(wire.REJECTED, 0, state.number, call & wire.LOW_BITS)
        handles.note_error(self.recorder, call, error)

    def _define(
        self, spool: Spool, group: groups.RecordedGroup, fields: Dict[str, Any], device: Any
    ) -> Tuple[Any, ...]:
        op, name = fields["op"], fields.get("device", "")
        # A barrier's tensor only tells the type of device. The backend chooses the GPU.
        if device is not None and name not in self.devices and not op.endswith("barrier"):
            self.devices.add(name)
            self.recorder.fact("device", True, device=name, uuid=torch_compat.device_uuid(device))
        kind = name.partition(":")[0]
        fields.setdefault("timeout_s", group.changed_timeouts.get(kind))
        if group.channels.get(kind, kind) != kind:
            fields["counts_as"] = kind = group.channels[kind]
        channel = (kind, (op, fields.get("peer")) if op in ("send", "recv") else None)
        signature = self.recorder.define(spool, {key: value for key, value in fields.items() if value is not None})
        any_source = op == "recv" and "peer" not in fields
        return signature, group.positions.setdefault(channel, [0]), any_source, fields.get("async") is False

    def _remember_storages(self, operator: Operator, args: Tuple[Any, ...], call: int) -> None:
        if len(self.by_storage) > MOST_STORAGES:
            self.by_storage = dict(list(self.by_storage.items())[MOST_STORAGES // 2 :])
        for position, depth, _ in operator.tensors[:1]:  # what an operator writes to comes first
            for tensor in [args[position]] if depth == 0 else args[position] if depth == 1 else ():
                self.by_storage[self._storage(tensor)] = call

    def _storage(self, tensor: Any) -> int:
        try:
            return torch_compat.storage_of(tensor)
        except (RuntimeError, AttributeError, TypeError):  # sparse tensors have none
            return 0

    def waiting_kernel(self, overload: Any) -> Callable[..., Any]:
        redispatch, after, fake = torch_compat.redispatcher(overload)
        recorder = self.recorder

        def call_behind(tensor: Any) -> Optional[int]:
            storage = self._storage(tensor)
            return self.by_storage.pop(storage, None) if storage else None

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            call = None if keys.has(fake) or not args else recorder.attempt(call_behind, args[0])
            if call is None:
                return redispatch(keys & after, *args, **kwargs)
            return handles.waiting(recorder, call, sys._getframe().f_back, 0, redispatch, (keys & after, *args), kwargs)

        return kernel


def _failed_on_the_wire(error: BaseException) -> bool:
    """As against a call whose arguments were refused. Under TORCH_DISTRIBUTED_DEBUG=DETAIL every call waits inside."""
    return type(error).__name__ in ("DistNetworkError", "DistStoreError") or bool(
        _WIRE.search(frames.message_of(error))
    )


def _bucket(state: ThreadState, caller: Any) -> Optional[str]:
    """Only DDP's reducer communicates from the autograd engine with no Python in between."""
    if caller is not None and not torch_compat.is_backward(caller):
        return None
    backward = torch_compat.backward_pass()
    if backward < 0:
        return None
    count = state.bucket[1] if state.bucket[0] == backward else 0
    state.bucket = backward, count + 1
    return "gradient bucket %d" % count
