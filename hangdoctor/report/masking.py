"""Masks the credentials in a value of the model, before any reporter can wrap, cut or escape its texts."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar, cast

from hangdoctor.model.credentials import mask, mask_source
from hangdoctor.model.diagnosis import Diagnosis, Excerpt
from hangdoctor.report.texts import rewritten

T = TypeVar("T")


def masked(tree: T) -> T:
    if isinstance(tree, Diagnosis):
        return cast("T", _masked_diagnosis(tree))
    return rewritten(tree, lambda _, text: mask(text))


def _masked_diagnosis(diagnosis: Diagnosis) -> Diagnosis:
    sources = {file: mask_source(text) for file, text in diagnosis.sources}

    def with_masked_lines(node: object) -> object:
        """A line may lie inside a long string, which only the whole file shows."""
        if not isinstance(node, Excerpt):
            return node
        whole = sources[node.file].split("\n") if node.file in sources else []
        lines = ((n, whole[n - 1].rstrip() if 0 < n <= len(whole) else mask(text)) for n, text in node.lines)
        return replace(node, lines=tuple(lines))

    rest = replace(diagnosis, sources=())
    rest = rewritten(rest, lambda name, text: text if name == "lines" else mask(text), with_masked_lines)
    return replace(rest, sources=tuple((mask(file), text) for file, text in sources.items()))
