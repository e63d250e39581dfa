"""A kernel on every c10d operator, which records each call before it starts, whether Python or C++ made it."""

from __future__ import annotations

import re
import sys
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

from . import frames, groups, handles, models, ordering, sizes, torch_compat, wire
from .arguments import Operator
from .calls import CallRecorder, Entered, Fields, KnownSignature
from .cuda import captures
from .recorder import Recorder, ThreadState
from .spool import Spool
from .timing import DdpWaits

MOST_STORAGES = 256
_COMMUNICATION_ERROR = re.compile(
    "Detected mismatch|monitoredBarrier|Timed out|Connection (closed|reset)|gloo/transport|ncclUniqueId"
)
_libraries: List[Any] = []  # a kernel lives as long as its library


def install(recorder: Recorder, ddp_waits: DdpWaits) -> None:
    calls = DispatcherCalls(recorder, ddp_waits)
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
                library.impl(name, torch_compat.hide_from_dynamo(kernel), "BackendSelect", with_keyset=True)
    for helper in (
        calls.enter,
        calls.record,
        calls._bucket_stack,
        calls.returned,
        Operator.read,
        Recorder.state,
        Recorder.stack,
        Spool.event,
    ):
        torch_compat.hide_from_dynamo(helper)  # torch 2.4 cannot skip a function's callees along with it


