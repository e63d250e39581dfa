"""A limit of the stand-in GPUs is a gap, and never the job's fault."""

import pytest
from msgspec import structs

from hangdoctor.analysis.diagnose import postmortem
from hangdoctor.cli.output import verdict_code
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Ending, Job, Unsupported
from hangdoctor.settings import Judging
from tests.support.histories import History, at_line, blamed, kinds, replayed
from tests.support.programs import all_reduce, barrier, program

FAILED = Job(Ending.EXITED, 1)
LATER_NS = 10**9
LEAVES_EARLY = program([all_reduce()], [all_reduce(), barrier()], [all_reduce(), barrier()])


def rehearsal(made, *, stand_in=True):
    history = History(made)
    for rank in history.ranks if stand_in else ():
        rank.facts[0] = structs.replace(rank.facts[0], observes=(*rank.facts[0].observes, "stand-in"))
    return history


def refuses(rank, time_ns=LATER_NS):
    rank.fact(facts.FeatureRefused, feature="CUDA graphs", help="switch them off", stack=at_line(50), time_ns=time_ns)


def raises(rank, type="ValueError", message="bad label", time_ns=LATER_NS + 1):
    rank.fact(facts.Raised, type=type, message=message, stack=at_line(50), ends="process", time_ns=time_ns)
    rank.fact(facts.Exiting, code=1, time_ns=time_ns)
    rank.fact(facts.Ended, code=1, time_ns=time_ns)


def judged(history, job=FAILED, *, rehearsed=True):
    """The launcher ends the ranks that are left."""
    for rank in history.ranks:
        if not isinstance(rank.facts[-1], (facts.Ended, facts.Stopped)):
            rank.fact(facts.Ended, signal="SIGTERM", time_ns=3 * LATER_NS)
    return postmortem.of_recording(replayed(history.evidence(), judging=Judging().of_run(rehearsed=rehearsed)), job)


def test_a_refused_feature_is_the_one_gap_and_its_crash_no_finding():
    history = rehearsal(LEAVES_EARLY)
    refuses(history.ranks[0])
    raises(history.ranks[0], "UnsupportedFeature")
    diagnosis = judged(history)

    assert (diagnosis.verdict, verdict_code(diagnosis, live=True)) == ("inconclusive", 3)
    [gap] = diagnosis.gaps
    assert gap.message == "rehearse cannot stand in for CUDA graphs (at main.py:50 on rank 0)"
    assert (gap.help, gap.unsupported) == ("switch them off", Unsupported("CUDA graphs", "/job/main.py", 50))


def test_a_job_that_caught_the_refusal_and_passed_is_not_clean():
    history = rehearsal(program([all_reduce()], [all_reduce()]))
    for rank in history.ranks:
        refuses(rank)
    diagnosis = judged(history.finished(), Job(Ending.EXITED, 0))

    assert diagnosis.verdict == "inconclusive"
    assert [gap.message[-13:] for gap in diagnosis.gaps] == ["on ranks 0-1)"]


@pytest.mark.parametrize(("refused_ns", "expected"), [(LATER_NS, ["op-mismatch"]), (1, [])])
def test_calls_that_disagree_count_only_if_they_came_before_the_refusal(refused_ns, expected):
    history = rehearsal(program([barrier()], [all_reduce()], [all_reduce()]))
    refuses(history.ranks[0], refused_ns)
    diagnosis = judged(history.finished(), Job(Ending.DEADLOCK))

    assert (kinds(diagnosis), len(diagnosis.limits)) == (expected, 1)
    assert verdict_code(diagnosis, live=True) == (1 if expected else 3)


@pytest.mark.parametrize(("crashed_ns", "expected"), [(LATER_NS - 1, [0]), (LATER_NS + 5, [])])
def test_another_ranks_exception_counts_only_if_it_came_before_the_refusal(crashed_ns, expected):
    history = rehearsal(program([all_reduce()], [all_reduce()], [all_reduce(), barrier()]))
    raises(history.ranks[0], time_ns=crashed_ns)
    refuses(history.ranks[1])
    raises(history.ranks[1], "UnsupportedFeature")

    assert blamed(judged(history)) == expected


