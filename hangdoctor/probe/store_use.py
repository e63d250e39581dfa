"""Records the keys that a rank sets in a store, and those that keep it waiting.

A store's operation takes about a microsecond, so the job's thread only leaves a note in memory. The probe's own thread
writes down what it finds there.
"""

from __future__ import annotations

from collections import deque
from typing import Any, Callable, Deque, Dict, List, Optional, Tuple

from . import frames, patching, threads, torch_compat
from .recorder import Recorder, ThreadState

MOST_KEYS = 8  # of one wait
MOST_KEYS_SET = 64
Arguments = Tuple[Any, ...]
_keys_set: Deque[Any] = deque(maxlen=MOST_KEYS_SET)
_written: Dict[ThreadState, Arguments] = {}  # the waits that the log shows as open
_writing = [threads.RLock()]


def install(recorder: Recorder) -> None:
    def failed(state: ThreadState, args: Arguments) -> None:
        with _writing[0]:
            state.store_wait = None
            if _written.pop(state, None) is not args:
                _write(recorder, state, "wait", args)
            _write(recorder, state, "failed", (), frames.here())

    def waiting(original: Any) -> Callable[..., Any]:
        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            state = getattr(recorder.local, "state", None) or recorder.attempt(recorder.state)
            if state is None or state.creating is not None:
                return original(self, *args, **kwargs)
            state.store_wait = args
            try:
                return original(self, *args, **kwargs)
            except BaseException:
                recorder.attempt(failed, state, args)
                raise
            finally:
                state.store_wait = None

        return wait

    def setting(original: Any) -> Callable[..., Any]:
        def put(self: Any, key: Any, value: Any) -> Any:
            remember(key)
            return original(self, key, value)

        return put

    remember = _keys_set.append
    recorder.on_fork.append(_forget)
    for name, make in (("wait", waiting), ("get", waiting), ("multi_get", waiting), ("set", setting)):
        patching.replace(torch_compat.native().Store, name, make)


def report(recorder: Recorder) -> None:
    """Bring the log up to date."""
    with _writing[0]:
        keys = [_keys_set.popleft() for _ in range(len(_keys_set))]
        if keys:
            recorder.fact("store", action="set", keys=_texts(keys))
        waits = {state: state.store_wait for state in list(recorder.threads.values())}
        for state in [state for state, args in _written.items() if waits.get(state) is not args]:
            del _written[state]
            _write(recorder, state, "done", ())
        for state, args in waits.items():
            if args is not None and state not in _written:
                _written[state] = args
                _write(recorder, state, "wait", args)


def _write(
    recorder: Recorder, state: ThreadState, action: str, args: Arguments, stack: Optional[frames.Frames] = None
) -> None:
    keys = list(args[0]) if args and isinstance(args[0], list) else list(args[:1])
    recorder.fact("store", action=action, keys=_texts(keys[:MOST_KEYS]), stack=stack, thread=state.number)


def _texts(keys: List[Any]) -> List[str]:
    return [str(key)[:200] for key in keys if isinstance(key, (str, bytes))]


def _forget() -> None:
    _keys_set.clear()
    _written.clear()
    _writing[0] = threads.RLock()
