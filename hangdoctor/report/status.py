"""A job's status, as one screen and as JSON."""

from __future__ import annotations

import json

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from hangdoctor.model.diagnosis import Ending
from hangdoctor.model.ranks import doing, named
from hangdoctor.model.status import JobState, JobStatus, StepTime
from hangdoctor.model.times import clock_text, length_text
from hangdoctor.report import pace, wording
from hangdoctor.report.escape import one_line
from hangdoctor.report.json import inert
from hangdoctor.report.page import Limits, Page

SCHEMA = 1
NARROWEST = 40
USUAL_HEIGHT = 40
NOTABLE_CHANGE = 0.05  # in the time of a step
_ROWS = ((12, 4), (8, 3), (5, 2), (3, 1), (1, 1))  # places, and items of other lists; the first that fits is used
_COLOURS = {JobState.PROGRESSING: "bold green", JobState.STALLED: "bold red", JobState.UNKNOWN: "bold yellow"}


def render(status: JobStatus, width: int, height: int = USUAL_HEIGHT) -> Text:
    for places, items in _ROWS:
        limits = Limits(sides=places, before=0, frames=1, excerpts=0, items=items, stacks=0, paragraph_lines=4)
        page = Page(max(width, NARROWEST), limits, status.root)
        _draw(page, status)
        if len(page.lines) <= height:
            break
    return Text("\n").join(page.lines)


def as_json(status: JobStatus) -> str:
    job, step = status.job, status.step_time
    document = {
        "schema": SCHEMA,
        "state": status.state.value,
        "run": status.folder,
        "ranks": {"seen": status.ranks_seen, "expected": status.ranks_expected},
        "idle_s": pace.rounded(status.idle_s),
        "last_progress": pace.iso(status.last_progress),
        "deadlocked": status.deadlocked,
        "job": job and {"ended": job.ended and job.ended.value, "exit_code": job.exit_code},
        "outcome": status.outcome,
        "step_s": step and pace.rounded(step.now_s),
        "earlier_step_s": step and pace.rounded(step.earlier_s),
        "places": [{"ranks": each.ranks, **pace.place_json(each, status.root)} for each in status.places],
        "waits": [{"ranks": each.ranks, "on": each.on, "hosts": each.hosts} for each in status.awaiting],
        "stragglers": [pace.straggler_json(each, status.root) for each in status.stragglers],
        "notes": [{"message": note} for note in status.notes],
    }
    return inert(json.dumps(document)) + "\n"


def _draw(page: Page, status: JobStatus) -> None:
    colour = _COLOURS.get(status.state, "bold")
    page.paragraph(f"{status.state.value}: ", _headline(status), lead_style=colour, style="bold", hang=2)
    page.paragraph("run: ", status.folder, lead_style="dim", style="dim")
    if status.ranks_seen:
        page.paragraph("job: ", _size(status), lead_style="dim", style="dim")
    page.gap()
    if status.outcome:
        page.paragraph("report: ", status.outcome, lead_style="bold")
    if status.step_time:
        page.paragraph("step: ", _step_text(status.step_time, status.state), lead_style="bold")
    pace.draw_stragglers(page, status.stragglers)
    for each in page.first(status.awaiting, page.limits.items, "waits"):
        verb = "waited" if status.state is JobState.ENDED else "waits"
        sentence = f"{doing(each.ranks, verb)} for {named(each.on)}{pace.hosts_text(each.hosts)}"
        if each.ranks == each.on:
            sentence = f"{doing(each.ranks, verb)} for each other"
        page.paragraph("waiting: ", sentence, lead_style="bold yellow")
    if status.state is JobState.STALLED and not status.awaiting:
        page.paragraph("waiting: ", "no rank is seen to be behind the others", lead_style="bold yellow")
    page.gap()
    _places(page, status)
    page.gap()
    for note in page.first(status.notes, page.limits.items, "notes"):
        page.paragraph("note: ", note, lead_style="bold")
    if advice := _advice(status):
        page.paragraph("next: ", advice, lead_style="bold green")
    if not page.lines[-1].plain:
        page.lines.pop()


def _headline(status: JobStatus) -> str:
    last, idle = status.last_progress and clock_text(status.last_progress), length_text(status.idle_s or 0)
    if status.state is JobState.ENDED:
        return _ending(status) + (f"; last progress at {last}" if last else "")
    if last is None:
        return "no rank has made a process group yet"
    if status.state is JobState.STARTING:
        return f"no call has been made yet; the last rank moved {idle} ago, at {last}"
    if status.state is JobState.PROGRESSING:
        return f"last progress {idle} ago, at {last}"
    return f"{'deadlocked' if status.deadlocked else 'no progress'} for {idle}, since {last}"


def _ending(status: JobStatus) -> str:
    job = status.job
    if job is None or job.ended is None:
        return "its processes are gone"
    if job.ended in (Ending.DEADLOCK, Ending.TIMEOUT):
        return f"hangdoctor stopped the job ({job.ended.value})"
    code = "" if job.exit_code is None else f" with code {job.exit_code}"
    return f"a signal ended the job{code}" if job.ended is Ending.SIGNAL else f"the job exited{code}"


def _size(status: JobStatus) -> str:
    seen, expected = status.ranks_seen, status.ranks_expected or 0
    ranks = f"{seen:,} of {expected:,} ranks" if expected > seen else wording.counted(seen, "rank")
    return f"{ranks} on {wording.counted(status.hosts, 'host')}"


def _step_text(step: StepTime, state: JobState) -> str:
    text = f"{length_text(step.now_s)} {'now' if state is JobState.PROGRESSING else 'at last'}"
    if step.earlier_s:
        change = step.now_s / step.earlier_s - 1
        text += f", {length_text(step.earlier_s)} earlier"
        text += f" ({change:+.0%})" if abs(change) >= NOTABLE_CHANGE else ""
    return text + ("" if step.waiting_share is None else f"; ranks wait for {step.waiting_share:.0%} of it")


def _places(page: Page, status: JobStatus) -> None:
    """The rarest places, and the commonest."""
    places, most = status.places, page.limits.sides
    shown = places if len(places) <= most + 1 else (*places[: most - 1], places[-1])
    names = [named(each.ranks) for each in shown]
    column = min(max(map(cell_len, names), default=0), page.width // 3)
    for name, label in zip(names, shown, strict=True):
        if cell_len(name) > column:
            name = f"{len(label.ranks):,} ranks from {label.ranks[0]}"
        lead = f"  {set_cell_size(one_line(name), max(column, cell_len(name)))}  "
        page.paragraph(lead, pace.call_text(label, page.root), lead_style="bold")
    if len(shown) < len(places):
        page.row((f"  ... and {len(places) - len(shown):,} more places", "dim"))


def _advice(status: JobStatus) -> str | None:
    if status.deadlocked:
        return "it cannot go on: read `report.txt` in the run folder, and fix that line"
    if status.state is JobState.STALLED:
        return "`hangdoctor analyze` on the run folder gives the likely cause and the stacks"
    if status.state is JobState.ENDED and status.outcome is None:
        return "`hangdoctor analyze` on the run folder gives the verdict"
    return None
