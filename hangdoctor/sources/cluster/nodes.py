"""Reads a job that spans nodes: from the run folders of its nodes, and from excerpts of those that are not at hand."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from hangdoctor import rundir
from hangdoctor.model.cluster import NodeExcerpt
from hangdoctor.model.diagnosis import Ending, Job
from hangdoctor.model.evidence import Evidence
from hangdoctor.rundir import Run
from hangdoctor.sources.cluster import codec, excerpt
from hangdoctor.sources.recording import reader
from hangdoctor.sources.recording.facts import MALFORMED

NODE_FILE = "node.json"
EXCERPTS = "excerpts"
_GRAVEST_FIRST = (Ending.DEADLOCK, Ending.TIMEOUT, Ending.SIGNAL, Ending.EXITED, None)


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """What a run folder says of the job that it is a part of."""

    store: str | None = None
    runs: tuple[str, ...] = ()  # the names of the run folders of the job's nodes, as far as its supervisor knows them
    run_id: str | None = None  # only where there is no supervisor

    def save(self, run: Run) -> None:
        run.save_json(NODE_FILE, {"store": self.store, "runs": self.runs, "run_id": self.run_id})


def node_info(run: Run) -> NodeInfo:
    try:
        raw = json.loads((run.path / NODE_FILE).read_bytes())
        store, run_id = (None if raw.get(name) is None else str(raw[name]) for name in ("store", "run_id"))
        return NodeInfo(store, tuple(Path(name).name for name in raw.get("runs", ())), run_id)
    except (OSError, *MALFORMED):
        return NodeInfo()


def of_one_job(run: Run, others: Sequence[Run] = ()) -> list[Run]:
    """That run, and those of its job's other nodes that lie beside it or among `others`."""
    own = node_info(run)
    beside = rundir.runs_under(run.path.parent, 1) if own.run_id else [Run(run.path.parent / n) for n in own.runs]

    def same_job(other: Run) -> bool:
        return other.path.name in own.runs or (own.run_id is not None and node_info(other).run_id == own.run_id)

    found = [other for other in (*others, *beside) if rundir.is_run(other.path) and same_job(other)]
    return list({each.path.name: each for each in (*found, run)}.values())


def read(runs: Sequence[Run], excerpts: Sequence[NodeExcerpt] = ()) -> Iterator[Evidence]:
    """The runs are read side by side, so that the matcher need not hold one node's calls until the next one's come."""
    members = [node_info(run) for run in runs]
    shared = {name: member.store for member in members if member.store for name in member.runs}
    streams = [
        _with_shared_store(reader.read(run), member.store, shared.get(run.path.name))
        for run, member in zip(runs, members, strict=True)
    ]
    jobs, processes = [], set()
    for evidence in (each for turn in zip_longest(*streams) for each in turn if each is not None):
        jobs += [evidence.job] if evidence.job else []
        processes |= {fact.process for fact in evidence.facts}
        yield replace(evidence, job=None)
    saved = [codec.unpack(NodeExcerpt, _bytes(path)) for run in runs for path in sorted(run.path.glob(f"{EXCERPTS}/*"))]
    rest = list({each.member.run: each for each in (*saved, *excerpts) if each}.values())
    yield from excerpt.read(rest, processes, next(iter(shared.values()), None))
    heard = {run.path.name for run in runs} | {each.member.run for each in rest}
    lost = {member.run: member.lost for each in rest for member in each.members if member.run not in heard}
    jobs += [each.job for each in rest]
    yield Evidence(gaps=tuple(lost.values()), job=gravest(jobs))


def gravest(jobs: Sequence[Job]) -> Job:
    """How a job ended, given how each of its nodes did."""
    return min(jobs, key=lambda job: (_GRAVEST_FIRST.index(job.ended), not job.exit_code), default=Job())


def _with_shared_store(stream: Iterator[Evidence], own: str | None, shared: str | None) -> Iterator[Evidence]:
    for evidence in stream:
        if own != shared and evidence.facts:
            evidence = replace(evidence, facts=tuple(excerpt.with_shared_store(evidence.facts, own, shared)))
        yield evidence


def _bytes(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
