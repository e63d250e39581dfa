"""What a name in the user's files stands for, through imports and aliases. A name with two meanings has none."""

from __future__ import annotations

import ast
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hangdoctor.analysis.user_code.outline import SCOPES, tree_of
from hangdoctor.model.grouping import group_by
from hangdoctor.model.stacks import package_of

MOST_HOPS = 12
_UNKNOWN = ast.Constant(...)


@dataclass(eq=False)
class Scope:
    """A module, class or function, with what it binds: an imported dotted name, an inner scope or an expression."""

    file: str
    node: ast.AST
    parent: Scope | None = None
    bound: dict[str, list[str | Scope | ast.expr]] = field(default_factory=dict)
    starred: list[str] = field(default_factory=list)  # the modules of its `from ... import *`
    calls: list[ast.Call] = field(default_factory=list)


Meaning = str | Scope | None  # a dotted name outside the user's files, or something that they define


class Names:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self.scopes: list[Scope] = []
        self._modules: dict[str, Scope] = {}  # by the path without `.py` or `/__init__.py`
        self._assigned: set[str] = set()  # the attributes that any line assigns
        for file, text in sorted(sources.items()):
            if package_of(file) is None and (tree := tree_of(text)):
                self._modules[file.removesuffix(".py").removesuffix("/__init__")] = self._read(Scope(file, tree))
        self._methods = Counter(name for scope in self.scopes if _is_class(scope) for name in scope.bound)
        self._by_last_name = group_by(self._modules, posixpath.basename)

    def meaning(self, node: ast.expr, scope: Scope, hops: int = 0) -> Meaning:
        if hops > MOST_HOPS:
            return None
        if isinstance(node, ast.Name):
            return self._of_name(node.id, scope, hops + 1)
        if not isinstance(node, ast.Attribute):
            return None
        if isinstance(node.value, ast.Name) and node.value.id == "self":
            return self._method(node.attr, scope)
        return self._member(self.meaning(node.value, scope, hops + 1), node.attr, hops + 1)

    def _of_name(self, name: str, start: Scope, hops: int) -> Meaning:
        scope = start
        while scope.parent and (name not in scope.bound or (scope is not start and _is_class(scope))):
            scope = scope.parent
        if name not in scope.bound and len(scope.starred) == 1 and hops <= MOST_HOPS:
            return self._imported(f"{scope.starred[0]}.{name}", hops + 1)
        meanings = {self._of_binding(each, scope, hops + 1) for each in scope.bound.get(name, ())}
        return meanings.pop() if len(meanings) == 1 else None

    def _of_binding(self, binding: str | Scope | ast.expr, scope: Scope, hops: int) -> Meaning:
        if hops > MOST_HOPS:
            return None
        if isinstance(binding, str):
            return self._imported(binding, hops)
        return binding if isinstance(binding, Scope) else self.meaning(binding, scope, hops)

    def _imported(self, dotted: str, hops: int) -> Meaning:
        """A relative import's name starts with its folder."""
        if dotted.partition(".")[0] == "torch":
            return dotted
        folder, slash, names = dotted.rpartition("/")
        path = f"{folder}/{names.replace('.', '/')}"
        alike = self._by_last_name.get(posixpath.basename(path), ())
        found = [self._modules[name] for name in alike if (name == path if slash else name.endswith(path))]
        if found or "." not in names:
            return found[0] if len(found) == 1 else dotted
        owner, _, name = dotted.rpartition(".")
        module = self._imported(owner, hops)
        return self._of_name(name, module, hops + 1) if isinstance(module, Scope) else dotted

    def _member(self, owner: Meaning, name: str, hops: int) -> Meaning:
        if isinstance(owner, str):
            return self._imported(f"{owner}.{name}", hops)
        if owner is None or owner.parent is not None or name in self._assigned:
            return None
        inner = self._modules.get(posixpath.join(posixpath.dirname(owner.file), name))
        is_package = owner.file.endswith("/__init__.py")
        return inner if is_package and inner and name not in owner.bound else self._of_name(name, owner, hops)

    def _method(self, name: str, scope: Scope) -> Meaning:
        """Of the class around it, unless another class may override it."""
        owner = scope.parent
        if owner is None or not _is_class(owner) or name in self._assigned:
            return None
        defined = owner.bound.get(name, ())
        return defined[0] if len(defined) == self._methods[name] == 1 and isinstance(defined[0], Scope) else None

    def _read(self, scope: Scope) -> Scope:
        self.scopes.append(scope)
        waiting = list(ast.iter_child_nodes(scope.node))
        while waiting:
            node = waiting.pop()
            if isinstance(node, SCOPES):
                inner = self._read(Scope(scope.file, node, scope))
                scope.bound.setdefault(getattr(node, "name", ""), []).append(inner)
                continue
            if isinstance(node, ast.Call):
                scope.calls.append(node)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._assigned.add(node.attr)
            for name, binding in _bindings(node, scope.file):
                self._bind(scope, name, binding)
            waiting += [node.value] if _is_alias(node) else ast.iter_child_nodes(node)  # type: ignore[attr-defined]
            for name in node.names if isinstance(node, (ast.Global, ast.Nonlocal)) else ():
                outer = scope.parent
                while outer is not None:
                    self._bind(outer, name, _UNKNOWN)
                    outer = outer.parent
        return scope

    def _bind(self, scope: Scope, name: str, binding: str | ast.expr) -> None:
        if name == "*" and isinstance(binding, str):
            scope.starred.append(binding.removesuffix(".*"))
        elif not (isinstance(binding, ast.Constant) and binding.value is None):  # as after a failed import
            scope.bound.setdefault(name, []).append(binding)


def _is_class(scope: Scope) -> bool:
    return isinstance(scope.node, ast.ClassDef)


def _is_alias(node: ast.AST) -> bool:
    return isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets)


def _bindings(node: ast.AST, file: str) -> Iterator[tuple[str, str | ast.expr]]:
    if isinstance(node, ast.Import):
        for each in node.names:
            top = each.name.partition(".")[0]
            yield (each.asname, each.name) if each.asname else (top, top)
    elif isinstance(node, ast.ImportFrom):
        module = node.module or ""
        if node.level:
            outer, _, package = file.rsplit("/", node.level)[0].rpartition("/")
            module = f"{outer}/{package}.{module}".rstrip(".")
        yield from ((each.asname or each.name, f"{module}.{each.name}") for each in node.names)
    elif isinstance(node, ast.Assign) and _is_alias(node):
        yield from ((target.id, node.value) for target in node.targets if isinstance(target, ast.Name))
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id, _UNKNOWN
    elif isinstance(node, ast.arg):
        yield node.arg, _UNKNOWN
