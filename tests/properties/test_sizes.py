"""Calls whose sizes stand apart from their signatures are read and compared as those with signatures of their own."""

import random
from itertools import combinations

import numpy as np
import pytest

from hangdoctor.analysis.knowledge import agreement
from hangdoctor.model.cluster import Member, NodeExcerpt
from hangdoctor.model.evidence import SIZE, Site
from hangdoctor.model.ops import Signature, SizeLayout
from hangdoctor.probe import spool, wire, writer
from hangdoctor.sources.cluster import excerpt, excerpt_cut
from hangdoctor.sources.recording import outline, reader
from hangdoctor.sources.recording.tail import TailReader
from tests.properties.test_log import Pipe

MEMBERS = 3
LAYOUTS = [
    ("all_reduce", SizeLayout((("inputs", (2, 0, 1)),))),
    ("send", SizeLayout((("inputs", (2,)),))),
    ("all_gather", SizeLayout((("outputs", (1,) * MEMBERS), ("inputs", (1,))))),
    ("reduce_scatter", SizeLayout((("outputs", (2,)), ("inputs", (2, 0, 2))))),
    ("scatter", SizeLayout((("outputs", (1,)), ("inputs", ())))),
    ("all_to_all", SizeLayout((("outputs", (1, 0, 1)), ("inputs", (1,) * MEMBERS)))),
    (
        "all_to_all",
        SizeLayout((("outputs", (2,)), ("inputs", (2,))), (("output_splits", MEMBERS), ("input_splits", 0))),
    ),
]


@pytest.mark.parametrize(("op", "layout"), LAYOUTS)
@pytest.mark.parametrize("values", [(0, 1, 2), (1, 2**31, 2**32 - 1)])
def test_columns_give_what_each_call_gives(op, layout, values):
    rng, site = random.Random(0), Site(Signature(op, 0, "float32"), layout=layout)
    rows = [np.array(rng.choices(values, k=layout.count), SIZE).tobytes() for _ in range(60)]
    own, together = [site.sized(row).signature for row in rows], site.with_columns(np.array(rows, object))
    keys = [agreement.terms_key(each, MEMBERS) for each in own]

    assert np.broadcast_to(agreement.terms_key(together, MEMBERS), 60).tolist() == keys
    if max(values) < 10:  # no real tensor has so many elements that their count overflows
        balances = [agreement.balance(each, 1, MEMBERS) for each in own]
        assert np.broadcast_to(agreement.balance(together, 1, MEMBERS), 60).tolist() == balances
        for (a, key_a), (b, key_b) in combinations(zip(own, keys, strict=True), 2):
            assert (key_a == key_b) == (agreement.terms(a, MEMBERS) == agreement.terms(b, MEMBERS))


class SizedPipe(Pipe):
    """Each call has 12 sizes, which follow from its index."""

    def write(self, calls):
        for _ in range(calls):
            self.count += 1
            if self.signature is None or self.count % 20 == 0:
                definition = {"op": "all_reduce", "group": 0, "layout": {"tensors": [["inputs", [12]]]}}
                self.signature = self.spool.blob(spool.DEFINITION, 0, wire.encode(definition)) & wire.LOW_BITS
            sizes = np.arange(self.count, self.count + 12, dtype=SIZE).tobytes()
            self.spool.call_with_sizes([sizes[:20], sizes[20:40], sizes[40:]], 0, 0, self.signature, 0, self.count)


def indexes(pieces):
    found = []
    for track in (track for evidence in pieces for track in evidence.tracks if len(track.calls)):
        for (site, index), sizes in zip(track.calls[["site", "index"]].tolist(), track.sizes, strict=True):
            assert track.sites[site].sized(sizes).signature.inputs == (tuple(range(index, index + 12)),)
            found.append(index)
    return found


@pytest.mark.parametrize("most_slots", [37, 61])
def test_sizes_reach_their_call_across_frames_and_segments(tmp_path, monkeypatch, most_slots):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 12_000)
    pipe, found, ends = SizedPipe(tmp_path), [], []
    live, finished = reader.RunReader(pipe.run), pipe.copier.ring.finished

    def one_piece(start):
        ends.append(start)
        return finished(start)[: most_slots * spool.SLOT_BYTES] if len(ends) % 2 else b""

    monkeypatch.setattr(pipe.copier.ring, "finished", one_piece)
    monkeypatch.setattr(pipe.copier.ring, "skip", lambda _: (False, False))
    for turn in range(120):
        pipe.write(7 * (turn < 100))
        pipe.copier.copy()
        found += indexes(live.poll())
        assert outline.last_event_ns(next(pipe.run.logs.iterdir())) > 10**18

    assert found == indexes(reader.read(pipe.run)) == list(range(1, 701))


@pytest.mark.parametrize("events", range(40, 45))
def test_a_call_whose_sizes_are_cut_off_is_lost_and_the_rest_is_read(tmp_path, events):
    pipe = SizedPipe(tmp_path)
    pipe.write(100)
    pipe.copier.copy()

    found = indexes(TailReader(pipe.run, list(pipe.run.logs.iterdir()), events).read())
    assert found == list(range(101 - len(found), 101)) and len(found) in (10, 11)


def test_an_excerpt_holds_as_many_calls_as_it_would_without_their_sizes(tmp_path):
    pipe, texts = SizedPipe(tmp_path), {}
    pipe.write(100)
    pipe.copier.copy()
    log = excerpt_cut.LogTail(next(pipe.run.logs.iterdir())).cut(64, texts)
    node = NodeExcerpt(
        member=Member("0000000-aaaaaaaa", "node", (0,), "run"), serial=1, logs=(log,), texts=tuple(texts)
    )

    assert indexes(excerpt.read([node])) == list(range(37, 101))
