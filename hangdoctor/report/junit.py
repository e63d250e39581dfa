"""JUnit XML: a failure for each finding, an error for an inconclusive run, and one passing case for a clean one."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hangdoctor.model.diagnosis import Diagnosis, Finding, Verdict
from hangdoctor.report import terminal
from hangdoctor.report.escape import one_line
from hangdoctor.report.repository import in_repository
from hangdoctor.report.wording import fault_line, headline, statement

SUITE = "hangdoctor"


def text(diagnosis: Diagnosis) -> str:
    screen = terminal.text(diagnosis)
    cases = [_failed(diagnosis, finding) for finding in diagnosis.findings] or [Element("testcase", name="no hang")]
    inconclusive = diagnosis.verdict is Verdict.INCONCLUSIVE
    if inconclusive:
        message = one_line(diagnosis.limits[0].message if diagnosis.limits else headline(diagnosis)[1])
        SubElement(cases[0], "error", type=diagnosis.verdict.value, message=message).text = screen
    counts = {"tests": len(cases), "failures": len(diagnosis.findings), "errors": int(inconclusive)}
    suites = Element("testsuites", {name: str(count) for name, count in counts.items()}, name=SUITE)
    suite = SubElement(suites, "testsuite", suites.attrib, skipped="0")
    if covered := _coverage(diagnosis):
        properties = SubElement(suite, "properties")
        for name, count in covered.items():
            SubElement(properties, "property", name=name, value=str(count))
    seen: dict[str, int] = {}
    for case in cases:
        name = case.attrib["name"]
        seen[name] = seen.get(name, 0) + 1
        # GitLab shows only one of the cases that share a name.
        case.attrib.update(classname=SUITE, name=name if seen[name] == 1 else f"{name} ({seen[name]})")
        suite.append(case)
    SubElement(suite, "system-out").text = screen
    indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(suites, encoding="us-ascii").decode()}\n'


def _coverage(diagnosis: Diagnosis) -> dict[str, int]:
    """Of a rehearsal: the counts that are known."""
    if (covered := diagnosis.coverage) is None:
        return {}
    counts = {"steps": covered.steps, "ranks": diagnosis.ranks_seen, "calls": diagnosis.calls_seen}
    if covered.lines is not None:
        counts |= {"lines": covered.lines, "lines-never-ran": len(covered.never_ran)}
    return {name: count for name, count in counts.items() if count is not None}


def _failed(diagnosis: Diagnosis, finding: Finding) -> Element:
    case = Element("testcase", name=finding.kind.value)
    if place := fault_line(finding):
        file = one_line(in_repository(place[0], diagnosis.root))
        case.attrib.update(name=f"{finding.kind.value} in {file}", file=file)
        if place[1] is not None:
            case.set("line", str(place[1]))
    if finding.premise:
        case.set("name", one_line(f"{case.attrib['name']} after {finding.premise.accident}"))
    failure = SubElement(case, "failure", type=finding.kind.value, message=one_line(statement(finding)))
    failure.text = terminal.finding_text(diagnosis, finding)
    return case
