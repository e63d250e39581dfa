"""What stand-in GPUs record of streams and of hosts that wait for them, live and in predictions."""

import random
from dataclasses import replace

import pytest
from msgspec import structs

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.matching import completion, history, stream_log, thread_waits
from hangdoctor.analysis.waits.proof import find_proof, may_be_deadlocked
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Certainty, Ending, Job, Verdict
from hangdoctor.model.evidence import Mark
from hangdoctor.settings import Judging
from tests.support.histories import blamed, kinds, lines, replayed
from tests.support.programs import all_reduce, program, recv, send
from tests.support.stream_histories import (
    REHEARSE,
    StreamHistory,
    asleep,
    read,
    rehearse,
    synchronize,
    wait_on,
    wait_stream,
)

SIDE, END = 7, synchronize(990)
POSTED = recv(1, group="back", handle="grad", stream=SIDE, line=20)
FORWARD = send(1, group="forth", line=40)


def linked(*ranks):
    """Two ranks, whose connections have been made in a safe order."""
    hello = [(group, sender) for group in ("forth", "back") for sender in (0, 1)]
    return program(
        *(
            [*((send if sender == rank else recv)(1 - rank, group=group, line=5) for group, sender in hello), *ops, END]
            for rank, ops in enumerate(ranks)
        ),
        forth=[0, 1],
        back=[0, 1],
    )


def pipeline(*first_stage):
    second = [recv(0, group="forth", line=60), wait_stream(0, 61, SIDE), send(0, group="back", stream=SIDE, line=62)]
    return linked(first_stage, second)


def marked(diagnosis):
    (finding,) = diagnosis.findings
    return finding.kind.value, finding.certainty, finding.calls[0].stack.frames[0].line


HANGS = {
    "synchronize": ([POSTED, synchronize(30), FORWARD, wait_on("grad", 50)], "the host"),
    "read": ([POSTED, wait_on("grad", 21, SIDE), read(30, SIDE), FORWARD], "the host"),
    "event": ([POSTED, wait_on("grad", 21, SIDE), wait_stream(SIDE, 30), FORWARD], "a stream"),
}
HEALTHY = {
    "synchronize": [POSTED, FORWARD, synchronize(30), wait_on("grad", 50)],
    "read": [POSTED, wait_on("grad", 21, SIDE), read(30), FORWARD, read(45, SIDE)],
    "event": [POSTED, wait_on("grad", 21, SIDE), FORWARD, wait_stream(SIDE, 30)],
    "wait on another stream": [replace(POSTED, stream=0), wait_on("grad", 21, SIDE), read(30), FORWARD],
}


@pytest.mark.parametrize("name", HANGS)
def test_a_cycle_through_a_line_that_waits_is_proven_at_that_line(name):
    ops, who = HANGS[name]
    diagnosis = rehearse(pipeline(*ops))
    finding = diagnosis.findings[0]

    assert marked(diagnosis) == ("wait-cycle", Certainty.PROVEN, 30)
    assert f"at main.py:30, {who} of rank 0 waits for its `irecv` at main.py:20" in finding.details[0]
    assert "after the" in finding.help and {20, 60} <= lines(finding) and not blamed(diagnosis)


@pytest.mark.parametrize("name", HEALTHY)
def test_the_repaired_pipeline_is_clean(name):
    assert rehearse(pipeline(*HEALTHY[name])).verdict == Verdict.CLEAN


@pytest.mark.parametrize(("code", "advice"), [("torch.cuda.synchronize()", "only the compute"), ("x.item()", "move")])
def test_the_help_fits_the_line(code, advice):
    made = StreamHistory(pipeline(*HANGS["synchronize"][0])).stalled()
    made.ranks[0].fact(facts.SourceText, file="/job/main.py", text="\n" * 29 + code + "\n" * 40)
    (finding,) = recordings.diagnose(replayed(made.evidence()), Job()).findings

    assert finding.excerpts[0].line == 30 and code.rpartition(".")[2] in finding.message
    assert advice in finding.help[:30]


def test_a_read_is_not_blamed_where_the_calls_would_hang_without_it():
    first = [recv(1, group="back", line=20), read(30), FORWARD]
    second = [recv(0, group="forth", line=60), read(70), send(0, group="back")]
    diagnosis = rehearse(linked(first, second))

    assert marked(diagnosis) == ("wait-cycle", Certainty.PROVEN, 20)
    assert "each receives first" in diagnosis.findings[0].message
    assert any("the host of rank" in detail for detail in diagnosis.findings[0].details)


