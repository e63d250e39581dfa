"""Puts our functions in the place of torch's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def around(owner: Any, name: str) -> Callable[[F], F]:
    """The decorated function is called instead of `owner.name`, if this torch has it, and gets the original first."""

    def apply(replacement: F) -> F:
        original = getattr(owner, name, None)
        if original is not None:

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            setattr(owner, name, wrapper)
        return replacement

    return apply


def constant(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value
