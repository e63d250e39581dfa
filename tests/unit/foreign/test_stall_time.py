"""When the stall began, by logs and dumps. A wrong time is worse than none."""

import json
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from hangdoctor.analysis.diagnose import postmortem
from hangdoctor.model.diagnosis import Diagnosis, StallTime, Straggler, Verdict
from hangdoctor.model.log_events import UNKNOWN_YEAR
from hangdoctor.sources.text.console import read_text
from tests.support import jobs
from tests.unit.foreign import dumps, test_bare_runs
from tests.unit.foreign.dumps import NOW_NS, call
from tests.unit.foreign.logs import GLOO_TIMEOUT, analyze, analyze_files, c10, text, timeout, work

NOW = datetime.fromtimestamp(NOW_NS // 10**9, timezone.utc)
NCCL2_TIMEOUT = "[TC][rank=1][name=0] Operation timed out after 600412 ms"
MINUTE_NS = 60 * 10**9
ATTACHED = jobs.ROOT / "fixtures" / "recorded" / "1" / "attached" / "stacks-node-a.json"


def began(diagnosis):
    """To the second, with `????` for a year that is not known."""
    stall = diagnosis.stall
    return stall and stall.began.isoformat(" ", "seconds").replace(str(UNKNOWN_YEAR), "????")


def watchdog(stamp, prefix=""):
    """Its call ran for 90.021 s."""
    return f"{prefix}[rank0]:[E{stamp} ProcessGroupNCCL.cpp:629] [Rank 0] {work()}"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (watchdog("312 03:10:00.5"), "????-03-12 03:08:30"),
        (watchdog("101 00:00:10.5"), "????-12-31 23:58:40"),
        (watchdog("229 12:00:00.5"), "????-02-29 11:58:30"),
        (watchdog("301 00:00:10.5"), None),  # 28 or 29 February
        (watchdog("231 03:10:00.5"), None),
        (watchdog(""), None),
        (watchdog("312 03:10:00.5").replace("90021", "9" * 18), None),
        (watchdog("312 03:10:00.5", "[2025-03-12 03:10:02] "), "2025-03-12 03:08:30"),
        (watchdog("301 00:00:10.5", "2025-03-01T00:00:10.734201877Z "), "2025-02-28 23:58:40+00:00"),
        (watchdog("312 03:10:00.5", "2025-03-12T03:10:00+09:00 "), "2025-03-12 03:08:30+09:00"),
        (watchdog("312 03:10:00.5", "2025-03-12T11:10:00Z "), "????-03-12 03:08:30"),  # not the job's zone
        (watchdog("", "2025-03-12T03:10:00Z "), None),  # it may be when the log was copied
        (f"[E1012 09:14:07.5 WorkNCCL.cpp:131] {NCCL2_TIMEOUT}", "????-10-12 09:04:07"),
        (f"[2025-03-12 03:10:00,250] [ERROR] {GLOO_TIMEOUT}", "2025-03-12 03:09:51"),
        (["[2025-03-12 01:00:00,250] [INFO] saving", GLOO_TIMEOUT.partition(": ")[2]], None),
        (c10(0, f"Process group watchdog thread terminated with exception: [Rank 0] {work()}"), None),
    ],
)
def test_a_timeout_gives_its_stamp_less_the_time_that_the_call_ran(line, expected):
    assert began(analyze(line)) == expected


def test_the_call_that_began_first_counts_even_if_it_timed_out_last():
    longer = [line.replace("90021", "600000") for line in timeout(1, clock="03:15:00")]

    assert analyze(timeout(0), longer).stall == StallTime(datetime(UNKNOWN_YEAR, 3, 12, 3, 5), 600)


def test_december_comes_before_january():
    late = watchdog("101 00:01:40.5").replace("rank0", "rank1").replace("Rank 0", "Rank 1")

    assert began(analyze(watchdog("101 00:01:20.5"), late)) == "????-12-31 23:59:50"


