"""How a job ended and how far it had got, several runs in one log, and our own report in it."""

import json
from dataclasses import replace

import jsonschema
import pytest

import hangdoctor
from hangdoctor.model.diagnosis import Certainty, Kind
from tests.golden import diagnoses
from tests.unit.foreign.logs import SITE, START, analyze, analyze_files, c10, found, said, timeout, torchrun, traceback

NOISE = ["loading the next shard"] * 300
LATER = [f"step {step} loss 0.1" for step in range(6, 12)]


def steps(stamp="2025-03-12 03:10:{:02d},120 INFO "):
    return [f"{stamp.format(step * 5)}step {700 + step} loss 0.5" for step in range(11)]


def limit(clock, why="DUE TO TIME LIMIT "):
    return f"slurmstepd: error: *** JOB 77 ON gpu-a CANCELLED AT 2025-03-12T{clock} {why}***"


def signalled(signal, clock="03:10:54"):
    head = f"W0312 {clock}.100000 700 torch/distributed/elastic/agent/server/api.py:7]"
    return f"{head} Received {signal} death signal, shutting down workers"


def launch(clock):
    return f"W0312 {clock}.100000 700 torch/distributed/run.py:7] Setting OMP_NUM_THREADS environment variable for each"


def bar(count, elapsed):
    return f"\r 40%|####      | {count}/1000 [{elapsed}<1:30:00,  2.00s/it]"


