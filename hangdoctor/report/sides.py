"""The sides of a finding on a page: in columns where they fit, else one under another, and a cycle as a list."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size

from hangdoctor.model.diagnosis import Edge, Finding, Kind, Label
from hangdoctor.model.ranks import doing, named
from hangdoctor.model.stacks import Stack
from hangdoctor.report.escape import one_line
from hangdoctor.report.page import Page
from hangdoctor.report.wording import framework_path, guilty, located, own_frames, position, who

MOST_COLUMNS = 3
COLUMN_GAP = 3
USUAL_COLUMN = 35


def draw(page: Page, finding: Finding) -> None:
    labels = finding.calls
    if finding.edges and (not labels or (finding.kind is Kind.WAIT_CYCLE and len(labels) > 2)):
        _waits(page, finding.edges)
    elif not (_columns(page, finding, brief=False) or _columns(page, finding, brief=True)):
        for label in page.first(labels, page.limits.sides, "sides"):
            _block(page, finding, label)
    page.gap()
    _framework_paths(page, labels)
    page.gap()


def _style(finding: Finding, label: Label) -> str:
    return "bold red" if guilty(finding, label.ranks) else "bold"


def _frames(page: Page, stack: Stack | None, brief: bool = False) -> list[str]:
    return [located(frame, page.root, with_function=not brief) for frame in own_frames(stack)[: page.limits.frames]]


def _before(page: Page, label: Label) -> Sequence[tuple[int | None, str]]:
    return label.before[-page.limits.before :] if page.limits.before else ()


def _shared(indexes: Sequence[int | None]) -> str:
    """The index that all sides which have one agree on."""
    known = set(indexes) - {None}
    return str(known.pop()) if len(known) == 1 else ""


def _table(page: Page, labels: Sequence[Label], brief: bool) -> tuple[list[tuple[str, list[str]]], int]:
    """Rows of a call's index and a cell per side, and which row holds the divergent call."""
    index = _shared([label.index for label in labels])
    groups_differ = len({label.group for label in labels} - {None}) > 1
    earlier = list(zip_longest(*(reversed(_before(page, label)) for label in labels), fillvalue=(None, "")))[::-1]
    rows = [("call" if index else "", [who(label) for label in labels])]
    rows += [(index and _shared([at for at, _ in calls]), [text for _, text in calls]) for calls in earlier]
    rows.append((index, [label.text for label in labels]))
    below = [
        filter(None, [position(label, index=not index, group=groups_differ), *_frames(page, label.stack, brief)])
        for label in labels
    ]
    rows += [("", list(cells)) for cells in zip_longest(*below, fillvalue="")]
    return [(at, [one_line(cell) for cell in cells]) for at, cells in rows], len(earlier) + 1


def _columns(page: Page, finding: Finding, brief: bool) -> bool:
    """Draws the sides next to each other if they fit, and says whether it did. `brief` leaves out function names."""
    if not 1 < len(finding.calls) <= MOST_COLUMNS:
        return False
    rows, divergent = _table(page, finding.calls, brief)
    digits = max(len(at) + 2 * (number == divergent) for number, (at, _) in enumerate(rows))
    gutter = 2 + digits + (COLUMN_GAP if digits > 2 else 0)
    widths = [max(map(cell_len, column)) + COLUMN_GAP for column in zip(*(cells for _, cells in rows), strict=True)]
    spare = page.width - gutter - sum(widths) + COLUMN_GAP
    if spare < 0:
        return False
    widths = [max(width, min(USUAL_COLUMN, width + spare // len(widths))) for width in widths]
    for number, (at, cells) in enumerate(rows):
        lead = f"  >{at:>{digits - 1}}" if number == divergent else f"  {at:>{digits}}"
        styles = [_row_style(number, divergent) or _style(finding, label) for label in finding.calls]
        page.row((lead.ljust(gutter), "bold blue"), *zip(map(set_cell_size, cells, widths), styles, strict=True))
    return True


def _row_style(number: int, divergent: int) -> str | None:
    if number in (0, divergent):
        return None
    return "dim" if number < divergent else "cyan"


def _block(page: Page, finding: Finding, label: Label) -> None:
    style = _style(finding, label)
    place = position(label)
    page.paragraph("  ", who(label) + (f", {place}" if place else ""), style=style, hang=4)
    for _, text in _before(page, label):
        page.paragraph("      ", text, style="dim")
    page.paragraph("    > ", label.text, lead_style="bold blue", style=style)
    for frame in _frames(page, label.stack):
        page.paragraph("      ", frame, style="cyan")


def _waits(page: Page, edges: Sequence[Edge]) -> None:
    for edge in page.first(edges, page.limits.sides, "waits"):
        sentence = one_line(f"  {doing(edge.ranks, 'waits')} for {named(edge.on)} in {edge.text}")
        where = one_line(next(iter(_frames(page, edge.stack)), ""))
        if cell_len(sentence) + COLUMN_GAP + cell_len(where) <= page.width:
            page.row((sentence + " " * COLUMN_GAP, ""), (where, "cyan"))
        else:
            page.paragraph("  ", sentence.lstrip(), hang=6)
            if where:
                page.paragraph("      ", where, style="cyan")


def _framework_paths(page: Page, labels: Sequence[Label]) -> None:
    """Names the framework function through which each side reached its call."""
    ways: dict[str, list[int]] = {}
    for label in labels:
        if way := framework_path(label.stack):
            ways.setdefault(way.text(page.root), []).extend(label.ranks)
    for text, ranks in page.first(list(ways.items()), page.limits.sides, "ways through a framework"):
        page.paragraph("  ", f"{named(ranks)} called {text}", hang=4)
