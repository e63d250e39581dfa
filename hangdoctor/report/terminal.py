"""The report for people: one screen, laid out like a compiler's error, and complete without colour."""

from __future__ import annotations

import sys

from rich.text import Text

from hangdoctor.model.diagnosis import Diagnosis, Excerpt, Finding, ThreadStack, Verdict
from hangdoctor.model.stacks import Stack
from hangdoctor.report import pace, sides, wording
from hangdoctor.report.escape import one_line
from hangdoctor.report.page import Limits, Page

SCREEN_LINES = 40
NARROWEST, WIDEST = 40, 120
MOST_INDENT = 8
MOST_UNRUN_LINES = 4
_ALL = sys.maxsize
_WHOLE = Limits(sides=_ALL, before=_ALL, frames=_ALL, excerpts=_ALL, items=_ALL, stacks=0, paragraph_lines=200)
# The first of these that fits the screen is used.
_LIMITS_BY_SIZE = (
    Limits(sides=8, before=2, frames=4, excerpts=3, items=8, stacks=5, paragraph_lines=8),
    Limits(sides=8, before=1, frames=3, excerpts=2, items=6, stacks=2, paragraph_lines=6),
    Limits(sides=6, before=0, frames=2, excerpts=2, items=4, stacks=0, paragraph_lines=5),
    Limits(sides=3, before=0, frames=2, excerpts=1, items=2, stacks=0, paragraph_lines=4),
    Limits(sides=2, before=0, frames=1, excerpts=1, items=1, stacks=0, paragraph_lines=3),
)
_COLOURS = {Verdict.CLEAN: "bold green", Verdict.FAULT: "bold red", Verdict.INCONCLUSIVE: "bold yellow"}


def render(diagnosis: Diagnosis, width: int) -> Text:
    """One screen in colour. Its lines are already cut to the width, so print it with `soft_wrap`."""
    return Text("\n").join(_screen(diagnosis, min(width, WIDEST)).lines)


def text(diagnosis: Diagnosis, width: int = 80) -> str:
    """The same screen without colour."""
    return _joined(_screen(diagnosis, width))


def whole_text(diagnosis: Diagnosis, width: int = 80) -> str:
    """Every finding in full and every stack, however many screens that takes."""
    page = _page(diagnosis, width, _WHOLE)
    for thread in diagnosis.stacks:
        page.gap()
        page.paragraph("stack of ", wording.thread_name(thread), hang=2)
        for frame in thread.stack.frames:
            page.paragraph("    ", wording.located(frame, page.root), hang=6)
    return _joined(page)


def finding_text(diagnosis: Diagnosis, finding: Finding, width: int = 80) -> str:
    """One finding in full."""
    page = Page(width, _WHOLE, diagnosis.root)
    _finding(page, diagnosis, finding)
    return _joined(page)


def _joined(page: Page) -> str:
    return "".join(f"{line.plain}\n" for line in page.lines)


def _screen(diagnosis: Diagnosis, width: int) -> Page:
    for limits in _LIMITS_BY_SIZE:
        page = _page(diagnosis, width, limits)
        if len(page.lines) <= SCREEN_LINES:
            break
    return page


def _page(diagnosis: Diagnosis, width: int, limits: Limits) -> Page:
    page = Page(max(width, NARROWEST), limits, diagnosis.root)
    if not diagnosis.findings:
        lead, sentence = wording.headline(diagnosis)
        page.paragraph(f"{lead}: ", sentence, lead_style=_COLOURS[diagnosis.verdict], hang=2)
        for observation in wording.observations(diagnosis):
            page.paragraph("  - ", observation, lead_style="bold blue")
        _covered_lines(page, diagnosis)
        _stall(page, diagnosis)
    in_full = diagnosis.findings if limits is _WHOLE else diagnosis.findings[:1]
    for finding in in_full:
        page.gap()
        _finding(page, diagnosis, finding)
    if diagnosis.verdict is not Verdict.CLEAN:
        page.gap()
        _other_threads(page, diagnosis)
        page.gap()
    accidents = len({finding.premise for finding in diagnosis.findings})  # each is a fault of its own
    for finding in page.first(diagnosis.findings[len(in_full) :], max(limits.items, accidents - 1), "findings"):
        _brief(page, diagnosis, finding)
    for observation in page.first(wording.observations(diagnosis) if in_full else [], limits.items, "lines of the log"):
        page.paragraph("log: ", observation, lead_style="bold")
    pace.draw_stragglers(page, diagnosis.stragglers)
    for note in page.first(diagnosis.notes, limits.items, "notes"):
        page.paragraph("note: ", note.message, lead_style="bold")
    for gap in page.first(diagnosis.gaps, limits.items, "gaps"):
        page.paragraph("gap: ", gap.message, lead_style="bold yellow")
        if gap.help:
            page.paragraph("     help: ", gap.help, lead_style="bold green")
    if not page.lines[-1].plain:
        page.lines.pop()
    return page


