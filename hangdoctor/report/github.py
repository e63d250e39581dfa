"""GitHub Actions: an annotation on each guilty line, and a summary for the job's page."""

from __future__ import annotations

import os
import re
from typing import TextIO

from hangdoctor.model.diagnosis import Diagnosis, Finding, Verdict
from hangdoctor.report import terminal
from hangdoctor.report.escape import one_line
from hangdoctor.report.repository import in_repository
from hangdoctor.report.wording import fault_line, headline, statement, title

MOST_ANNOTATIONS = 10  # GitHub shows no more errors for one step
LONGEST_SENTENCE = 1000
_IN_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_PROPERTY = {**_IN_MESSAGE, **str.maketrans({":": "%3A", ",": "%2C"})}


def running() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def publish(lines: str, markdown: str, log: TextIO) -> None:
    """Hands `commands` and a `summary` to the runner. A summary that cannot be written never changes the verdict."""
    log.write(lines)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as page:
                page.write(markdown)
        except OSError as error:
            log.write(f"hangdoctor: cannot write the job summary: {one_line(str(error))}\n")
    log.flush()


def commands(diagnosis: Diagnosis) -> str:
    """The annotations as workflow commands, one per line. A clean run has none."""
    if diagnosis.verdict is Verdict.INCONCLUSIVE:
        lead, sentence = headline(diagnosis)
        for gap in diagnosis.limits[:1]:
            place = _place(diagnosis, gap.unsupported.file, gap.unsupported.line) if gap.unsupported else {}
            return _error({**place, "title": f"hangdoctor: {lead}"}, sentence, gap.message, f"help: {gap.help}")
        return _error({"title": f"hangdoctor: {lead}"}, sentence, *(gap.message for gap in diagnosis.gaps[:3]))
    return "".join(_annotation(diagnosis, finding) for finding in diagnosis.findings[:MOST_ANNOTATIONS])


def summary(diagnosis: Diagnosis) -> str:
    """Markdown, with all text from the job inside a code block that it cannot close."""
    screen = terminal.text(diagnosis, width=100)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", screen))])
    return f"### hangdoctor: {headline(diagnosis)[0]}\n\n{fence}text\n{screen}{fence}\n\n"


def _annotation(diagnosis: Diagnosis, finding: Finding) -> str:
    properties = _place(diagnosis, *(fault_line(finding) or (None, None)))
    properties["title"] = f"hangdoctor: {title(diagnosis, finding)}"
    return _error(properties, statement(finding), f"help: {finding.help}")


def _place(diagnosis: Diagnosis, file: str | None, line: int | None) -> dict[str, str]:
    if file is None:
        return {}
    return {"file": in_repository(file, diagnosis.root)} | ({} if line is None else {"line": str(line)})


def _error(properties: dict[str, str], *sentences: str) -> str:
    listed = ",".join(f"{name}={one_line(value).translate(_IN_PROPERTY)}" for name, value in properties.items())
    message = "\n".join(one_line(sentence)[:LONGEST_SENTENCE] for sentence in sentences)
    return f"::error {listed}::{message.translate(_IN_MESSAGE)}\n"
