"""Dumps that torch's NCCL backends wrote on gpusim, as they are and with single fields changed."""

import pickle

import pytest

from tests.support import jobs
from tests.unit.foreign import dumps
from tests.unit.foreign.logs import analyze_files, found, said

FOLDER = jobs.ROOT / "fixtures" / "dumps"
LINES = (FOLDER / "skips.py").read_text().splitlines()
JOBS = [
    ("all_reduce", "2.14.1"),
    ("all_reduce", "2.15.0"),
    ("all_reduce", "2.16.0"),
    ("send", "2.14.1"),
    ("send", "2.16.0"),
]
WAITS = {"all_reduce": "dist.all_reduce(values)", "send": "dist.recv(received, 1)"}


def load(skipped, torch, extent):
    paths = sorted((FOLDER / f"skips_{skipped}-{torch}" / extent).iterdir())
    return {path.name: pickle.loads(path.read_bytes()) for path in paths}


def analyze(contents, write=dumps.pickled):
    return analyze_files({name: write(content) for name, content in contents.items()})


def waiting_lines(diagnosis):
    labels = [label for label in diagnosis.findings[0].calls if 0 in label.ranks]
    return [LINES[label.stack.user[0].line - 1].strip() for label in labels]


@pytest.mark.parametrize("extent", ["whole", "active"])
@pytest.mark.parametrize(("skipped", "torch"), JOBS)
def test_the_skipped_call_is_named_and_no_finished_message(skipped, torch, extent):
    diagnosis = analyze(load(skipped, torch, extent))

    assert found(diagnosis) == [("missing-call", [1])]
    assert waiting_lines(diagnosis) == [WAITS[skipped]]


def test_equal_counters_do_not_hide_a_receive_that_waits():
    contents = load("send", "2.14.1", "whole")
    (counters,) = contents["trace_rank_0"]["pg_status"].values()

    assert counters["last_enqueued_collective"] == counters["last_completed_collective"] == 3
    assert "rank 1 never reaches the `recv`" in said(analyze(contents))


@pytest.mark.parametrize("extent", ["whole", "active"])
@pytest.mark.parametrize(("skipped", "torch"), JOBS)
def test_a_counter_that_went_backwards_changes_nothing(skipped, torch, extent):
    contents = load(skipped, torch, extent)
    before = analyze(contents)
    for counters in (each for content in contents.values() for each in content["pg_status"].values()):
        counters["last_completed_collective"] -= 1
    after = analyze(contents)

    assert (found(after), waiting_lines(after)) == (found(before), waiting_lines(before))


def test_without_stacks_a_finished_batch_of_one_is_not_taken_for_a_wait():
    diagnosis = analyze(load("all_reduce", "2.14.1", "active"), dumps.as_json)

    assert found(diagnosis) == [("missing-call", [1])]
    assert "never reaches the `all_reduce`" in said(diagnosis)
    assert "do not say whether the last call of rank 1 has ended" in said(diagnosis)


def test_without_stacks_only_a_whole_dump_shows_that_a_lone_message_waits():
    whole, active = (analyze(load("send", "2.14.1", extent), dumps.as_json) for extent in ("whole", "active"))

    assert found(whole) == [("missing-call", [1])]
    assert found(active) == []
    assert "do not say whether the last of rank 0 has ended" in said(active)


@pytest.mark.parametrize("everything", [False, True], ids=["messages", "every call"])
def test_a_call_that_the_hook_retired_when_it_was_issued_is_not_pending(everything):
    """NCCL2 reports the end of every call here. `FlightRecorderHook.hpp` gives this state for a backend that cannot."""
    contents = load("all_reduce", "2.16.0", "whole")
    for entry in (each for content in contents.values() for each in content["entries"]):
        if everything or entry["is_p2p"]:
            entry.update(state="scheduled", retired=True, time_discovered_completed_ns=None)
    diagnosis = analyze(contents)

    assert found(diagnosis) == [("missing-call", [1])]
    assert waiting_lines(diagnosis) == [WAITS["all_reduce"]]
