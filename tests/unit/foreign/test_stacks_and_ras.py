import re

from tests.unit.foreign import logs
from tests.unit.foreign.logs import C10D, analyze, analyze_files, found, in_call, py_spy, ras_json, ras_text, said

SAVING = ("_save (torch/serialization.py:850)", "save (torch/serialization.py:620)", "fit (fit.py:28)")


def spied(*stacks):
    return analyze([[f"=== rank {rank} ===", py_spy(900 + rank, *frames)] for rank, frames in enumerate(stacks)])


def test_the_one_rank_outside_the_call_is_stuck():
    diagnosis = spied(in_call("barrier"), ["load (data.py:9)"], in_call("barrier"))
    assert found(diagnosis) == [("rank-stuck", [1])]
    assert "data.py:9" in said(diagnosis)


def test_a_majority_at_a_plain_line_may_be_waiting_for_the_gpu():
    assert found(spied(["fit (fit.py:33)"], in_call("barrier"), ["fit (fit.py:33)"])) == []


def test_a_majority_that_plainly_does_something_else_is_stuck():
    assert found(spied(SAVING, in_call("barrier"), SAVING)) == [("rank-stuck", [0, 2])]


def test_a_rank_in_backward_is_not_outside_communication():
    assert found(spied(in_call("barrier"), ["backward (torch/autograd/__init__.py:340)"], in_call("barrier"))) == []


def test_different_calls_count_only_when_the_whole_world_is_seen():
    stacks = [
        [f"rank {rank}:", py_spy(rank + 1, *in_call(call))]
        for rank, call in enumerate(["barrier", "barrier", "broadcast"])
    ]
    assert found(analyze(stacks)) == []
    assert found(analyze("world_size=3", stacks)) == [("op-mismatch", [2])]


def test_without_ranks_the_process_is_named_and_no_rank_is_blamed():
    diagnosis = analyze(py_spy(41, *in_call("barrier")), py_spy(42, *SAVING), py_spy(43, *in_call("barrier")))
    assert found(diagnosis) == [("rank-stuck", [])]
    assert "pid 42" in diagnosis.findings[0].message


def test_nccls_log_gives_the_rank_of_a_pid():
    dumps = [py_spy(900, *in_call("barrier")), py_spy(901, *SAVING)]
    assert found(analyze([logs.communicator(rank, 2) for rank in (0, 1)], stacks=dumps)) == [("rank-stuck", [1])]


def test_a_rank_that_moves_between_two_dumps_is_not_stuck():
    diagnosis = analyze(rank0=py_spy(1, *in_call("barrier")), rank1=[py_spy(2, *SAVING), py_spy(2, "fit (fit.py:29)")])
    assert found(diagnosis) == []
    assert "rank 1 moved" in said(diagnosis)


def test_faulthandler_dumps_go_by_their_file_names():
    files = {f"stacks.rank{rank}": logs.faulthandler((C10D, "all_reduce")) for rank in (0, 1)}
    files["stacks.rank2"] = logs.faulthandler(("/work/data.py", "load"))
    assert found(analyze_files(files)) == [("rank-stuck", [2])]


def test_py_spys_locals_give_the_peer():
    frame, caller = in_call("recv")
    assert "recv, src=3" in said(analyze(py_spy(7, frame, "    Arguments:", "        src: 3", caller)))


def test_one_ras_answer_shows_who_lags_and_blames_nobody():
    diagnosis = analyze(ras_text([2, 5]))
    assert found(diagnosis) == []
    assert "pid 902" in said(diagnosis) and "ask again" in said(diagnosis)


def test_a_lag_counts_once_it_stays():
    assert found(analyze(first=ras_text([2, 5]), second=ras_text([2, 5]))) == [("missing-call", [2, 5])]
    assert found(analyze(ras_text([2, 5]), ras_text([2, 5]))) == [("missing-call", [2, 5])]
    assert found(analyze(ras_text([2, 5]), ras_text([2, 5], launches=140))) == []


def test_a_rank_that_waits_on_another_communicator_is_not_blamed():
    counts = [{0: 5, 1: 5, 2: 4, 3: 4}, {2: 8, 3: 7}]
    assert found(analyze(ras_json(counts), ras_json(counts, "03:11:00"))) == [("missing-call", [3])]


def test_two_copies_of_one_answer_are_not_two_answers():
    answer = ras_json([{0: 5, 1: 5, 2: 4}])
    assert found(analyze(first=answer, copy=answer)) == []


def test_a_dead_rank_gets_its_global_number_despite_the_missing_comma():
    invalid = re.sub(r'("nvml_dev": 3),', r"\1", ras_json([{2: 4, 3: None}, {0: 5, 1: 5, 2: 5, 3: None}]))
    (finding,) = analyze(invalid).findings
    assert (finding.kind.value, finding.culprits, finding.places[0].pid) == ("rank-crashed", (3,), 903)