def _stall(page: Page, diagnosis: Diagnosis) -> None:
    if diagnosis.stall:
        page.paragraph("stalled: ", pace.stall_text(diagnosis.stall), lead_style="bold")


def _covered_lines(page: Page, diagnosis: Diagnosis) -> None:
    if covered := wording.covered_lines(diagnosis):
        lead, sentence, lines = covered
        page.paragraph(f"{lead}: ", sentence, lead_style="bold yellow" if lines else "bold", hang=2)
        for line in page.first(lines, _ALL if page.limits is _WHOLE else MOST_UNRUN_LINES, "lines"):
            page.row((f"  {one_line(line)}", ""))


def _finding(page: Page, diagnosis: Diagnosis, finding: Finding) -> None:
    title = wording.title(diagnosis, finding)
    page.paragraph(f"{title}: ", wording.statement(finding), lead_style="bold red", style="bold", hang=2)
    page.gap()
    sides.draw(page, finding)
    files = {frame.file for label in finding.calls for frame in wording.own_frames(label.stack)}
    for excerpt in finding.excerpts[: page.limits.excerpts]:
        _excerpt(page, excerpt, name_file=files != {excerpt.file})
        page.gap()
    for detail in page.first(wording.details(finding), page.limits.items, "details"):
        page.paragraph("  - ", detail, lead_style="bold blue")
    for citation in page.first(finding.citations, page.limits.items, "lines of evidence"):
        page.paragraph("  see ", wording.cited(citation, page.root), style="dim")
    page.gap()
    if finding is diagnosis.findings[0]:
        _stall(page, diagnosis)
    if finding.culprits:
        lead, colour = wording.role_of_culprits(finding), "yellow" if wording.may_be_slow(finding) else "red"
        page.paragraph(f"{lead}: ", wording.culprits(finding, page.limits.items), lead_style=f"bold {colour}")
    if finding.help:
        page.paragraph("help: ", finding.help, lead_style="bold green")
    page.paragraph("more: ", f"hangdoctor explain {finding.kind.value}", lead_style="dim", style="dim")


def _excerpt(page: Page, excerpt: Excerpt, *, name_file: bool) -> None:
    if name_file:
        page.paragraph("  --> ", wording.file_and_line(excerpt.file, excerpt.line, page.root), style="cyan")
    lines = [(number, one_line(source)) for number, source in excerpt.lines]
    indent = min((len(source) - len(source.lstrip()) for _, source in lines if source), default=0)
    digits = max((len(str(number)) for number, _ in lines), default=0)
    sign = ">" if excerpt.observed else "?"
    for position, (number, source) in enumerate(lines):
        if position and number > lines[position - 1][0] + 1:
            page.row((f"  {'':{digits}} :", "blue"))
        marked = number == excerpt.line
        shown = source[max(indent - MOST_INDENT, 0) :]
        page.row((f"{sign if marked else ' '} {number:>{digits}} | ", "blue"), (shown, "bold" if marked else ""))


def _brief(page: Page, diagnosis: Diagnosis, finding: Finding) -> None:
    handler = finding.excerpts[0] if finding.premise and finding.excerpts else None
    place = (handler.file, handler.line) if handler else wording.fault_line(finding)
    message = wording.statement(finding) + (f" ({wording.file_and_line(*place, page.root)})" if place else "")
    page.paragraph(f"also {wording.title(diagnosis, finding)}: ", message, lead_style="bold red", hang=2)


def _other_threads(page: Page, diagnosis: Diagnosis) -> None:
    """Where threads stand in the user's code, leaving out the lines that the first finding shows."""
    if not page.limits.stacks:
        return
    shown = {
        (frame.file, frame.line)
        for finding in diagnosis.findings[:1]
        for stack in [*(label.stack for label in finding.calls), *(edge.stack for edge in finding.edges)]
        for frame in wording.own_frames(stack)[:1]
    }
    spots: dict[tuple[str, str | None, str | None], list[int]] = {}
    for thread in diagnosis.stacks:
        frames = wording.own_frames(thread.stack) if thread.thread in (None, "MainThread") else thread.stack.user
        if frames and (frames[0].file, frames[0].line) not in shown:
            where = wording.located(frames[0], page.root)
            spots.setdefault((where, thread.thread, thread.state), []).extend(thread.ranks)
    rarest_first = sorted(spots.items(), key=lambda spot: len(spot[1]))
    if spots:
        page.row(("other threads stand at:" if diagnosis.findings else "the ranks stand at:", "bold"))
    for (where, name, state), ranks in page.first(rarest_first, page.limits.stacks, "places"):
        page.paragraph("  ", f"{where}: {wording.thread_name(ThreadStack(tuple(ranks), name, state, Stack()))}", hang=4)
