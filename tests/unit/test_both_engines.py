"""A recording and a console log of the same event give the same answer."""

import json

import pytest

from hangdoctor.analysis.diagnose import postmortem, recordings
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Ending, Job
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.stacks import Frame, Stack, package_of
from hangdoctor.sources import json_documents
from tests.support.histories import History, at_line, replayed
from tests.support.programs import all_reduce, program
from tests.unit.foreign import logs
from tests.unit.foreign.logs import found

STDLIB = "/env/lib/python3.12"
RESET = "ConnectionResetError: [Errno 104] Connection reset by peer"


def recorded_crashes(errors, call=None):
    """Of four ranks, those in `errors` raise them before the second call, in which the others wait."""
    history = History(program(*([all_reduce()] * (1 if rank in errors else 2) for rank in range(4))))
    stack = Stack((Frame(logs.C10D, 2900, call, "torch"),) * bool(call) + at_line(30).frames)
    for rank in history.ranks:
        if rank.rank in errors:
            kind, _, message = errors[rank.rank].partition(": ")
            rank.fact(facts.Raised, type=kind, message=message, stack=stack, ends="process")
            rank.fact(facts.Ended, code=1)
        else:
            rank.fact(facts.Stopped)
    return recordings.diagnose(replayed(history.evidence()), Job(Ending.EXITED, 1))


def printed_crashes(errors, call=None):
    codes = {**dict.fromkeys(errors, 1), **{rank: -15 for rank in range(4) if rank not in errors}}
    return logs.analyze([logs.traceback(rank, error, call) for rank, error in errors.items()], logs.torchrun(codes))


def crashed(diagnosis):
    return [rank for kind, culprits in found(diagnosis) if kind == "rank-crashed" for rank in culprits]


@pytest.mark.parametrize("diagnose", [recorded_crashes, printed_crashes])
@pytest.mark.parametrize(
    ("errors", "call", "culprits"),
    [
        ({2: "KeyError: 7"}, None, [2]),
        ({2: RESET}, None, [2]),
        ({2: RESET}, "barrier", []),
        ({1: "KeyError: 7", 2: RESET}, None, [1]),
        ({2: "RuntimeError: Connection reset by peer"}, None, []),  # as a store of torch 1.13 raises it
        ({2: "TimeoutError: Timed out waiting for rank 0 to write the index"}, None, []),
        ({2: "DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled cuda error"}, "all_reduce", [2]),
        ({2: "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink"}, None, []),
        ({2: logs.GLOO_CLOSED}, "all_reduce", []),
    ],
)
def test_whose_fault_an_exception_is(diagnose, errors, call, culprits):
    assert crashed(diagnose(errors, call)) == culprits


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("OutOfMemoryError: CUDA out of memory", "a smaller batch"),
        ("KeyError: 7", "fix"),
    ],
)
def test_the_advice_for_an_exception(error, advice):
    (recorded,), (printed,) = recorded_crashes({2: error}).findings, printed_crashes({2: error}).findings

    assert recorded.help == printed.help and advice in recorded.help


def recorded_stuck(frames):
    history = History(program([all_reduce()], [], [all_reduce()]))
    inner = [Frame(file, 30, function, package_of(file)) for file, function in frames]
    for rank in history.ranks:
        stack = Stack((*inner, *at_line(80).frames)) if rank.rank == 1 else at_line(10)
        rank.fact(facts.Sampled, round=1, threads=(facts.ThreadSample(0, "MainThread", stack),), inside=True)
    return recordings.diagnose(replayed(history.evidence()), Job(Ending.TIMEOUT))


def printed_stuck(frames):
    stacks = [[(logs.C10D, "all_reduce")], frames, [(logs.C10D, "all_reduce")]]
    return logs.analyze(**{f"rank{rank}.log": logs.faulthandler(*stack) for rank, stack in enumerate(stacks)})


