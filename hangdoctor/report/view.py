"""What the HTML page draws, as plain data of bounded size. Stacks are interned, and source is cut to what they need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from hangdoctor.model.diagnosis import Diagnosis, Edge, Finding, Label, Lane, Straggler
from hangdoctor.model.ranks import doing, named, unbroken_runs
from hangdoctor.model.stacks import Frame, Stack
from hangdoctor.model.times import clock_text
from hangdoctor.report import pace, wording
from hangdoctor.report.escape import visible
from hangdoctor.report.graph import wait_graph

CONTEXT_LINES = 10
Data = dict[str, Any]


class View:
    """`room` is the most lanes that are kept. Every other limit is a multiple or a fraction of it."""

    def __init__(self, diagnosis: Diagnosis, room: int) -> None:
        self._diagnosis = diagnosis
        self._room = room
        self._stacks: dict[Stack, int] = {}
        self._frames: dict[Frame, int] = {}

    def data(self) -> Data:
        diagnosis = self._diagnosis
        lead, sentence = wording.headline(diagnosis)
        covered = wording.covered_lines(diagnosis)
        findings = diagnosis.findings[: max(self._room // 4, 1)]
        threads = sorted(diagnosis.stacks, key=lambda thread: (not thread.stack.user, len(thread.ranks)))
        page: Data = {
            "verdict": diagnosis.verdict.value,
            "title": lead,
            "message": self._text(sentence),
            "coverage": wording.coverage(diagnosis),
            "covered": covered and {"text": f"{covered[1].capitalize()}.", "lines": self._texts(covered[2])},
            "findings": [self._finding(finding) for finding in findings],
            "moreFindings": len(diagnosis.findings) - len(findings),
            "stall": diagnosis.stall and pace.stall_text(diagnosis.stall),
            "stragglers": [self._straggler(each) for each in diagnosis.stragglers[: max(self._room // 16, 1)]],
            "notes": self._texts([*wording.observations(diagnosis), *(note.message for note in diagnosis.notes)]),
            "gaps": self._texts([gap.message + (f"\nhelp: {gap.help}" if gap.help else "") for gap in diagnosis.gaps]),
            "lanes": [self._lane(lane) for lane in self._shown_lanes()],
            "moreLanes": max(len(diagnosis.lanes) - self._room, 0),
            "threads": [self._clickable(wording.thread_name(thread), thread.stack) for thread in threads[: self._room]],
            "moreThreads": max(len(threads) - self._room, 0),
        }
        # In this order: each of the three is filled by what comes before it.
        page["stacks"] = [self._frames_of(stack) for stack in self._stacks]
        page["frames"] = [self._frame(frame) for frame in self._frames]
        page["sources"] = self._sources()
        return page

    def _text(self, text: str) -> str:
        most = 32 * self._room
        return visible(text[:most].replace("\r\n", "\n")) + ("..." if len(text) > most else "")

    def _texts(self, texts: Sequence[str]) -> list[str]:
        most = max(self._room // 4, 1)
        rest = [f"... and {len(texts) - most:,} more"] if len(texts) > most else []
        return [self._text(text) for text in texts[:most]] + rest

    def _clickable(self, text: str, stack: Stack | None) -> Data:
        """Something that can be clicked to see its stack."""
        frames = wording.own_frames(stack)
        return {
            "text": self._text(text),
            "where": self._located(frames[0]) if frames else None,
            "stack": self._stacks.setdefault(stack, len(self._stacks)) if stack and stack.frames else None,
        }

    def _located(self, frame: Frame) -> str:
        return self._text(wording.located(frame, self._diagnosis.root))

    def _finding(self, finding: Finding) -> Data:
        root = self._diagnosis.root
        return {
            "title": wording.title(self._diagnosis, finding),
            "kind": finding.kind.value,
            "message": self._text(wording.statement(finding)),
            "help": self._text(finding.help),
            "culprits": self._text(wording.culprits(finding, 8)) if finding.culprits else None,
            "role": wording.role_of_culprits(finding),
            "sides": [self._side(finding, label) for label in finding.calls],
            "excerpts": [
                {
                    "file": self._text(wording.relative(excerpt.file, root)),
                    "line": excerpt.line,
                    "observed": excerpt.observed,
                    "lines": [[number, self._text(source)] for number, source in excerpt.lines[:40]],
                }
                for excerpt in finding.excerpts[:4]
            ],
            "details": self._texts(wording.details(finding)),
            "citations": self._texts([wording.cited(citation, root) for citation in finding.citations]),
            "graph": self._graph(finding) if finding.edges else None,
        }

    def _straggler(self, straggler: Straggler) -> Data:
        between = pace.between_text(straggler, self._diagnosis.root)
        return {
            "who": named(straggler.ranks),
            "text": self._text(pace.straggler_text(straggler)),
            "between": between and self._text(between),
            "since": clock_text(straggler.since, date=False),
            "lasted": straggler.until and (straggler.until - straggler.since).total_seconds(),
            "points": [[round(each, 5) for each in astuple(point)] for point in straggler.plot],
        }

    def _side(self, finding: Finding, label: Label) -> Data:
        way = wording.framework_path(label.stack)
        return self._clickable(label.text, label.stack) | {
            "who": self._text(wording.who(label)),
            "guilty": wording.guilty(finding, label.ranks),
            "position": self._text(wording.position(label)),
            "detour": way and self._text(f"called {way.text(self._diagnosis.root)}"),
        }

    def _graph(self, finding: Finding) -> Data:
        graph = wait_graph(finding)
        names = [named(node) for node in graph.nodes]
        if graph.folded:
            names[-1] = f"{len(graph.nodes[-1]):,} other ranks"
        return {
            "nodes": [
                {"name": name, "guilty": wording.guilty(finding, node)}
                for name, node in zip(names, graph.nodes, strict=True)
            ],
            "arrows": [self._arrow(edge) | {"from": source, "to": target} for source, target, edge in graph.arrows],
            "waits": [self._wait(edge) for edge in finding.edges[: self._room // 4]],
            "moreWaits": max(len(finding.edges) - self._room // 4, 0),
        }

    def _arrow(self, edge: Edge) -> Data:
        frames = wording.own_frames(edge.stack)
        label = wording.located(frames[0], self._diagnosis.root, with_function=False) if frames else "no stack"
        return self._wait(edge) | {"label": self._text(label)}

    def _wait(self, edge: Edge) -> Data:
        sentence = f"{doing(edge.ranks, 'waits')} for {named(edge.on)} in {edge.text}"
        rule = edge.rule and self._text(edge.rule + (" (inferred)" if edge.inferred else ""))
        return self._clickable(sentence, edge.stack) | {"rule": rule, "inferred": edge.inferred}

    def _shown_lanes(self) -> list[Lane]:
        """The culprits' lanes first. Where not all fit, some room is kept for the others, to compare them with."""
        guilty = self._culprits()
        blamed = [lane for lane in self._diagnosis.lanes if not guilty.isdisjoint(lane.ranks)]
        others = [lane for lane in self._diagnosis.lanes if guilty.isdisjoint(lane.ranks)]
        return (blamed[: max(self._room - len(others), self._room // 2)] + others)[: self._room]

    def _culprits(self) -> set[int]:
        return {rank for finding in self._diagnosis.findings[:1] for rank in finding.culprits}

    def _lane(self, lane: Lane) -> Data:
        """`anchor` is the position of the call on which the lanes are aligned."""
        marked = [at for at, call in enumerate(lane.calls) if call.divergent]
        open_ = [at for at, call in enumerate(lane.calls) if call.state != "done"]
        anchor = (marked or open_ or [len(lane.calls)])[0]
        start = max(anchor - self._room, 0)
        return {
            "who": named(lane.ranks),
            "runs": unbroken_runs(lane.ranks),
            "guilty": self._culprits().issuperset(lane.ranks),
            "anchor": anchor - start,
            "calls": [
                self._clickable(call.text, call.stack)
                | {
                    "op": self._text(call.op),
                    "group": call.group and self._text(call.group),
                    "index": None if call.index is None else int(call.index),
                    "state": call.state,
                    "divergent": bool(call.divergent),
                }
                for call in lane.calls[start : anchor + self._room // 2 + 1]
            ],
        }

    def _frames_of(self, stack: Stack) -> list[int]:
        frames = stack.frames if len(stack.frames) <= self._room else stack.outside_torch[: self._room]
        return [self._frames.setdefault(frame, len(self._frames)) for frame in frames]

    def _frame(self, frame: Frame) -> Data:
        own = frame.package is None
        return {"where": self._located(frame), "file": self._text(frame.file), "line": frame.line, "own": own}

    def _sources(self) -> list[list[Any]]:
        """Pairs of a file and its numbered lines near some frame. Whoever gets the page gets no more of the source."""
        wanted: dict[str, set[int]] = {}
        for frame in self._frames:
            if frame.line:
                around = range(max(frame.line - CONTEXT_LINES, 1), frame.line + CONTEXT_LINES + 1)
                wanted.setdefault(frame.file, set()).update(around)
        files = [(file, text.split("\n")) for file, text in self._diagnosis.sources if file in wanted]
        return [
            [self._text(file), {n: self._text(lines[n - 1].rstrip()) for n in sorted(wanted[file]) if n <= len(lines)}]
            for file, lines in files
        ]
