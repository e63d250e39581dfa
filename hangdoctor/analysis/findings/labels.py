"""Builds a finding's labels, each of which shows some ranks at one place, and its lines of source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.matching.worlds import Call, Membership, listed
from hangdoctor.analysis.waits.wait_graph import Wait
from hangdoctor.model.diagnosis import MOST_CALLS, Excerpt, GroupRef, Label
from hangdoctor.model.facts import NATIVE_THREAD
from hangdoctor.model.stacks import Frame, Stack

CALLS_BEFORE = 1


def of_call(call: Call, *, with_group: bool = False, with_thread: bool = False, stack: Stack | None = None) -> Label:
    thread = call.process.thread_names.get(call.thread)
    return Label(
        ranks=(call.rank,),
        text=describe.call_text(call, with_group=with_group),
        op=describe.api(call),
        group=call.group.ref,
        index=call.index,
        stack=stack or call.stack,
        thread=thread if with_thread or (call.thread and thread != NATIVE_THREAD) else None,
    )


def of_creation(membership: Membership) -> Label:
    group = GroupRef(membership.name, listed(membership.members))
    text = describe.creation_text(membership)
    return Label((membership.rank,), text, membership.opening.how, group, stack=membership.stack)


def of_subject(subject: Call | Membership, *, with_group: bool = False) -> Label:
    return of_call(subject, with_group=with_group) if isinstance(subject, Call) else of_creation(subject)


def of_waits(waits: Iterable[Wait], *, with_group: bool = False) -> list[Label]:
    return [of_subject(wait.subject, with_group=with_group) for wait in waits]


def with_past(label: Label, call: Call) -> Label:
    """Adds the rank's previous call on that group."""
    history = call.process.history
    rows = history.on(call.sequence) if call.sequence >= 0 else np.zeros(0, int)
    earlier = call.process.calls(rows[history["id"][rows] < call.id][-CALLS_BEFORE:])
    return replace(label, before=tuple((each.index, describe.call_text(each, with_purpose=False)) for each in earlier))


def merged(labels: Iterable[Label], first: Iterable[int] = ()) -> tuple[Label, ...]:
    """Those with the ranks in `first` lead. Past the limit, one of each place is shown before a second of any."""
    ranks: dict[object, list[int]] = {}
    examples: dict[object, Label] = {}
    for label in labels:
        key = label.text, label.stack, label.thread, label.index, label.group and label.group.name
        examples.setdefault(key, label)
        ranks.setdefault(key, []).extend(label.ranks)
    leading = set(first)
    whole = [replace(examples[key], ranks=tuple(sorted(set(ranks[key])))) for key in examples]
    whole.sort(key=lambda label: leading.isdisjoint(label.ranks))
    if len(whole) > MOST_CALLS:
        first_at = {label.stack: label for label in reversed(whole)}
        few = leading if len(leading) <= 4 else set()  # more would crowd out every other side
        whole.sort(key=lambda label: (few.isdisjoint(label.ranks), first_at[label.stack] is not label))
    return tuple(whole[:MOST_CALLS])


def excerpt(
    sources: Mapping[str, str], file: str, lines: Iterable[int], marked: int, observed: bool = True
) -> tuple[Excerpt, ...]:
    text = sources.get(file, "").split("\n")
    shown = tuple((number, text[number - 1].rstrip()) for number in sorted(set(lines)) if 0 < number <= len(text))
    return (Excerpt(file, shown, marked, observed),) if file in sources and shown else ()


def line_of(sources: Mapping[str, str], frame: Frame | None) -> str:
    found = excerpt(sources, frame.file, [frame.line], frame.line) if frame and frame.line else ()
    return found[0].lines[0][1] if found else ""


def excerpts_of(sources: Mapping[str, str], labels: Iterable[Label], most: int = 3) -> tuple[Excerpt, ...]:
    """The user's innermost line of each side."""
    lines: dict[str, list[int]] = {}
    frames = (label.stack.user[0] for label in labels if label.stack and label.stack.user)
    for frame in list(dict.fromkeys(frames))[:most]:
        lines.setdefault(frame.file, []).append(frame.line or 0)
    return tuple(each for file, numbers in lines.items() for each in excerpt(sources, file, numbers, numbers[0]))
