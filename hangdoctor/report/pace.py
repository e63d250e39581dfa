"""The phrases and the JSON for a stall's time and for stragglers, which reports and `status` share."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from hangdoctor.model.diagnosis import Label, StallTime, Straggler
from hangdoctor.model.ranks import doing
from hangdoctor.model.times import clock_text, iso_text, length_text
from hangdoctor.report import wording
from hangdoctor.report.page import Page

MOST_HOSTS = 4
SPREAD_BELOW = 0.6  # of the delay, between one pair of calls


def stall_text(stall: StallTime) -> str:
    """It follows `stalled: `."""
    seen = f", seen for {length_text(stall.lasted_s)}" if stall.lasted_s else ""
    return f"since {clock_text(stall.began)}{seen}"


def hosts_text(hosts: tuple[str, ...]) -> str:
    more = f" and {len(hosts) - MOST_HOSTS} more hosts" if len(hosts) > MOST_HOSTS else ""
    return f" on {', '.join(hosts[:MOST_HOSTS])}{more}" if hosts else ""


def straggler_text(straggler: Straggler) -> str:
    """`rank 2 on node-a is 500 ms late in each step, which costs the others 90% of their time, since ...`."""
    lasts = straggler.until is None
    who, _, verb = doing(straggler.ranks, "is" if lasts else "was").rpartition(" ")
    late = f"{who}{hosts_text(straggler.hosts)} {verb} {length_text(straggler.delay_s)} late in each step"
    cost = f"which {'costs' if lasts else 'cost'} the others {straggler.share:.0%} of their time"
    if straggler.until is None:
        return f"{late}, {cost}, since {clock_text(straggler.since)}"
    length_s = (straggler.until - straggler.since).total_seconds()
    return f"{late}, {cost}, for {length_text(length_s)} from {clock_text(straggler.since)}"


def between_text(straggler: Straggler, root: str | None) -> str | None:
    if len(straggler.between) != 2:
        return None
    after, before = (call_text(label, root) for label in straggler.between)
    calls = f"between one {after} and the next" if after == before else f"between {after} and {before}"
    if straggler.between_share >= SPREAD_BELOW:
        return f"the time goes {calls}"
    return f"the time is spread over the step; the largest part, {straggler.between_share:.0%}, goes {calls}"


def draw_stragglers(page: Page, stragglers: Sequence[Straggler]) -> None:
    for straggler in page.first(stragglers, page.limits.items, "stragglers"):
        page.paragraph("straggler: ", straggler_text(straggler), lead_style="bold yellow", hang=2)
        if between := between_text(straggler, page.root):
            page.paragraph("  - ", between, lead_style="bold blue")


def call_text(label: Label, root: str | None) -> str:
    frames = wording.own_frames(label.stack)
    return label.text + (f" at {wording.located(frames[0], root, with_function=False)}" if frames else "")


def iso(moment: datetime | None) -> str | None:
    return iso_text(moment) if moment else None


def stall_json(stall: StallTime | None) -> dict[str, Any] | None:
    if stall is None:
        return None
    return {"began": iso(stall.began), "lasted_s": rounded(stall.lasted_s), "resumed": stall.resumed}


def straggler_json(straggler: Straggler, root: str | None) -> dict[str, Any]:
    return {
        "ranks": [int(rank) for rank in straggler.ranks],
        "hosts": list(straggler.hosts),
        "delay_s": rounded(straggler.delay_s),
        "share": rounded(straggler.share),
        "since": iso(straggler.since),
        "until": iso(straggler.until),
        "between": [place_json(label, root) for label in straggler.between],
    }


def place_json(label: Label, root: str | None) -> dict[str, Any]:
    frame = next(iter(wording.own_frames(label.stack)), None)
    file = frame and wording.relative(frame.file, root)
    return {"text": label.text, "op": label.op, "file": file, "line": frame and frame.line}


def rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
