import json
import pickle
import random

import pytest

from hangdoctor.model.diagnosis import Verdict
from hangdoctor.sources.flight import worker
from hangdoctor.sources.flight.dump import read_dump
from tests.unit.foreign import dumps, logs
from tests.unit.foreign.dumps import call, files
from tests.unit.foreign.logs import analyze_files, found, said

DONE = [call("all_reduce"), call("broadcast")]
OPEN = call("all_reduce", done=False)
ONE_BEHIND = {0: [*DONE, OPEN], 1: DONE, 2: [*DONE, OPEN]}
GRID = {"0": range(4), "1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3]}


def waits(op, group="0", **fields):
    return call(op, group, done=False, **fields)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"write": dumps.as_json},
        {"write": lambda content: pickle.dumps(content, 5)},
        {"backend": "nccl2"},
        {"version": "2.1"},
        {"start": 5000},
        {"start": 5000, "active_only": True},
        {"start": 5000, "active_only": True, "write": dumps.as_json},
        {"prefix": "node7_job42_"},
    ],
)
def test_the_rank_that_enqueued_nothing_is_named(options):
    diagnosis = analyze_files(files(ONE_BEHIND, **options))
    assert found(diagnosis) == [("missing-call", [1])]
    assert f"call {options.get('start', 0) + 3} of the default group" in diagnosis.findings[0].message


def test_the_oldest_format_is_a_bare_list_with_one_sequence_number():
    def oldest(content):
        kept = ("pg_id", "profiling_name", "input_sizes", "output_sizes", "state")
        return dumps.pickled(
            [{"seq_id": e["collective_seq_id"], **{key: e[key] for key in kept}} for e in content["entries"]]
        )

    assert found(analyze_files(files(ONE_BEHIND, write=oldest))) == [("missing-call", [1])]


def test_waits_are_followed_across_groups_to_their_end():
    histories = {0: [waits("all_reduce", "1")], 1: [waits("all_gather", "4")], 2: [waits("recv 1<-0", "3")], 3: []}
    (finding,) = analyze_files(files(histories, GRID, start=9, active_only=True)).findings
    assert (finding.culprits, finding.waiting) == ((3,), (0, 1, 2))


def test_a_rank_without_a_dump_is_not_blamed():
    present = files(ONE_BEHIND)
    del present["trace_rank_1"]
    diagnosis = analyze_files(present)
    assert diagnosis.verdict is Verdict.INCONCLUSIVE
    assert "no dump of rank 1" in said(diagnosis)


def test_a_rank_that_holds_what_its_peers_finished_has_a_stalled_gpu():
    ahead = [call("all_reduce"), waits("all_gather")]
    histories = {0: ahead, 1: ahead, 2: [OPEN, waits("all_gather")]}
    assert found(analyze_files(files(histories, start=70, active_only=True))) == [("rank-stuck", [2])]


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_a_rank_with_no_active_entry_has_finished_all_that_it_counted(backend):
    histories = {0: [call("all_reduce")], 1: [call("all_reduce"), waits("all_gather", "1")], 2: [OPEN]}
    dumped = files(histories, {"0": range(3), "1": [1, 2]}, backend=backend, start=70, active_only=True)
    assert found(analyze_files(dumped)) == [("rank-stuck", [2])]


def test_a_counter_that_messages_have_moved_does_not_mean_finished():
    chatty = [call("send 1->2")] * 9
    histories = {0: [waits("all_reduce", p2p_seq_id=4)], 1: chatty, 2: [waits("all_reduce", p2p_seq_id=9)]}
    assert found(analyze_files(files(histories, active_only=True))) == [("missing-call", [1])]


def test_a_broadcast_root_that_finished_alone_stalls_nobody():
    histories = {0: [call("broadcast"), OPEN], 1: [waits("broadcast")], 2: [waits("broadcast")], 3: []}
    assert found(analyze_files(files(histories))) == [("missing-call", [3])]


@pytest.mark.parametrize(
    ("odd", "kind"), [(waits("broadcast"), "op-mismatch"), (waits("all_reduce", size=9), "argument-mismatch")]
)
def test_the_matcher_finds_the_call_that_differs(odd, kind):
    diagnosis = analyze_files(files({0: [*DONE, OPEN], 1: [*DONE, OPEN], 2: [*DONE, odd]}, start=300))
    assert found(diagnosis) == [(kind, [2])]
    assert "fit.py:30" in said(diagnosis) and "trace_rank_2" in said(diagnosis)


def test_all_to_all_sizes_may_differ():
    histories = {rank: [call("all_to_all", size=rank + 1), waits("all_to_all", size=rank + 5)] for rank in range(3)}
    assert found(analyze_files(files(histories))) == [("transport", [])]