def test_a_timeout_that_the_job_outlived_is_not_its_stall():
    steps = [f"step {step} loss 0.{step}" for step in range(1, 9)]

    assert analyze(steps[:4], watchdog("312 03:10:00.5"), steps[4:]).stall is None


def test_of_several_jobs_it_is_the_one_whose_finding_leads():
    def job(clock):
        return [timeout(0, clock=clock), timeout(1, op="BROADCAST", clock=clock)]

    diagnosis = analyze_files({"slurm-1.out": job("03:10:00"), "slurm-2.out": job("07:10:00")})
    hour = {"slurm-1.out": 3, "slurm-2.out": 7}[diagnosis.findings[0].citations[0].file.rpartition("/")[2]]

    assert diagnosis.stall.began.hour == hour


def at(minutes, op="all_reduce", **more):
    return call(op, time_created_ns=NOW_NS + minutes * MINUTE_NS, **more)


def test_dumps_give_the_oldest_unfinished_call_however_far_the_host_ran_ahead():
    ahead = [at(0), at(1, done=False), at(2, done=False), at(3, done=False)]

    assert analyze_files(dumps.files({0: ahead, 1: ahead, 2: [at(0)]})).stall == StallTime(NOW + timedelta(minutes=1))


def test_a_receive_that_was_posted_long_before_is_not_the_start():
    early = [at(0, "recv 0<-1", done=False), at(30), at(31, done=False)]
    diagnosis = analyze_files(dumps.files({0: early, 1: [at(30), at(32, done=False)], 2: [at(30)]}))

    assert diagnosis.findings and diagnosis.stall == StallTime(NOW + timedelta(minutes=32))


@pytest.mark.parametrize("time_ns", [0, -5, 7, 2**63 - 1])
def test_a_dump_with_no_true_times_gives_none(time_ns):
    made = [call("all_reduce", done=done, time_created_ns=time_ns) for done in (True, False)]

    assert analyze_files(dumps.files({0: made, 1: made[:1]})).stall is None


def test_the_dumps_of_a_healthy_job_show_no_stall():
    assert analyze_files(dumps.files({0: [at(0), at(1)], 1: [at(0), at(1)]})).stall is None


@pytest.mark.parametrize(("release", "time"), [("2.14.1", "08:49:46"), ("2.16.0", "08:50:28")])
def test_a_real_log_and_its_dumps_agree_and_the_dumps_add_the_year_and_the_zone(release, time):
    alone, with_dumps = (analyze_files(test_bare_runs.load("watchdog", release, both)) for both in (False, True))

    assert (began(alone), began(with_dumps)) == (f"????-12-31 {time}", f"2026-12-31 {time}+00:00")


def test_a_recording_keeps_its_own_stall_and_its_stragglers():
    foreign = postmortem.ForeignEvidence()
    foreign.add(read_text("job.log", [text(timeout(0)).encode()]))
    slow = Straggler(ranks=(1,), hosts=("a",), delay_s=1, share=0.5, since=NOW)
    recorded = Diagnosis(verdict=Verdict.INCONCLUSIVE, stall=StallTime(NOW), stragglers=(slow,))

    merged = postmortem.diagnose(recorded, foreign)

    assert (merged.stall, merged.stragglers) == (recorded.stall, recorded.stragglers)
    assert began(postmortem.diagnose(replace(recorded, stall=None), foreign)) == "????-03-12 03:08:29"
    assert postmortem.diagnose(Diagnosis(verdict=Verdict.CLEAN), foreign).stall is None


@pytest.mark.parametrize(
    ("sampled", "words"),
    [
        ("2026-03-12T03:10:00+05:30", ["the ranks were sampled at 2026-03-12 03:10:00 UTC+05:30"]),
        ("yesterday", []),
        (None, []),
    ],
)
def test_attach_says_when_it_looked_and_claims_no_start(sampled, words):
    diagnosis = analyze(json.dumps(json.loads(ATTACHED.read_text()) | {"sampled": sampled}))

    assert diagnosis.findings and diagnosis.stall is None
    assert [note.message.partition(";")[0] for note in diagnosis.notes] == words
