"""How sets of ranks are written."""

from __future__ import annotations

from collections.abc import Iterable

MOST_SPANS = 6
_IRREGULAR = {"is": "are", "was": "were", "has": "have", "does": "do", "passes": "pass", "reaches": "reach"}


def unbroken_runs(ranks: Iterable[int]) -> list[list[int]]:
    """The first and the last rank of each."""
    runs: list[list[int]] = []
    for rank in sorted(set(map(int, ranks))):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return runs


def spans(ranks: Iterable[int]) -> str:
    """`0-2, 5`. The text stays short however many ranks there are."""
    runs = unbroken_runs(ranks)
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs[:MOST_SPANS])
    hidden = sum(high - low + 1 for low, high in runs[MOST_SPANS:])
    return f"{text} and {hidden} more" if hidden else text


def named(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2, 5`."""
    unique = set(ranks)
    if not unique:
        return "an unknown rank"
    return f"rank{'s' if len(unique) > 1 else ''} {spans(unique)}"


def doing(ranks: Iterable[int], singular: str, plural: str | None = None) -> str:
    """`rank 3 waits` or `ranks 0-2 wait`. By default the plural drops the verb's final s."""
    unique = set(ranks)
    if len(unique) <= 1:
        return f"{named(unique)} {singular}"
    if plural is None:
        words = singular.split(" ")
        at = int(words[0] == "never")
        words[at] = _IRREGULAR.get(words[at], words[at].removesuffix("s"))
        plural = " ".join(words)
    return f"{named(unique)} {plural}"