def test_opposite_orders_of_two_groups_are_a_cycle():
    first, second = waits("all_reduce", "0"), waits("all_reduce", "1")
    histories = {0: [first, second], 1: [second, first]}
    assert found(analyze_files(files(histories, {"0": [0, 1], "1": [0, 1]}))) == [("wait-cycle", [])]


def test_a_send_and_its_receive_are_compared():
    histories = {0: [waits("send 0->1")], 1: [waits("recv 1<-0", size=16)]}
    assert found(analyze_files(files(histories))) == [("argument-mismatch", [])]


def test_a_finished_batch_leaves_nothing_pending():
    batch = [waits("send 0->1", p2p_seq_id=1), waits("recv 0<-1", p2p_seq_id=1), call("coalesced")]
    diagnosis = analyze_files(files({0: [*DONE, *batch], 1: DONE}))
    assert found(diagnosis) == []
    assert "no unfinished call" in said(diagnosis)


def test_a_message_before_coalesced_collectives_is_no_part_of_them():
    collectives = call("coalesced", collective_seq_id=3)
    diagnosis = analyze_files(files({0: [*DONE, waits("recv 0<-1"), collectives], 1: [*DONE, collectives]}))
    assert found(diagnosis) == [("missing-call", [1])]
    assert "never reaches the `recv`" in said(diagnosis)


def test_positions_that_batches_shifted_in_old_formats_are_not_compared():
    batch = [waits("send 0->1", collective_seq_id=1), call("coalesced", collective_seq_id=1)]
    shifted = [*batch, call("all_reduce", collective_seq_id=2), call("broadcast", collective_seq_id=3)]
    assert found(analyze_files(files({0: shifted, 1: DONE}, version="2.1"))) == []


def test_dumps_of_different_moments_are_no_fault():
    diagnosis = analyze_files(files({0: DONE * 20, 1: DONE, 2: DONE * 20}))
    assert found(diagnosis) == []
    assert "different moments" in said(diagnosis)


def test_a_dump_left_from_an_earlier_job_is_not_a_rank_that_lags():
    stale = files(ONE_BEHIND, now_ns=dumps.NOW_NS - 86_400 * 10**9)["trace_rank_1"]
    assert found(analyze_files(files(ONE_BEHIND) | {"trace_rank_1": stale})) == []


def test_the_folders_of_nodes_are_joined_and_those_of_jobs_are_not():
    nodes = {f"node{name[-1]}/{name}": data for name, data in files(ONE_BEHIND).items()}
    assert found(analyze_files(nodes)) == [("missing-call", [1])]
    later = files({0: DONE, 1: [*DONE, OPEN], 2: [*DONE, OPEN]}, prefix="b/rank", now_ns=dumps.NOW_NS + 10**9)
    assert found(analyze_files(files(ONE_BEHIND, prefix="a/rank") | later)) == [
        ("missing-call", [1]),
        ("missing-call", [0]),
    ]


def test_the_console_says_why_the_rank_in_the_dumps_stopped():
    console = {"job.out": [logs.traceback(1, "KeyError: 1"), logs.timeout(0)]}
    assert found(analyze_files(files(ONE_BEHIND) | console)) == [("rank-crashed", [1])]


def test_a_cut_dump_and_one_without_a_rank_are_gaps():
    present = files({**ONE_BEHIND, 3: [*DONE, OPEN]})
    diagnosis = analyze_files(
        present | {"trace_rank_3": present["trace_rank_3"][:-40], "trace": present["trace_rank_0"]}
    )
    assert found(diagnosis) == [("missing-call", [1])]
    assert "trace_rank_3: it is cut short" in said(diagnosis) and "this name gives none" in said(diagnosis)


@pytest.mark.parametrize("write", [dumps.pickled, lambda content: json.dumps(content).encode()], ids=["pickle", "json"])
def test_an_entry_that_breaks_the_pattern_of_the_steps_keeps_its_own_call_and_line(write):
    rng = random.Random(0)
    frames = {line: [{"name": "fit", "filename": "/work/fit.py", "line": line}] for line in (10, 20)}
    step = [("all_reduce", 8, 10), ("broadcast", 8, 10), ("all_reduce", 8, 20), ("all_reduce", 4, 20)]
    made = [rng.choice(step) if rng.random() < 0.1 else each for each in step * 100]
    calls = [call(op, size=size, frames=frames[line]) for op, size, line in made]
    dump = read_dump("rank_0", worker.decode(write(dumps.dump(0, calls, {"0": range(2)}))))
    entries = [dump.entries[site] for site in dump.rows["site"]]
    assert [(entry.op, entry.inputs[0][0], entry.stack.frames[0].line) for entry in entries] == made