EXITS = [c10(rank, "Warning: WARNING: process group has NOT been destroyed", level="W") for rank in (0, 1)]
HEARTBEAT = (
    "W0312 03:11:00.100000 700 torch/distributed/elastic/rendezvous/dynamic_rendezvous.py:7] The node 'gpu-a_7_0' has "
    "failed to send a keep-alive heartbeat to the rendezvous '77' due to an error of type RendezvousTimeoutError."
)
NO_ID = (
    "RuntimeError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store "
    "by key '0', but store->get('0') got error: Socket Timeout"
)
STILL = "still training: its last step was logged 4 s before"
ENDINGS = {
    "the time limit": (
        [steps(), limit("03:10:54")],
        ["at its time limit while it was " + STILL, "step 710", "more time"],
    ),
    "a long silence": ([steps(), limit("04:08:50")], ["no step for 58 minutes", "every 5 s", "it had hung"]),
    "steps far from any error": ([NOISE, steps(), NOISE, limit("04:08:50")], ["58 minutes", "step 710"]),
    "a scheduler in another time zone": ([steps(), limit("05:10:54")], ["may be a time zone", "rules one out"]),
    "a launcher in the job's time zone": ([steps(), limit("05:10:54"), signalled(15)], ["time limit", STILL]),
    "an evaluation after the last step": (
        [steps(), "2025-03-12 04:08:00 evaluating shard 90", limit("04:08:50")],
        ["58 minutes", "evaluating shard 90", "rules one out"],
    ),
    "stamps without a date": ([steps("[03:10:{:02d}] "), limit("03:10:54")], [STILL]),
    "American dates": ([steps("03/12/2025 03:10:{:02d} - "), limit("03:10:54")], [STILL]),
    "no stamps": ([START, limit("03:10:54")], ["time limit", "step 5 loss", "rules one out"]),
    "a bar": (
        [launch("02:10:00"), bar(399, "1:00:38") + bar(400, "1:00:40") + signalled("Signals.SIGHUP")],
        ["SIGHUP", "at most 14 s before", "400/1000", "tmux"],
    ),
    "a bar that stood still": (
        [launch("01:00:00"), bar(399, "00:38") + bar(400, "00:40") + signalled(15)],
        ["SIGTERM", "rules one out"],
    ),
    "pre-emption": ([steps(), limit("03:10:54", "DUE TO PREEMPTION ")], ["to pre-empt it", STILL]),
    "scancel": ([steps(), limit("03:10:54", "")], ["cancelled through Slurm", STILL]),
    "PBS": ([START, "=>> PBS: job killed: walltime 3627 exceeded limit 3600"], ["PBS ended the job at its time limit"]),
    "Ctrl-C": ([steps(), signalled(2)], ["SIGINT from outside (Ctrl-C)", STILL]),
    "a hang-up that reaches the loader": (
        [START, traceback(1, "RuntimeError: DataLoader worker (pid 9) is killed by signal: Hangup.")],
        ["SIGHUP from outside"],
    ),
    "a new run without a launcher's words": (
        [signalled(15), torchrun({0: 1, 1: -15})[0], LATER],
        ["inconclusive: run 2 of 2", "SIGTERM from outside"],
    ),
    "a failure before a run that has just begun": (
        [torchrun({1: 3, 0: -15}), "2025-03-12 03:30:00,120 step 1 loss 0.5"],
        ["inconclusive: run 1 of 2", "exited with code 3", "run 2 of 2"],
    ),
    "a refused command before a run": (
        ["launch.py: error: unrecognized arguments: --x", LATER],
        ["refused with", "--x"],
    ),
    "a worker's exit before the cancellation": (
        [START, torchrun({1: 3, 0: -15}), limit("03:11:05", "")],
        ["inconclusive: rank 1 exited with code 3", "--tee"],
    ),
    "a timeout": ([START, "saving", timeout(1)], ["hung until rank 1 timed out in `all_reduce`", "step 5", "saving"]),
    "completed": ([START, NOISE, "Training completed", NOISE], ["ran to its end", "nothing points to a fault"]),
    "a clean run under hangdoctor": (
        [START, "hangdoctor: clean: 2 ranks agreed on 9 calls"],
        ["its end", "agreed on 9"],
    ),
    "a long run whose start took minutes": (
        [launch("00:07:00"), [bar(400 + step, f"3:00:{40 + step}") for step in range(3)], limit("03:10:54")],
        ["still training", "at most 3 minutes", "nothing points to a hang"],
    ),
    "a short run with as much time unaccounted for": (
        [launch("03:07:00"), [bar(400 + step, f"00:{40 + step}") for step in range(3)], limit("03:10:54")],
        ["at most 3 minutes", "rules one out"],
    ),
    "a checkpoint long before the limit": (
        [
            NOISE,
            "Saving model checkpoint to out/step-600",
            NOISE,
            "not saving checkpoint 700",
            steps(),
            limit("03:10:54"),
        ],
        ["saving a checkpoint", "out/step-600", STILL],
    ),
    "two jobs in one log": (
        [START, limit("03:10:54", ""), limit("03:10:54", "").replace("77", "78")],
        ["the jobs that write to this log (77, 78)"],
    ),
    "a signal at the end of another writer's line": (
        [START, f"  model.pt: 90%|#########| 9MB / 10MB{' ' * 200}{signalled(15)}"],
        ["model.pt: 90% 9MB", "Received 15 death signal"],
    ),
    "a signal that breaks off a wait": ([signalled(2), traceback(1, NO_ID, "barrier")], ["Ctrl-C"]),
    "a job that says that it is done": ([START, "[batch] job finished"], ["says that it is done", "points to a fault"]),
    "a stage that says that it is done": ([START, "loading finished"], ["no word of the job's end"]),
    "all ranks exit, and the launcher's heartbeat fails": (
        [START, EXITS, "Exception ignored in atexit callback: f", traceback(None, "OSError: x", top="f"), HEARTBEAT],
        ["ranks 0-1 exit by themselves", "Python ignored it"],
    ),
    "only some ranks exit": ([START, "[rank2]: waiting", EXITS], ["no word of the job's end"]),
    "completed only in a first phase": ([START, "Training completed", LATER], ["no word of the job's end", "step 11"]),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_inconclusive_report_says_how_the_job_ended(name):
    lines, words = ENDINGS[name]
    diagnosis = analyze(lines)
    assert diagnosis.findings == ()
    assert [each for each in words if each not in said(diagnosis)] == []
    assert ("TORCH_FR_BUFFER_SIZE" in said(diagnosis)) == (name == "a timeout")


def test_progress_in_standard_output_is_set_against_the_end_in_standard_error():
    assert STILL in said(analyze_files({"slurm-77.out": steps(), "slurm-77.err": [limit("03:10:54")]}))


def test_prefixes_are_evidence_of_ranks():
    assert analyze([f"[rank{rank}]: ready" for rank in range(3)]).ranks_seen == 3


def test_observations_are_in_every_format():
    diagnosis = analyze(steps(), limit("03:10:54"))
    document = json.loads(hangdoctor.render(diagnosis, "json"))
    jsonschema.validate(document, hangdoctor.schema())
    assert [each["citation"]["line"] for each in document["observations"]] == [12, 11]
    assert all("step 710" in hangdoctor.render(diagnosis, format) for format in ("html", "junit"))


def run(clock, rank, error):
    return [launch(f"{clock}:00"), traceback(rank, error), torchrun({rank: 1, 1 - rank: -15}, clock=f"{clock}:30")]


FULL, MISSING = "OSError: No space left on device", "FileNotFoundError: No such file: 'last.pt'"


def test_the_first_failure_leads_when_the_later_ones_follow_from_it():
    diagnosis = analyze(run("03:10", 1, FULL), run("03:11", 0, MISSING), run("03:12", 0, MISSING))
    assert found(diagnosis) == [("rank-crashed", [1])]
    assert "2 later runs fail too" in said(diagnosis) and "last.pt" in said(diagnosis)


@pytest.mark.parametrize(("clock", "error"), [("03:11", "KeyError: 'x'"), ("07:00", MISSING)])
def test_separate_failures_are_each_shown(clock, error):
    diagnosis = analyze(run("03:10", 1, FULL), run(clock, 0, error))
    assert found(diagnosis) == [("rank-crashed", [0]), ("rank-crashed", [1])]
    assert "run 2 of 2" in said(diagnosis) and "No space left" in said(diagnosis)


def test_a_failure_that_repeats_is_shown_once():
    diagnosis = analyze([run(f"03:1{number}", 1, FULL) for number in range(3)])
    assert found(diagnosis) == [("rank-crashed", [1])] and "2 later runs fail in the same way" in said(diagnosis)


def test_a_later_run_that_completes_is_told_of():
    diagnosis = analyze(run("03:10", 1, FULL), launch("03:20:00"), START, "Training completed")
    assert "run 1 of 2" in said(diagnosis) and "the job ran to its end" in said(diagnosis)


def test_a_run_that_completed_does_not_speak_for_the_next():
    diagnosis = analyze(launch("03:00:00"), steps(), "Training completed", launch("03:20:00"), limit("05:00:00"))
    assert [each.message.partition("): ")[2] for each in diagnosis.observations if each.message.startswith("run")] == [
        "Slurm ended the job at its time limit",
        "the job ran to its end, by its own words",
    ]


def test_the_logs_of_two_nodes_one_after_the_other_are_one_run():
    first = [launch("03:00:00"), START, timeout(0), timeout(1), torchrun({0: -6, 1: -6})]
    second = [launch("03:00:01"), timeout(2, op="BROADCAST"), timeout(3), torchrun({0: -6, 1: -6}, base=2, agent=800)]
    assert found(analyze(first, second)) == [("op-mismatch", [2])]


def printed(**changes):
    diagnosis = diagnoses.rank0_only()
    diagnosis = replace(diagnosis, findings=(replace(diagnosis.findings[0], **changes),))
    return diagnosis.findings[0], ["hangdoctor: recording in /runs/run-1", *hangdoctor.render(diagnosis).splitlines()]


@pytest.mark.parametrize("prefix", ["", "3: "])
def test_our_own_report_is_evidence(prefix):
    original, report = printed(message="only rank 0 calls `all_reduce` " + "at some place " * 8 + "here")
    diagnosis = analyze(START, NOISE, [prefix + line for line in report], signalled(15))
    (finding,) = diagnosis.findings
    for name in ("kind", "certainty", "message", "help", "culprits", "places"):
        assert getattr(finding, name) == getattr(original, name)
    assert finding.excerpts[0].line == original.excerpts[0].line
    assert original.excerpts[0].file.endswith(finding.excerpts[0].file)
    assert "hangdoctor analyze /runs/run-1" in said(diagnosis)


@pytest.mark.parametrize("then", [LATER, ["hangdoctor: the deadlock has dissolved; the job is left running"]])
def test_our_report_of_a_stall_that_passed_is_no_fault(then):
    diagnosis = analyze(printed()[1], then)
    assert found(diagnosis) == []
    assert "hangdoctor analyze /runs/run-1" in said(diagnosis) and "put `hangdoctor run`" not in said(diagnosis)


def test_our_report_of_wrong_results_stands_while_the_job_goes_on():
    assert found(analyze(printed(kind=Kind.ARGUMENT_MISMATCH)[1], LATER)) == [("argument-mismatch", [0])]


def test_a_crash_outranks_our_guess():
    report = printed(kind=Kind.RANK_STUCK, certainty=Certainty.LIKELY)[1]
    assert found(analyze(report)) == [("rank-stuck", [0])]
    assert found(analyze(report, traceback(2, "KeyError: 1"), timeout(0))) == [("rank-crashed", [2])]


def test_a_wait_that_no_signal_breaks_off_is_a_finding():
    assert found(analyze(traceback(1, NO_ID, "barrier"), signalled(15))) == [("missing-call", [])]


def test_a_launcher_that_waits_in_vain_for_the_other_nodes():
    frame = f'  File "{SITE}/torch/distributed/elastic/agent/server/api.py", line 545, in _rendezvous'
    diagnosis = analyze(
        traceback(None, "torch.distributed.DistStoreError: Socket Timeout")[:3],
        frame,
        "    get()",
        "torch.distributed.DistStoreError: Socket Timeout",
    )
    assert found(diagnosis) == [("rendezvous", [])] and "before it starts a worker" in said(diagnosis)


def test_runs_are_told_apart_by_the_time_in_the_summary_where_the_launcher_dates_no_line():
    summary = [line for line in torchrun({1: 1}) if not line.startswith("E0312")]
    summary.insert(summary.index("[0]:") + 1, "  time      : 2025-03-11_09:00:00")
    stop = "WARNING:torch.distributed.elastic.agent.server.api:Received 1 death signal, shutting down workers"
    diagnosis = analyze(traceback(1, "KeyError: 7"), summary, steps("I20250312 03:10:{:02d} 9 fit.py:3] "), stop)
    assert found(diagnosis) == [("rank-crashed", [1])]
    assert [each for each in ("run 2 of 2", "SIGHUP", "step 710") if each not in said(diagnosis)] == []


def test_an_unfinished_traceback_is_not_mixed_into_the_next_run():
    cut = traceback(None, "KeyboardInterrupt", line=99)[:-1]
    diagnosis = analyze(
        cut, signalled(2), launch("03:20:00"), traceback(None, "KeyError: 7"), torchrun({1: 1}, clock="03:21:00")
    )
    assert [frame.line for frame in diagnosis.findings[0].calls[0].stack.frames] == [30, 80]


def test_another_nodes_launcher_does_not_cut_a_ranks_traceback():
    lines = traceback(3, "KeyError: 7")
    diagnosis = analyze(lines[:3], launch("03:00:00"), lines[3:])
    assert [frame.line for frame in diagnosis.findings[0].calls[0].stack.frames] == [30, 80]
