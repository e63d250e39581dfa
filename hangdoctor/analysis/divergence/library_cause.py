"""What two stacks say about a divergence inside a library, whose own lines are neither traced nor blamed."""

from __future__ import annotations

from collections.abc import Mapping

from hangdoctor.analysis.divergence.cause import Cause, MarkedLine, Reason, at
from hangdoctor.analysis.divergence.position import Pair, RankPosition
from hangdoctor.analysis.divergence.window import Window, Windows
from hangdoctor.analysis.knowledge import frameworks
from hangdoctor.analysis.matching.process import call_key
from hangdoctor.analysis.user_code import schedule
from hangdoctor.analysis.user_code.branches import shared_length
from hangdoctor.analysis.user_code.outline import statement_at
from hangdoctor.model.stacks import Frame

MOST_LISTED = 4
Place = tuple[Frame, ...]  # the user's frames, innermost first


def left_early(sources: Mapping[str, str], pair: Pair, traced: Windows | None) -> Cause | None:
    """One rank is in a library's function that the other has been through, with fewer calls or none."""
    earlier = [_previous_place(each) for each in pair]
    for maker, position in enumerate(pair):
        stack, other = position.stack, pair[1 - maker].stack
        if stack is None or other is None or position.call is None or not stack.user or other.user == stack.user:
            continue
        library = stack.library_entry
        is_same_run = _ran_no_branch(traced[maker]) if traced else not _is_in_loop(sources, stack.user)
        is_passed = (
            is_same_run if earlier[0] == stack.user else _lies_between(sources, earlier[0], stack.user, other.user)
        )
        if library and library.package not in frameworks.WITH_OWN_LOOP and earlier[0] == earlier[1] and is_passed:
            detail = (
                f"rank {pair[1 - maker].rank} came back from {library.package} to "
                f"{at(stack.user[0].file, stack.user[0].line)} after fewer calls than rank {position.rank} makes there"
            )
            return Cause(Reason.LEFT_EARLY, maker, details=(detail,))
    return None


def loop_ended(pair: Pair) -> Cause | None:
    """Both ranks were in a framework's own loop. One has come back from it, and the other goes on as before."""
    for maker, position in enumerate(pair):
        stack, other = position.stack, pair[1 - maker]
        if not (position.call and stack and stack.user and other.stack) or other.stack.handling:
            continue
        loop, start = stack.library_entry, stack.user[0]
        has_left = _previous_place(other) == stack.user and other.stack.user[-len(stack.user) :] != stack.user
        if loop and frameworks.trains(loop) and has_left and call_key(position.call.site) in other.process.counts:
            where = f"`{loop.function}` at {at(start.file, start.line)}"
            detail = f"rank {other.rank} has come back from {where}; rank {position.rank} has not"
            mark = MarkedLine(start.file, start.line or 0, observed=False)
            return Cause(Reason.FRAMEWORK_ENDED, maker, mark, (detail,))
    return None


def parted_inside(sources: Mapping[str, str], pair: Pair, maker: int | None) -> Cause | None:
    """The user's lines on the stacks say nothing, since one of them runs the framework's whole loop."""
    first, second = (each.stack.outside_torch[::-1] if each.stack else () for each in pair)
    parting, values = _parting(pair, first, second), schedule.rank_local_values(sources)
    own = (first, second)[maker or 0][shared_length(first, second) :]
    is_in_loop = next((frame.package for frame in own if frame.package), None) in frameworks.WITH_OWN_LOOP
    if not (values and is_in_loop):
        return Cause(maker=maker, details=(parting,)) if parting else None
    likeliest, *others = values
    listed = ", ".join(f"`{each.keyword}` at {at(each.file, each.line)}" for each in others[:MOST_LISTED])
    details = filter(None, (parting, listed and f"other candidates: {listed}"))
    mark = MarkedLine(likeliest.file, likeliest.line, observed=False)
    return Cause(Reason.IN_FRAMEWORK, maker, mark, tuple(details))


def _parting(pair: Pair, first: tuple[Frame, ...], second: tuple[Frame, ...]) -> str | None:
    """The frames are outermost first."""
    depth = shared_length(first, second)
    if not first[depth:] or not second[depth:] or not (first[depth].package and second[depth].package):
        return None
    functions = ([frame.function for frame in frames[depth:]] for frames in (first, second))
    ways = next(((a, b) for a, b in zip(*functions, strict=False) if a != b), None)
    where = f"their stacks part in `{first[depth].function}` of {first[depth].package}"
    return ways and f"{where}: rank {pair[0].rank} is in `{ways[0]}`, rank {pair[1].rank} in `{ways[1]}`"


def _lies_between(sources: Mapping[str, str], previous: Place | None, middle: Place, last: Place) -> bool:
    """Whether a rank cannot get from the previous call to the last without running the line in the middle."""
    depth = len(middle)
    if previous is None or len(last) < depth or last[-depth:][1:] != middle[1:]:
        return False
    frames = middle[0], last[-depth]
    passed, reached = (statement_at(sources, frame.file, frame.line) for frame in frames)
    if passed is None or reached is None or passed.scope is not reached.scope or passed.line >= reached.line:
        return False
    is_on_the_way = any(each.arm == passed.arm and each.parent is passed.parent for each in reached.chain)
    lines = [
        frame.line or 0 for frame in previous if (frame.file, frame.function) == (frames[0].file, frames[0].function)
    ]
    return is_on_the_way and not passed.inline_body and not any(passed.line <= line < reached.line for line in lines)


def _previous_place(position: RankPosition) -> Place | None:
    stack = position.previous_stack()
    return stack.user if stack else None


def _ran_no_branch(window: Window) -> bool:
    """Since its previous call."""
    process = window.position.process
    earlier = process.calls_before(window.position.at, 1)
    return not process.traces.untraced and all(id < earlier[0].id for id, _ in window.traces[-1:])


def _is_in_loop(sources: Mapping[str, str], frames: Place) -> bool:
    statements = (statement_at(sources, frame.file, frame.line) for frame in frames)
    return any(each is None or any(outer.is_loop for outer in each.chain) for each in statements)
