"""The report for programs. Its keys stay as they are; `schema.json` describes them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from hangdoctor.model.diagnosis import MOST_CALLS, Citation, Diagnosis, Edge, Finding, Gap, Label
from hangdoctor.model.stacks import Stack
from hangdoctor.report import pace
from hangdoctor.report.escape import RUNNER_COMMAND
from hangdoctor.report.wording import may_be_slow, relative

SCHEMA = 1
_LIST_OF_NUMBERS = re.compile(r"\[\n[\d,\s]+\]")


def document(diagnosis: Diagnosis) -> dict[str, Any]:
    """The report as plain lists and dicts."""
    job = diagnosis.job
    return {
        "schema": SCHEMA,
        "verdict": diagnosis.verdict.value,
        "ranks": {"seen": diagnosis.ranks_seen, "expected": diagnosis.ranks_expected},
        "job": job and {"ended": job.ended and job.ended.value, "exit_code": job.exit_code},
        "findings": [_finding(finding, diagnosis.root) for finding in diagnosis.findings],
        "observations": [
            {"message": each.message, "citation": each.citation and _citation(each.citation, diagnosis.root)}
            for each in diagnosis.observations
        ],
        "notes": [{"message": note.message} for note in diagnosis.notes],
        "gaps": [_gap(gap, diagnosis.root) for gap in diagnosis.gaps],
        "coverage": _coverage(diagnosis),
        "stall": pace.stall_json(diagnosis.stall),
        "stragglers": [pace.straggler_json(each, diagnosis.root) for each in diagnosis.stragglers],
    }


def schema() -> dict[str, Any]:
    """The JSON Schema of `document`."""
    loaded: dict[str, Any] = json.loads(Path(__file__).with_name("schema.json").read_text(encoding="utf-8"))
    return loaded


def text(diagnosis: Diagnosis) -> str:
    """The document in ASCII, with each list of ranks on one line. It is safe to print to a CI log."""
    spread = json.dumps(document(diagnosis), indent=2)
    compact = _LIST_OF_NUMBERS.sub(lambda match: f"[{' '.join(match[0][1:-1].split())}]", spread)
    return inert(compact) + "\n"


def inert(encoded: str) -> str:
    """The same JSON value, escaped so that a CI runner finds no command in it."""
    return RUNNER_COMMAND.sub(r"#\\u0023", encoded)


def _finding(finding: Finding, root: str | None) -> dict[str, Any]:
    premise = finding.premise
    return {
        "kind": finding.kind.value,
        "certainty": finding.certainty.value,
        "world": {"attempt": finding.world.attempt, "index": finding.world.index},
        "message": finding.message,
        "help": finding.help,
        "culprits": _ranks(finding.culprits),
        "may_be_slow": may_be_slow(finding),
        "waiting": _ranks(finding.waiting),
        "places": [{"rank": int(p.rank), "host": p.host, "pid": p.pid, "gpu": p.gpu} for p in finding.places],
        "calls": [_call(label, root) for label in finding.calls[:MOST_CALLS]],
        "details": list(finding.details),
        "excerpts": [
            {
                "file": relative(excerpt.file, root),
                "line": excerpt.line,
                "observed": excerpt.observed,
                "lines": [{"line": number, "text": source} for number, source in excerpt.lines],
            }
            for excerpt in finding.excerpts
        ],
        "edges": [_edge(edge, root) for edge in finding.edges],
        "citations": [_citation(citation, root) for citation in finding.citations],
        "premise": premise and {"accident": premise.accident, "rank": int(premise.rank), "step": premise.step},
    }


def _gap(gap: Gap, root: str | None) -> dict[str, Any]:
    limit = gap.unsupported
    named = limit and {"feature": limit.feature, "file": limit.file and relative(limit.file, root), "line": limit.line}
    return {"message": gap.message, "help": gap.help, "unsupported": named}


def _coverage(diagnosis: Diagnosis) -> dict[str, Any] | None:
    if (covered := diagnosis.coverage) is None:
        return None
    return {
        "steps": covered.steps,
        "ranks": diagnosis.ranks_seen,
        "calls": diagnosis.calls_seen,
        "lines": covered.lines,
        "never_ran": [
            {"file": relative(each.file, diagnosis.root), "line": each.line, "text": each.text}
            for each in covered.never_ran
        ],
    }


def _citation(citation: Citation, root: str | None) -> dict[str, Any]:
    return {"file": relative(citation.file, root), "line": citation.line, "text": citation.text}


def _call(label: Label, root: str | None) -> dict[str, Any]:
    group = label.group
    members = None if group is None or group.ranks is None else _ranks(group.ranks)
    return {
        "ranks": _ranks(label.ranks),
        "op": label.op,
        "group": group and {"name": group.name, "ranks": members, "role": group.role},
        "index": None if label.index is None else int(label.index),
        "stack": _stack(label.stack, root),
        "text": label.text,
        "thread": label.thread,
    }


def _edge(edge: Edge, root: str | None) -> dict[str, Any]:
    return {
        "ranks": _ranks(edge.ranks),
        "on": _ranks(edge.on),
        "text": edge.text,
        "stack": _stack(edge.stack, root),
        "rule": edge.rule,
        "inferred": edge.inferred,
    }


def _ranks(ranks: tuple[int, ...]) -> list[int]:
    return [int(rank) for rank in ranks]  # the analysis works in numpy, whose integers JSON does not take


def _stack(stack: Stack | None, root: str | None) -> list[dict[str, Any]] | None:
    if stack is None:
        return None
    return [
        {"file": relative(frame.file, root), "line": frame.line, "function": frame.function, "package": frame.package}
        for frame in stack.outside_torch
    ]