@pytest.mark.parametrize(("signal", "words"), [("SIGKILL", "memory"), ("SIGSEGV", "native"), ("SIGABRT", "native")])
@pytest.mark.parametrize("rehearsed", [True, False])
def test_a_killed_rank_is_a_gap_only_in_a_rehearsal(signal, words, rehearsed):
    history = rehearsal(LEAVES_EARLY, stand_in=rehearsed)
    history.ranks[0].fact(facts.Ended, signal=signal, time_ns=LATER_NS)
    diagnosis = judged(history, rehearsed=rehearsed)

    assert kinds(diagnosis) == ([] if rehearsed else ["rank-crashed"])
    assert [words in gap.message and signal in gap.message for gap in diagnosis.gaps] == [True] * rehearsed
    assert verdict_code(diagnosis, live=True) == (3 if rehearsed else 1)


def test_a_rank_that_crashes_on_its_way_out_is_a_gap():
    history = rehearsal(program([all_reduce()], [all_reduce()])).finished()
    history.ranks[1].facts[-1] = structs.replace(history.ranks[1].facts[-1], signal="SIGSEGV")
    history.ranks[0].facts[-1] = structs.replace(history.ranks[0].facts[-1], code=0)

    assert [gap.message[:28] for gap in judged(history).limits] == ["rank 1 was killed by SIGSEGV"]


@pytest.mark.parametrize("waiting", [0, 2])
def test_a_rank_that_is_killed_before_it_has_a_log_is_a_gap(waiting):
    history = rehearsal(program([], [], []))
    del history.ranks[waiting:]
    for rank in history.ranks:
        del rank.facts[2:]  # it is inside `init_process_group`
    diagnosis = judged(history, Job(Ending.EXITED, 137))

    assert (verdict_code(diagnosis, live=True), kinds(diagnosis), len(diagnosis.gaps)) == (3, [], 1)


def test_the_hosts_memory_running_out_is_a_gap():
    history = rehearsal(LEAVES_EARLY)
    raises(history.ranks[0], "RuntimeError", "DefaultCPUAllocator: can't allocate memory: you tried to allocate")

    assert ["does not fit" in gap.message for gap in judged(history).gaps] == [True]


def test_the_scripts_own_crash_stays_with_a_caveat_though_a_peer_then_aborts():
    history = rehearsal(LEAVES_EARLY)
    raises(history.ranks[0])
    history.ranks[1].fact(facts.Ended, signal="SIGABRT", time_ns=LATER_NS + 2)
    diagnosis = judged(history)

    assert (kinds(diagnosis), blamed(diagnosis), diagnosis.limits) == (["rank-crashed"], [0], ())
    assert any("stand-in GPUs" in detail for detail in diagnosis.findings[0].details)


@pytest.mark.parametrize("stand_in", [True, False])
def test_a_rehearsal_without_stand_ins_is_not_clean(stand_in):
    history = rehearsal(program([all_reduce()], [all_reduce()]), stand_in=stand_in).finished()
    diagnosis = judged(history, Job(Ending.EXITED, 0))

    assert diagnosis.verdict == ("clean" if stand_in else "inconclusive")
    assert ["no stand-in GPU" in gap.message for gap in diagnosis.gaps] == [True] * (not stand_in)
    assert ["no NCCL group" in note.message for note in diagnosis.notes] == [True] * stand_in


@pytest.mark.parametrize("rehearsed", [True, False])
def test_a_script_that_finds_no_gpu_is_sent_to_rehearse_unless_it_is_there(rehearsed):
    history = rehearsal(LEAVES_EARLY, stand_in=False)
    raises(history.ranks[0], "AssertionError", "Torch not compiled with CUDA enabled")
    diagnosis = judged(history, rehearsed=rehearsed)

    assert ["`hangdoctor rehearse`" in finding.help for finding in diagnosis.findings] == [True] * (not rehearsed)
    assert len(diagnosis.limits) == rehearsed
