"""The three numbers by which calls are compared many at a time, without a look at any one of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.analysis.matching.worlds import Membership
from hangdoctor.model.evidence import Site, Table, Track

# `agreement.terms_key`; `agreement.balance`; and a hash that is equal for calls that would be the same fault.
KEY, BALANCE, KIND = range(3)


def of(track: Track, of_call: Table, memberships: Sequence[Membership | None]) -> Table:
    """A row for each of the three, and a column for each call. `of_call` is its site; `memberships` are by site."""
    places = [(len(each.group.members), each.group_rank) if each and each.group else (0, 0) for each in memberships]
    by_site = [
        _of_site(site, size, group_rank if site.signature.op == "all_to_all" else 0) if size else (0, 0, 0)
        for site, (size, group_rank) in zip(track.sites, places, strict=True)
    ]
    terms = np.array(by_site, np.int64).reshape(-1, 3).T.take(of_call, axis=1)
    if track.sizes is None:
        return terms
    for number, (site, (size, group_rank)) in enumerate(zip(track.sites, places, strict=True)):
        if site.layout is not None and size and len(chosen := np.flatnonzero(of_call == number)):
            signature = site.with_columns(track.sizes[chosen])
            terms[KEY, chosen] = agreement.terms_key(signature, size)
            terms[BALANCE, chosen] = agreement.balance(signature, group_rank, size)
    return terms


@lru_cache(maxsize=8192)
def _of_site(site: Site, group_size: int, group_rank: int) -> tuple[int, int, int]:
    signature = site.signature
    kind = hash((signature.op, signature.reduce_op, site.stack))
    return agreement.terms_key(signature, group_size), agreement.balance(signature, group_rank, group_size), kind