def test_a_wait_for_a_handle_leaves_the_fault_with_the_order_of_the_calls():
    orders = (("forth", "back"), ("back", "forth"))
    ranks = ([all_reduce(a, handle="a", line=20), wait_on("a", 21), all_reduce(b, line=22)] for a, b in orders)
    diagnosis = rehearse(linked(*ranks))

    assert marked(diagnosis) == ("wait-cycle", Certainty.PROVEN, 20)
    assert "one order" in diagnosis.findings[0].help


def test_a_slow_host_beside_a_side_stream_that_waits_is_no_deadlock():
    made = StreamHistory(pipeline(POSTED, wait_on("grad", 21, SIDE), asleep(30), FORWARD)).stalled(method="item")
    replay = replayed(made.evidence())
    diagnosis = recordings.diagnose(replay, Job(Ending.TIMEOUT))

    assert not may_be_deadlocked(replay) and find_proof(replay) is None
    assert (kinds(diagnosis), blamed(diagnosis)) == (["rank-stuck"], [0])


def test_a_side_stream_forms_no_cycle_with_a_host_that_waits_for_a_third_rank():
    first = [POSTED, wait_on("grad", 21, SIDE), all_reduce("pair"), read(30), FORWARD]
    second = [recv(0, group="forth"), send(0, group="back"), read(70)]
    diagnosis = rehearse(program(first, second, [asleep(80)], forth=[0, 1], back=[0, 1], pair=[0, 2]))

    assert (kinds(diagnosis), blamed(diagnosis)) == (["rank-stuck"], [2])


def test_a_rehearsal_is_not_left_waiting_for_a_watchdog_that_it_does_not_have():
    made = StreamHistory(pipeline(*HANGS["read"][0])).stalled()
    for rank in made.ranks:
        rank.facts = [structs.replace(f, timeout_s=300) if isinstance(f, facts.GroupOpening) else f for f in rank.facts]

    assert find_proof(replayed(made.evidence())).own_timeout_s is None


def test_a_thread_of_the_job_still_rules_out_a_proof():
    made = StreamHistory(pipeline(*HANGS["read"][0])).stalled()
    own = made.ranks[0].facts
    for number, fact in enumerate(own):
        if isinstance(fact, facts.Sampled):
            own[number] = structs.replace(fact, threads=(fact.threads[0], replace(fact.threads[1], name="saver")))

    assert find_proof(replayed(made.evidence())) is None


def exchange(*between):
    """Each rank posts a send, and receives on another communicator."""
    groups = (("forth", "back"), ("back", "forth"))
    return linked(
        *(
            [send(1 - rank, group=out, handle="s", line=20), *between, recv(1 - rank, group=back), wait_on("s", 50)]
            for rank, (out, back) in enumerate(groups)
        )
    )


def test_a_stop_that_hangs_only_with_full_buffers_is_predicted():
    diagnosis = rehearse(exchange(synchronize(30)))

    assert marked(diagnosis) == ("wait-cycle", Certainty.PREDICTED, 30)
    assert diagnosis.findings[0].calls[0].ranks == (0, 1)
    assert "outgrow the buffers" in diagnosis.findings[0].details[-1]
    assert rehearse(exchange(read(30))).verdict == Verdict.CLEAN


def test_a_full_launch_queue_is_no_part_of_a_prediction():
    made = StreamHistory(exchange(synchronize(30)))
    for rank in made.ranks:
        rank.events = [(*event[:4], 1) if event[1] is Mark.HOST_STOP else event for event in rank.events]
    replay = replayed(made.finished().evidence(), judging=REHEARSE)

    assert recordings.diagnose(replay, Job(Ending.EXITED, 0)).verdict == Verdict.CLEAN


def test_a_stop_that_was_passed_shows_that_its_call_is_done():
    ops = [all_reduce(), read(30), all_reduce(), read(31), all_reduce(stream=SIDE), read(32, SIDE), read(33)]
    process = replayed(StreamHistory(program(ops, ops)).evidence()).processes["rank0"]

    assert [completion.is_done(call) for call in process.last_calls(3)] == [True] * 3
    process = replayed(StreamHistory(program(ops[:4], ops)).evidence()).processes["rank0"]
    assert [completion.is_done(call) for call in process.last_calls(2)] == [True, False]
    assert [wait.stack.frames[0].line for wait in thread_waits.host_waits(process)] == [31]


