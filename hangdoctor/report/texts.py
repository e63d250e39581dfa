"""Visits every text in a value of the model, so that a new field is masked and redacted with no change here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct, structs

T = TypeVar("T")
Rewrite = Callable[[str, str], "str | None"]  # takes the name of a field, and a text in it


def rewritten(tree: T, rewrite: Rewrite, prepare: Callable[[Any], Any] = lambda node: node) -> T:
    """A copy with each text put through `rewrite`, after each dataclass or struct has gone through `prepare`."""
    done: dict[int, tuple[object, object]] = {}  # many ranks share one stack; the original keeps its id taken

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, str):
            return value if isinstance(value, Enum) else rewrite(name, value)
        if isinstance(value, (tuple, list, frozenset)):
            return type(value)(visit(name, each) for each in value)
        if isinstance(value, dict):
            return {key: visit(name, each) for key, each in value.items()}
        if isinstance(value, Path):
            return Path(rewrite(name, str(value)) or "")
        if not is_dataclass(value) and not isinstance(value, Struct):
            return value
        if id(value) not in done:
            done[id(value)] = value, with_visited_fields(prepare(value))
        return done[id(value)][1]

    def with_visited_fields(node: Any) -> Any:
        if isinstance(node, Struct):
            return structs.replace(node, **{name: visit(name, getattr(node, name)) for name in node.__struct_fields__})
        return replace(node, **{field.name: visit(field.name, getattr(node, field.name)) for field in fields(node)})

    copy: T = visit("", tree)
    return copy


def texts_of(tree: object) -> list[tuple[str, str]]:
    """Each pair of a field's name and a text in it, once."""
    found: dict[tuple[str, str], str] = {}
    rewritten(tree, lambda name, text: found.setdefault((name, text), text))
    return list(found)
