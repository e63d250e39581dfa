"""Keeps sizes that change from call to call out of signatures, as those of MoE layers and packed sequences do.

A signature for each such call would cost the job and the supervisor many times what the call does. So one signature
says where the numbers go, and each call has its own in the events before it.
"""

from __future__ import annotations

from array import array
from typing import Any, Dict, List, Optional, Set, Tuple

from . import wire
from .arguments import Operator
from .recorder import Recorder

MOST_VARIANTS = 32  # of one call between two renewals of the definitions, that get signatures of their own
MOST_KINDS = 4096
MOST_NUMBERS = 1 << 14
_EVENT_BYTES = 4 * wire.SIZES_PER_EVENT


class ChangingSizes:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.kinds: Set[Any] = set()  # of calls that have had too many variants

    def take(self, operator: Operator, key: Tuple[Any, ...], values: List[Any]) -> Optional[Tuple[Any, List[bytes]]]:
        """For a call with a new signature: the key of the one to use instead, if any, and its sizes by event.

        `key` is all that tells signatures apart, other than `values`.
        """
        shapes, splits, others = operator.parts(values)
        kind = (*key, *others, *[tuple(map(len, each)) for each in shapes], *map(len, splits), None)
        if kind not in self.kinds:
            counts, counter = self.recorder.signatures, ("variants", kind)
            counts[counter] = counts.get(counter, 0) + 1
            if counts[counter] <= MOST_VARIANTS:
                return None
            if len(self.kinds) >= MOST_KINDS:
                self.kinds.clear()
            self.kinds.add(kind)
        try:
            numbers = array("I", [size for each in shapes for shape in each for size in shape])
            for each in splits:
                numbers.extend(each)
        except (OverflowError, TypeError, ValueError, RuntimeError):  # too large, negative, or a nested tensor's
            return None
        if not 0 < len(numbers) <= MOST_NUMBERS:
            return None
        data = numbers.tobytes()
        return kind, [data[start : start + _EVENT_BYTES] for start in range(0, len(data), _EVENT_BYTES)]


def with_layout(operator: Operator, fields: Dict[str, Any], values: List[Any]) -> Dict[str, Any]:
    """The fields of a signature, with a layout in the place of its sizes."""
    shapes, splits, _ = operator.parts(values)
    layout: Dict[str, List[Any]] = {
        "tensors": [[name, list(map(len, each))] for (_, _, name), each in zip(operator.tensors, shapes)],
        "splits": [[name, len(each)] for (_, name), each in zip(operator.splits, splits)],
    }
    sized = {name for part in layout.values() for name, _ in part}
    return {**{name: value for name, value in fields.items() if name not in sized}, "layout": layout}
