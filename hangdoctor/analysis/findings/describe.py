"""Words calls, groups and places for a report, by the names that the user wrote."""

from __future__ import annotations

import os

from hangdoctor.analysis.knowledge import purposes, stack_patterns
from hangdoctor.analysis.matching.worlds import Call, Group, Membership
from hangdoctor.model.ops import RECV, SEND, Shape
from hangdoctor.model.ranks import named, spans
from hangdoctor.model.stacks import Stack


def api(call: Call) -> str:
    """The function of torch.distributed that was called: `all_gather_object`, not its inner `all_gather`."""
    op, frames = call.signature.op, call.stack.frames[:8] if call.stack else ()
    inner = [frame.function for frame in frames if frame.file.endswith(stack_patterns.C10D) and frame.function]
    public = [name for name in inner if not name.startswith(("_", "<")) and name != "batch_isend_irecv"]
    if public:
        return public[-1]
    return "i" + op if call.signature.is_p2p and call.signature.is_async else op


def title(call: Call) -> str:
    """For a sentence: `all_reduce`, or `all_reduce` (gradient bucket 3)."""
    reason = purposes.text(call.site)
    return f"`{api(call)}` ({reason})" if reason else f"`{api(call)}`"


def tensors(call: Call) -> str:
    signature = call.signature
    shapes = signature.outputs if signature.op in ("scatter", "reduce_scatter") else signature.inputs
    if not shapes or "object" in api(call):
        return ""
    count = f"{len(shapes)} x " if len(shapes) > 1 else ""
    return f"{count}{signature.dtype or ''}{shape_text(shapes[0])}"


def shape_text(shape: Shape) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"


def call_text(call: Call, *, with_group: bool = False, with_purpose: bool = True) -> str:
    signature, root = call.signature, call.group.global_rank(call.signature.root)
    parts = [api(call), tensors(call)]
    if signature.reduce_op not in (None, "sum"):
        parts.append(str(signature.reduce_op).upper())
    if root is not None:
        parts.append(f"{'dst' if signature.op in ('reduce', 'gather') else 'src'}={root}")
    if signature.op in (SEND, RECV):
        direction = "to" if signature.op == SEND else "from"
        parts.append(f"{direction} {'any rank' if signature.peer is None else call.peer}")
        parts.append(f"tag={signature.tag}" if signature.tag else "")
        parts.append("in a batch" if call.batched else "")
    if with_group:
        parts.append(f"on {group_text(call.group, brief=True)}")
    if with_purpose and (reason := purposes.text(call.site)):
        parts.append(f"({reason.replace('`', '')})")
    return " ".join(part for part in parts if part)


def group_text(group: Group, *, brief: bool = False) -> str:
    if group.is_default:
        return "the default group"
    name = f"group {group.role or (group.name or '?')[:12]}"
    return name if brief else f"{name} ({named(group.members)})"


def creation_text(membership: Membership) -> str:
    opening = membership.opening
    if membership.world_membership is None:
        return f"{opening.how}(rank={membership.rank}, world_size={membership.world.size if membership.world else '?'})"
    if opening.split is not None:
        return f"split_group([{', '.join(members_text(ranks) for ranks in opening.split[:4])}])"
    return f"{opening.how}({members_text(tuple(membership.members))})"


def members_text(ranks: tuple[int, ...]) -> str:
    return shape_text(ranks) if len(ranks) <= 6 else f"[{spans(ranks)}]"


def place(stack: Stack | None) -> str:
    frames = (stack.user or stack.outside_torch) if stack else ()
    return f"{os.path.basename(frames[0].file)}:{frames[0].line}" if frames else "an unknown line"


def listed(names: tuple[str, ...] | list[str], most: int = 6) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def first_line(text: str, most: int = 160) -> str:
    line = next((line.strip() for line in text.splitlines() if line.strip()), "")
    return line if len(line) <= most else line[: most - 3] + "..."