@pytest.mark.parametrize("diagnose", [recorded_stuck, printed_stuck])
@pytest.mark.parametrize(
    ("frames", "text", "advice"),
    [
        ([(f"{STDLIB}/threading.py", "wait"), (f"{STDLIB}/queue.py", "get")], "waiting on a queue", "notify"),
        ([(f"{STDLIB}/subprocess.py", "wait")], "waiting for a child process", "only slow"),
        ([(f"{STDLIB}/pdb.py", "interaction")], "paused at a breakpoint", "remove the breakpoint"),
        ([(f"{logs.SITE}/torch/serialization.py", "load")], "in `torch.load`", "only slow"),
        (
            [(f"{logs.SITE}/torch/utils/data/dataloader.py", "_get_data")],
            "waiting for a DataLoader worker",
            "num_workers",
        ),
    ],
)
def test_what_a_thread_is_doing(diagnose, frames, text, advice):
    (finding,) = diagnose(frames).findings

    assert (finding.kind.value, finding.culprits, finding.calls[0].text) == ("rank-stuck", (1,), text)
    assert advice in finding.help


def recorded_kernel(state, wait):
    history = History(program([all_reduce()], [], [all_reduce()]))
    for rank in history.ranks:
        thread = facts.ThreadSample(0, "MainThread", at_line(80 if rank.rank == 1 else 10), native_id=1)
        rank.fact(facts.Sampled, round=1, threads=(thread,), inside=True)
        rank.fact(facts.Vitals, round=1, threads=((1, state, 1.0, wait),))
    return recordings.diagnose(replayed(history.evidence()), Job(Ending.TIMEOUT))


def attached_kernel(state, wait):
    def process(rank):
        file, function = ("/job/train.py", "load") if rank == 1 else (logs.C10D, "all_reduce")
        frames = [{"filename": file, "line": 80, "name": function}]
        thread = {"thread_name": "MainThread", "state": state, "kernel_wait": wait, "frames": frames}
        unknown = dict.fromkeys(("job", "uses_gpu", "changed", "woke", "unreadable"))
        return {"pid": 100 + rank, "rank": rank, "world_size": 3, "state": "sleeping", "threads": [thread], **unknown}

    saved = {"hangdoctor_attach": 1, "host": "a", "watched_s": 5, "processes": [process(rank) for rank in range(3)]}
    foreign = postmortem.ForeignEvidence()
    foreign.add(Evidence(log_events=json_documents.read_documents("stacks.json", json.dumps(saved).encode())))
    return postmortem.diagnose(None, foreign)


@pytest.mark.parametrize("diagnose", [recorded_kernel, attached_kernel])
@pytest.mark.parametrize(
    ("state", "wait", "text"),
    [
        ("S", "futex_wait_queue", "waiting on a lock"),
        ("S", "futex_do_wait", "waiting on a lock"),
        ("S", "hrtimer_nanosleep", "asleep"),
        ("S", "do_wait", "waiting for a child process"),
        ("S", "n_tty_read", "waiting for input"),
        ("S", "pipe_read", "waiting on a pipe or socket"),
        ("D", "rpc_wait_bit_killable", "waiting for a disk"),
    ],
)
def test_what_the_kernel_says_of_a_thread(diagnose, state, wait, text):
    (finding,) = diagnose(state, wait).findings

    assert (finding.culprits, finding.calls[0].text) == ((1,), text)


def recorded_sizes(sizes):
    history = History(program(*([all_reduce(size=size, line=5)] for size in sizes))).finished()
    unseen = [rank for rank, size in enumerate(sizes) if size is None]
    return recordings.diagnose(replayed(history.evidence(without=unseen)), Job(Ending.TIMEOUT))


def printed_sizes(sizes):
    timeouts = [logs.timeout(rank, numel=(size, size)) for rank, size in enumerate(sizes) if size]
    return logs.analyze(f"world_size={len(sizes)}", timeouts)


@pytest.mark.parametrize("diagnose", [recorded_sizes, printed_sizes])
@pytest.mark.parametrize(
    ("sizes", "culprits"),
    [
        ([4, 4, 4, 8], [3]),
        ([4, 4, 8, 8], []),
        ([4, 4, 8, 9], []),  # sizes that depend on the data are equal by chance
        ([4, 4, 8, None], []),  # the rank that was not seen may be on either side
        ([4, 4, 4, 8, None], [3]),
    ],
)
def test_who_is_the_minority(diagnose, sizes, culprits):
    assert found(diagnose(sizes)) == [("argument-mismatch", culprits)]
