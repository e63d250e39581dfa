"""Reads the arguments of a c10d operator by the names and types in its schema. It looks at no tensor's values."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Tuple

from . import torch_compat

# An operator belongs to the first of these that its name starts with, underscores aside.
FAMILIES = """
    all_gather all_reduce all_to_all reduce_scatter monitored_barrier barrier broadcast gather scatter reduce send recv
""".split()
SCALARS = {
    "root_rank": "root",
    "src": "peer",
    "dst": "peer",
    "tag": "tag",
    "async_op": "async",
    "asyncOp": "async",
    "timeout": "timeout_ms",
}
SPLITS = {"input_split_sizes": "input_splits", "output_split_sizes": "output_splits"}


def family(name: str) -> str:
    """`all_gather` for `_allgather_base_`. An unknown operator goes by its own name."""
    letters = name.replace("_", "")
    return next((op for op in FAMILIES if letters.startswith(op.replace("_", ""))), name.strip("_"))


class Operator:
    """The position of each argument of one operator that we record."""

    def __init__(self, name: str, parameters: List[Tuple[str, str, Any]]) -> None:
        self.name = name
        self.op = family(name)
        self.group: Optional[int] = None
        self.reduce_op: Optional[int] = None
        self.tensors: List[Tuple[int, int, str]] = []  # position, depth of lists, field
        self.scalars: List[Tuple[int, Any, str]] = []  # position, default, field
        self.splits: List[Tuple[int, str]] = []
        self.with_reduce_op = torch_compat.reducing_options()
        self.read_boxed = torch_compat.boxed_reduce_op_reader()
        for position, (parameter, kind, default) in enumerate(parameters):
            if kind.endswith(".ProcessGroup"):
                self.group = position
            elif kind.endswith(".ReduceOp"):
                self.reduce_op = position
            elif "Tensor" in kind and not kind.startswith("Optional"):
                self.tensors.append((position, kind.count("List"), "outputs" if "output" in parameter else "inputs"))
            elif parameter in SCALARS:
                self.scalars.append((position, default, SCALARS[parameter]))
            elif parameter in SPLITS:
                self.splits.append((position, SPLITS[parameter]))

    def read(self, args: Tuple[Any, ...], options: Any, with_op: bool = True) -> Tuple[List[Any], Any]:
        """The arguments that make up the call's signature, as hashable values, and one tensor for dtype and device."""
        values: List[Any] = []
        first = None
        for position, depth, _ in self.tensors:
            tensors = args[position]
            if depth == 1 and len(tensors) == 1:
                first = tensors[0]
                values.append((first.shape,))
            else:
                flat = [tensors] if depth == 0 else tensors if depth == 1 else [t for part in tensors for t in part]
                first = flat[0] if flat else first
                values.append(tuple([tensor.shape for tensor in flat]))
        for position, default, _ in self.scalars:  # trailing arguments that equal their default are left out
            values.append(args[position] if position < len(args) else default)
        for position, _ in self.splits:
            values.append(tuple(args[position]))
        if self.reduce_op is not None:
            # Asking the boxed object takes several times as long. A ReduceOp's hash is its number.
            if type(options) in self.with_reduce_op:
                values.append(hash(options.reduceOp))
            else:
                values.append(self.read_boxed(args[self.reduce_op]) if with_op else -1)
        return values, first

    def parts(self, values: List[Any]) -> Tuple[List[Any], List[Any], List[Any]]:
        """Of what `read` has given: the lists of shapes, the lists of splits, and all else."""
        scalars_at = len(self.tensors)
        splits_at = scalars_at + len(self.scalars)
        end = splits_at + len(self.splits)
        return values[:scalars_at], values[splits_at:end], values[scalars_at:splits_at] + values[end:]

    def describe(self, values: List[Any], first: Any) -> Dict[str, Any]:
        names = [field for _, _, field in self.tensors + self.scalars] + [field for _, field in self.splits]
        fields = {"op": self.op, "operator": self.name, **dict(zip(names, values))}
        if self.reduce_op is not None and values[-1] is not None:
            known = values[-1] < len(torch_compat.REDUCE_OPS)
            fields["reduce_op"] = torch_compat.REDUCE_OPS[values[-1]] if known else str(values[-1])
        timeout_ms = fields.pop("timeout_ms", None)
        if isinstance(timeout_ms, int) and timeout_ms > 0:
            fields["timeout_s"] = timeout_ms / 1000
        if first is not None:
            fields["device"] = str(first.device)
            fields["dtype"] = str(first.dtype).rpartition(".")[2]
        if self.op.endswith("barrier"):  # its tensor only carries the device
            fields.pop("inputs", None)
            fields.pop("dtype", None)
        return fields