def test_a_thread_that_is_seen_elsewhere_has_left_its_stop():
    ops = [all_reduce(), read(30), asleep(40)]
    process = replayed(StreamHistory(program(ops, ops)).sampled().evidence()).processes["rank0"]

    assert thread_waits.host_waits(process) == []


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", HANGS)
def test_the_diagnosis_is_the_same_however_the_logs_are_read(name, seed):
    made = StreamHistory(pipeline(*HANGS[name][0])).stalled()
    whole, in_pieces = (
        recordings.diagnose(replayed(*pieces), Job())
        for pieces in ([made.evidence()], made.pieces(random.Random(seed)))
    )

    assert in_pieces.findings == whole.findings != ()


def test_a_call_that_all_have_entered_is_a_gap_of_the_rehearsal_and_no_fault():
    made = StreamHistory(program(*[[all_reduce(), read(30)]] * 2))
    for rank in made.ranks:
        rank.open[rank.newest["world"]] = (all_reduce(),)
    diagnosis = recordings.diagnose(replayed(made.stalled().evidence()), Job(Ending.TIMEOUT))

    assert diagnosis.verdict == Verdict.INCONCLUSIVE and "in the rehearsal" in diagnosis.gaps[0].message
    assert not any("NCCL_DEBUG" in gap.help or "dmesg" in gap.help for gap in diagnosis.gaps)


def test_a_long_run_keeps_only_the_newest_stream_waits(monkeypatch):
    monkeypatch.setattr(stream_log, "KEPT_WAITS", 10)
    monkeypatch.setattr(history, "KEPT_CALLS", 10)
    ops = [all_reduce("forth", line=8), all_reduce("back", line=9), read(10)] * 100
    second = [recv(0, group="forth", line=60), send(0, group="back", line=62)]
    made = StreamHistory(linked([*ops, *HANGS["event"][0]], [*ops, *second])).stalled()
    replay = replayed(*made.pieces(random.Random(1)))
    streams = replay.processes["rank0"].streams

    assert len(streams.waits_of(0, 10**9)) <= 20 and not streams.stops_between(0, 10**9)
    assert marked(recordings.diagnose(replay, Job())) == ("wait-cycle", Certainty.PROVEN, 30)


def test_another_release_or_a_device_id_changes_the_prediction_of_a_rehearsal():
    def predicted(**options):
        judging = Judging(as_nccl=True, **options)
        evidence = StreamHistory(made, device_id=None).finished().evidence()
        return kinds(recordings.diagnose(replayed(evidence, judging=judging), Job(Ending.EXITED, 0)))

    hello = [(0, 1), (0, 2), (2, 1)]
    made = program(
        *(
            [*(send(b) if a == rank else recv(a) for a, b in hello if rank in (a, b)), *ops, END]
            for rank, ops in enumerate(
                [[send(1, handle="a"), send(2), wait_on("a", 50)], [recv(2), recv(0)], [recv(0), send(1)]]
            )
        )
    )

    assert predicted() == predicted(as_torch="2.8", as_device_id=True) == []
    assert predicted(as_device_id=True) == predicted(as_torch="2.15") == ["wait-cycle"]


def test_waits_within_a_communicator_are_inferred_for_a_release_that_splits_it_up():
    ring = [(0, 1), (1, 2), (2, 0)]
    ranks = (
        [
            *(send(b) if a == rank else recv(a) for a, b in ring if rank in (a, b)),
            send((rank + 1) % 3),
            recv((rank - 1) % 3),
        ]
        for rank in range(3)
    )
    made = StreamHistory(program(*ranks), torch="2.15.0", device_id=None)
    for rank in made.ranks:
        rank.events = [event for event in rank.events if event[1] is not Mark.AFTER]
    replay = replayed(made.finished().evidence(), judging=Judging(as_nccl=True, as_torch="2.13"))
    (finding,) = recordings.diagnose(replay, Job(Ending.EXITED, 0)).findings

    assert "each sends first" in finding.message and "2.14 without" in finding.details[-1]
