"""Puts a wrapper in the place of a function, so that it binds, pickles and is inspected as the original is."""

from __future__ import annotations

import functools
from types import BuiltinFunctionType
from typing import Any, Callable

from . import torch_compat


def replace(owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """Put `make(original)` in the place of a function or method, if this torch or Python has it."""
    original = getattr(owner, name, None)
    if original is None:
        return
    wrapper: Any = functools.update_wrapper(make(original), original)
    if hasattr(original, "__code__"):
        torch_compat.hide_only_itself(wrapper)
    else:
        # pybind11 looks for a Python override of a virtual method, unless the running frame has that method's name.
        if hasattr(wrapper.__code__, "replace"):
            wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        wrapper.__dict__["_torchdynamo_disable"] = True
        torch_compat.hide(wrapper)
    if isinstance(original, BuiltinFunctionType) and not isinstance(owner, type):
        wrapper = _as_builtin(wrapper, original, owner.__name__, name)
    setattr(owner, name, wrapper)


def _as_builtin(wrapper: Callable[..., Any], original: Any, module: str, name: str) -> Any:
    """A function that is kept as a class attribute gets `self` as its first argument. A builtin does not."""

    class Builtin:
        __call__ = staticmethod(wrapper)
        __class__ = BuiltinFunctionType  # type: ignore[assignment]

        def __getattr__(self, attribute: str) -> Any:
            return getattr(original, attribute)

        def __repr__(self) -> str:
            return repr(original)

        def __reduce__(self) -> str:
            return name

    builtin = Builtin()
    vars(builtin).update(vars(wrapper), __doc__=original.__doc__, __module__=module)  # where pickle finds it again
    return builtin
