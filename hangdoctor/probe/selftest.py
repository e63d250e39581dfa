"""Tries the dispatcher hook on a torch that is newer than any we know, before a call of the job depends on it."""

from __future__ import annotations

from typing import Any, Dict, List, Optional

from . import frames, torch_compat
from .arguments import Operator
from .recorder import warn

NEWEST_KNOWN = (2, 16)


class _Seen(Exception):
    """Ends the trial call before it reaches a backend."""


def dispatcher_hook_works() -> bool:
    """Warns if an unknown release fails the trial."""
    problem = _problem() if torch_compat.release() > NEWEST_KNOWN else None
    if problem:
        version = torch_compat.version()
        warn("torch %s fails our self-test (%s); only calls from Python are recorded" % (version, problem))
    return not problem and torch_compat.has_dispatcher_hook()


def _problem() -> Optional[str]:
    try:
        fields = _trial_call()
    except Exception as error:
        return frames.summary(error, 200)
    wanted = {"op": "all_reduce", "inputs": ((3,),), "dtype": "float32", "reduce_op": "sum", "size": 1}
    return None if all(fields.get(name) == value for name, value in wanted.items()) else "a trial call was misread"


def _trial_call() -> Dict[str, Any]:
    """What a kernel reads of one all-reduce. Its group has one rank, no backend and its own store: nothing is sent."""
    torch, native = torch_compat.torch(), torch_compat.native()
    overloads = dict(torch_compat.operators("c10d"))
    operator = Operator("allreduce_", torch_compat.parameters(overloads["allreduce_"]))
    _, after, fake = torch_compat.redispatcher(overloads["allreduce_"])
    tensor = torch.empty(3, dtype=torch.float32, device="cpu")
    torch_compat.storage_of(tensor)
    torch_compat.backward_pass()
    seen: List[Dict[str, Any]] = [{}]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> None:
        torch_compat.key_reader()(keys & after), keys.has(fake)
        size = native.ProcessGroup.unbox(args[operator.group]).size()  # type: ignore[index]
        seen.append({"size": size, **operator.describe(*operator.read(args, None))})
        raise _Seen

    library = torch.library.Library("c10d", "IMPL")
    try:
        library.impl("allreduce_", kernel, "BackendSelect", with_keyset=True)
        native.ProcessGroup(native.HashStore(), 0, 1).allreduce([tensor])
    except _Seen:
        pass
    finally:
        torch_compat.destroy(library)
    return seen[-1]