class DispatcherCalls(CallRecorder):
    def __init__(self, recorder: Recorder, ddp_waits: DdpWaits) -> None:
        super().__init__(recorder)
        self.ddp_waits, self.timer = ddp_waits, ddp_waits.timer
        self.unbox = torch_compat.native().ProcessGroup.unbox
        self.no_torch_function = torch_compat.without_torch_function()

    def reset(self) -> None:
        super().reset()
        self.by_storage: Dict[int, int] = {}  # calls made by C++, by their output's storage, for `wait_tensor`
        self.devices: Set[str] = set()
        self.reducer_poll = models.ReducerPoll(self.recorder)
        self.changing = sizes.ChangingSizes(self.recorder)

    def kernel(self, operator: Operator, overload: Any) -> Callable[..., Any]:
        redispatch, after, fake = torch_compat.redispatcher(overload)
        recorder, enter, bits_of = self.recorder, self.enter, torch_compat.key_reader()
        by_keys: Dict[int, Tuple[Any, bool]] = {}  # by dispatch keys: the keys after ours, and if tensors are real

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            bits, entered = bits_of(keys), None
            rest, real = by_keys.get(bits) or by_keys.setdefault(bits, (keys & after, not keys.has(fake)))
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
                recorder.attempt(self.raised, operator, entered, error)
                raise
            finally:
                entered[2].inside = 0
            if entered[2].timed:
                recorder.attempt(recorder.gpu_timer.end, entered[2].timed, entered[3])
            if not entered[0] and recorder.spool is not None:
                try:
                    self.returned(entered)
                except Exception as error:
                    recorder.fail(error)
            return result

        return kernel

    def enter(self, operator: Operator, args: Tuple[Any, ...]) -> Optional[Entered]:
        """Read the operator's arguments and record the call. This runs on every call, so each line costs time."""
        recorder = self.recorder
        spool, state = recorder.spool, getattr(recorder.local, "state", None) or recorder.state()
        if spool is None:
            return None
        direct = state.direct
        state.direct = state.timed = stream = None
        below: Tuple[int, ...] = ()
        if direct is None:  # torch's C++ makes the call
            process_group, options = self.unbox(args[operator.group]), None  # type: ignore[index]
            caller = sys._getframe(1).f_back
            bucket = None if state.label else _bucket(state, caller)
            flags, label = wire.INTERNAL, state.label or bucket
        else:
            process_group, options, caller = direct
            flags, label, bucket = 0, state.label, None
        group = groups.live.get(id(process_group)) or groups.find(recorder, process_group)
        with self.no_torch_function():
            values, first = operator.read(args, options, not bucket)  # a bucket keeps its reduce op
            dtype = None if first is None else first.dtype
            device = None if first is None or first.is_cpu else first.device
            on_gpu = device is not None and first.is_cuda
        if on_gpu:
            stream, capturing = torch_compat.stream_of(device)
            if capturing:
                flags, captures.has_calls = flags | wire.CAPTURED, True
            below = () if state.owner else ordering.backward_key(state)
        stack = self._bucket_stack(spool, state, caller, below) if bucket else recorder.stack(spool, caller, below)
        if models.wrapped.data:
            self.reducer_poll.before_call(stack, from_python=direct is not None)
        key = (operator, group, dtype, device, stream, label, *values)
        known = recorder.signatures.get(key)
        if known is None:
            with self.no_torch_function():
                values = operator.read(args, options)[0] if bucket else values
            known = recorder.signatures[key] = self._new_signature(spool, key[:6], values, first)
        is_queued = on_gpu and group.queuing
        if is_queued and known[3] and not state.batch_flags:  # a synchronous call runs on the current stream
            state.timed = self.timer.begin()
        entered = self.record(spool, state, group, known, stack, flags)
        if is_queued:
            self.timer.add_call(entered[3])
        if models.wrapped.data:
            self.ddp_waits.called(entered[3])
        if direct is None:
            self._remember_storages(operator, args, entered[3])
        return entered

    def raised(self, operator: Operator, entered: Entered, error: BaseException) -> None:
        """A call that failed while it communicated keeps its index, and is recorded as a wait that failed."""
        is_monitored, call = operator.op == "monitored_barrier", entered[3]
        if is_monitored or _failed_while_communicating(error):
            self.recorder.mark(wire.WAITING, call, value=is_monitored)
            handles.wait_failed(self.recorder, call, error)
        else:
            self.rejected(entered, error)

    def _bucket_stack(self, spool: Spool, state: ThreadState, caller: Any, below: Tuple[int, ...]) -> int:
        """The thread that waits in `backward()` does not move from one bucket of a pass to the next."""
        stack, holds_until, was_below = state.bucket_stack
        if state.bucket[1] == 1 or spool.last > holds_until or below is not was_below:
            stack = self.recorder.stack(spool, caller, below)
            state.bucket_stack = stack, self.recorder.renew_at, below
        return stack

    def _new_signature(self, spool: Spool, key: Tuple[Any, ...], values: List[Any], first: Any) -> KnownSignature:
        operator, group, _, device, stream, label = key
        kind, numbers = self.changing.take(operator, key, values) or (None, None)
        known = self.recorder.signatures.get(kind)
        if known is None:
            with self.no_torch_function():
                fields = {"stream": stream, "label": label, **operator.describe(values, first)}
            known = self._define(spool, group, sizes.with_layout(operator, fields, values) if kind else fields, device)
            if kind:
                self.recorder.signatures[kind] = known
        return known[0], known[1], known[2], known[3], numbers

    def _define(self, spool: Spool, group: groups.RecordedGroup, fields: Fields, device: Any) -> KnownSignature:
        name = fields.get("device", "")
        # A barrier's tensor only tells the type of device. The backend chooses the GPU.
        if device is not None and name not in self.devices and not fields["op"].endswith("barrier"):
            self.devices.add(name)
            if self.timer.device is None and group.queuing and device.type == "cuda":
                self.timer.device = device
            self.recorder.fact("device", True, device=name, uuid=torch_compat.device_uuid(device))
        device_type = name.partition(":")[0]
        fields.setdefault("timeout_s", group.changed_timeouts.get(device_type))
        if group.sequences.get(device_type, device_type) != device_type:
            fields["counts_as"] = group.sequences[device_type]
        return self.define(spool, group, {key: value for key, value in fields.items() if value is not None})

    def _remember_storages(self, operator: Operator, args: Tuple[Any, ...], call: int) -> None:
        if len(self.by_storage) > MOST_STORAGES:
            self.by_storage = dict(list(self.by_storage.items())[MOST_STORAGES // 2 :])
        if operator.tensors:
            position, depth, _ = operator.tensors[0]  # what an operator writes to comes first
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
            return handles.waiting(recorder, call, redispatch, (keys & after, *args), kwargs, sys._getframe().f_back, 0)

        return kernel


def _failed_while_communicating(error: BaseException) -> bool:
    """False if the arguments were refused. Under TORCH_DISTRIBUTED_DEBUG=DETAIL every call waits in the operator."""
    is_network_error = type(error).__name__ in ("DistNetworkError", "DistStoreError")
    return is_network_error or bool(_COMMUNICATION_ERROR.search(frames.message_of(error)))


def _bucket(state: ThreadState, caller: Any) -> Optional[str]:
    """The label of a call that autograd makes with no Python frame in between, which only DDP's reducer does."""
    if caller is not None and not torch_compat.is_backward(caller):
        return None
    backward = torch_compat.backward_pass()
    if backward < 0:
        return None
    count = state.bucket[1] if state.bucket[0] == backward else 0
    state.bucket = backward, count + 1
    return "gradient bucket %d" % count
