"""Puts a wrapper in the place of a function, so that it binds, pickles and is inspected as the original is."""

from __future__ import annotations

import functools
import inspect
from types import BuiltinFunctionType
from typing import Any, Callable

from . import frames, torch_compat


def replace(owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """Put `make(original)` in the place of a function or method, if this torch or Python has it."""
    original = getattr(owner, name, None)
    if original is None:
        return
    wrapper: Any = functools.update_wrapper(make(original), original)
    stored = inspect.getattr_static(owner, name, original)
    if hasattr(original, "__code__"):
        torch_compat.hide_from_dynamo(wrapper, with_callees=False)
    elif type(stored).__name__ == "instancemethod":  # pybind11 binds its builtins with this
        wrapper = type(stored)(_as_builtin(_hidden(wrapper, name), stored.__func__, name))
    elif isinstance(original, BuiltinFunctionType) and not isinstance(owner, type):
        wrapper = _as_builtin(_hidden(wrapper, name), original, name)
        wrapper.__module__ = owner.__name__  # pickle looks it up there; that of `os._exit` would be `posix`
    else:
        _hidden(wrapper, name)
    setattr(owner, name, wrapper)


def before(owner: Any, name: str, action: Callable[..., Any]) -> None:
    """Call `action` before each call of a method, with the same arguments. Its failure never reaches the job."""

    def make(original: Any) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                action(self, *args, **kwargs)
            except Exception as error:
                if frames.came_from_signal_handler(error):
                    raise
            return original(self, *args, **kwargs)

        return method

    replace(owner, name, make)


def after(owner: Any, name: str, action: Callable[..., Any]) -> None:
    """As `before`, but after each call that has returned."""

    def make(original: Any) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            try:
                action(self, *args, **kwargs)
            except Exception as error:
                if frames.came_from_signal_handler(error):
                    raise
            return result

        return method

    replace(owner, name, make)


def _hidden(wrapper: Any, name: str) -> Any:
    """Dynamo does not trace native functions, so it must not trace our wrapper of one either."""
    # pybind11 looks for a Python override of a virtual method, unless the running frame has that method's name.
    if hasattr(wrapper.__code__, "replace"):
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    wrapper.__dict__["_torchdynamo_disable"] = True
    return torch_compat.hide_from_dynamo(wrapper)


def _as_builtin(wrapper: Callable[..., Any], original: Any, name: str) -> Any:
    """Make the wrapper act as a builtin, which unlike a function does not get `self` when stored on a class."""

    class Builtin:
        __call__ = staticmethod(wrapper)
        __class__ = BuiltinFunctionType  # type: ignore[assignment]

        def __getattr__(self, attribute: str) -> Any:
            return getattr(original, attribute)

        def __repr__(self) -> str:
            return repr(original)

        def __reduce__(self) -> Any:
            reduced = original.__reduce__()
            return name if isinstance(reduced, str) else reduced  # a name is looked up in `__module__`

    builtin = Builtin()
    vars(builtin).update(vars(wrapper), __doc__=original.__doc__, __module__=getattr(original, "__module__", None))
    return builtin
