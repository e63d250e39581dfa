"""Reads excerpts, whether they came through a store, a folder or a console, with the reader of whole logs."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from hangdoctor.model.cluster import CallChecksum, LogExcerpt, NodeExcerpt
from hangdoctor.model.diagnosis import Gap
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.facts import Fact, GroupOpening, SourceText, Started
from hangdoctor.probe import wire
from hangdoctor.sources.recording.events import EVENT
from hangdoctor.sources.recording.facts import MALFORMED
from hangdoctor.sources.recording.log import LogReader


class _ExcerptLog(LogReader):
    def __init__(self, log: LogExcerpt, texts: Sequence[str]) -> None:
        super().__init__(Path(log.process), Path())
        columns = np.frombuffer(base64.b64decode(log.events), np.uint8).reshape(EVENT.itemsize, -1)
        self.body = [
            *((wire.DEFINITION, wire.ID.pack(n % 2**64) + texts[text].encode()) for n, text in log.definitions),
            *((wire.FACT, texts[text].encode()) for text in log.facts),
        ]
        if columns.size:
            self.body.append((wire.EVENTS, wire.ID.pack(log.base % 2**62) + columns.T.tobytes()))
        self._lost = log.partial
        self.permanent = self._before_cut(self._facts([texts[text].encode() for text in log.head], permanent=True))


def read(excerpts: Sequence[NodeExcerpt], known: Collection[str] = (), store: str | None = None) -> Iterator[Evidence]:
    """The excerpts of one job's nodes. The `known` processes have whole logs, which name the job's store `store`."""
    store = store or next((excerpt.store for excerpt in excerpts if excerpt.store), None)
    logs: list[_ExcerptLog] = []
    facts: list[Fact] = []
    for excerpt in excerpts:
        try:
            own = [_ExcerptLog(log, excerpt.texts) for log in excerpt.logs if log.process not in known]
        except MALFORMED:
            yield Evidence(gaps=(Gap(f"the excerpt of node {excerpt.member.host} is damaged", "use its run folder"),))
            continue
        logs += own
        facts += with_shared_store((fact for log in own for fact in log.permanent), excerpt.store, store)
        facts += (SourceText(process="", file=file, text=text) for file, text in excerpt.sources)
    # An excerpt holds one attempt, and torchrun counts a restart only on the nodes where a rank has failed.
    attempt = max((fact.attempt for fact in facts if isinstance(fact, Started)), default=0)
    for place, fact in enumerate(facts):
        if isinstance(fact, Started):
            facts[place] = replace(fact, attempt=attempt, observes=(*fact.observes, "excerpt"))
    yield Evidence(facts=tuple(facts))
    for log in logs:
        passing, tracks = log.decode(log.body)
        yield Evidence(facts=tuple(passing), tracks=tuple(tracks))
    if any(log.partial for excerpt in excerpts for log in excerpt.logs if log.process not in known):
        yield Evidence(gaps=older_disagreements(excerpts))


def older_disagreements(excerpts: Sequence[NodeExcerpt]) -> tuple[Gap, ...]:
    """Compares the calls that are too old for the excerpts. Their checksums tell that they differ, but not where."""
    first: dict[tuple[int, int], CallChecksum] = {}
    for each in (each for excerpt in excerpts for each in excerpt.checksums):
        other = first.setdefault((each.sequence, each.calls), each)
        if other.checksum != each.checksum:
            message = f"ranks {other.rank} and {each.rank} differ somewhere in {each.calls} collectives of one group"
            return (Gap(message, "nodes exchange only their newest calls; pass all their run folders to `analyze`"),)
    return ()


def with_shared_store(facts: Iterable[Fact], own: str | None, shared: str | None) -> Iterator[Fact]:
    """Gives the job's store one name, `shared`, since each node may reach it by another address, `own`."""
    for fact in facts:
        if own and shared and isinstance(fact, GroupOpening) and f"{fact.store}/".startswith(f"{own}/"):
            fact = replace(fact, store=shared + str(fact.store).removeprefix(own))
        yield fact
