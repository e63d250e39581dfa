"""The reason of a failure is shown wherever the log holds it, and the same line in a job that goes on is no fault."""

import pytest

from tests.unit.foreign.logs import GLOO_CLOSED, SITE, START, analyze, c10, found, said, timeout, torchrun, traceback

LATER = [f"step {step} loss 0.1" for step in range(6, 12)]
NCCL_ERROR = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL 2.26"
TORN = "RuntimeError: CUDA error: device-side assert triggered"
ASSERTION = "Indexing.cu:1500: indexSelect: block: [3,0,0], thread: [9,0,0] Assertion `index < rows` failed."
NO_GROUP = "ValueError: Default process group has not been initialized, please make sure to call init_process_group."
PORT = (
    "not distributed: The server socket has failed to listen on any local network address. port: 7001, already in use"
)
SHARED = "Process {} has 29.00 GiB memory in use. Including non-PyTorch memory, this process has 10.00 GiB in use."
CANCELLED = "slurmstepd: error: *** STEP 77.0 ON gpu-a CANCELLED AT 2025-03-12T03:11:05 ***"


def last_error(rank, reason):
    return [traceback(rank, NCCL_ERROR, "all_reduce"), f"[rank{rank}]: Last error:", f"[rank{rank}]: {reason}"]


def out_of_memory(holders, allocated="9.00 GiB"):
    return (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 40.00 "
        f"GiB of which 1.00 GiB is free. {holders} Of the allocated memory {allocated} is allocated by PyTorch, and "
        "100.00 MiB is reserved by PyTorch but unallocated."
    )


REASONS = {
    "NCCL's last error": (
        [last_error(rank, "Error while creating shared memory segment /dev/shm/nccl-x") for rank in (0, 1)],
        ("rank-crashed", []),
        ["/dev/shm/nccl-x", "--shm-size"],
    ),
    "a last error that looks like an exception": (
        last_error(0, "Error: network Fabric not found."),
        ("transport", []),
        ["network Fabric not found", "NCCL_NET"],
    ),
    "NCCL's warning in place of a last error": (
        ["gpu-a:9:9 [0] init.cc:40 NCCL WARN Bootstrap : no socket interface found", traceback(0, NCCL_ERROR)],
        ("transport", []),
        ["no socket interface found"],
    ),
    "a last error on one node only": (
        [
            f"{task}: {line}"
            for task in (2, 3)
            for line in [*traceback(None, NCCL_ERROR), "Last error:", "no NET plugin"]
        ]
        + [
            "srun: error: gpu-b: tasks 2-3: Exited with exit code 1",
            CANCELLED,
            "srun: error: gpu-a: tasks 0-1: Killed",
        ],
        ("transport", []),
        ["only gpu-b (task 2-3) shows this error"],
    ),
    "a message of several lines": (
        [traceback(0, "OSError: No data."), "[rank0]: It was at /data/x", traceback(1, GLOO_CLOSED, "barrier")],
        ("rank-crashed", [0]),
        ["next lines are `It was at /data/x`", "rank 1 fails only for the loss of a peer"],
    ),
    "data that runs out while the partners wait in their own groups": (
        [
            [traceback(rank, "StopIteration"), timeout(rank + 1, group=f"{rank + 1}(tensor)", group_rank=1)]
            for rank in range(0, 16, 2)
        ],
        ("rank-crashed", list(range(0, 16, 2))),
        ["an iterator ran out", "in each of 8 such groups"],
    ),
    "a host's lack of memory after a timeout": (
        [
            timeout(0, op="_ALLGATHER_BASE", numel=(8, 16)),
            "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.",
        ],
        ("rank-crashed", []),
        ["ran out of memory", "all_gather", "rank 1 is silent"],
    ),
    "a worker that Ray has lost": (
        [START, "(raylet) A worker died or was killed while executing a task by an unexpected system error."],
        ("rank-crashed", []),
        ["died or was killed", "dmesg"],
    ),
    "a GPU that another worker fills": (
        [traceback(0, out_of_memory(SHARED.format(702))), torchrun({0: 1, 1: -15})],
        ("device-conflict", []),
        ["process 702", "set_device"],
    ),
    "a GPU that a stranger fills": (
        [traceback(0, out_of_memory(SHARED.format(99))), torchrun({0: 1, 1: -15})],
        ("rank-crashed", [0]),
        ["other processes"],
    ),
    "a child of multiprocessing, whose traceback has no prefix": (
        [traceback(None, "KeyError: 7", top="_bootstrap"), timeout(1), timeout(2)],
        ("rank-crashed", []),
        ["KeyError: 7", "all_reduce"],
    ),
    "a taken port that the message does not name": (
        [
            traceback(
                0,
                "RuntimeError: The server socket has failed to listen on any local network address. useIpv6: 0, "
                "code: -98, message: address already in use",
            )
        ],
        ("rendezvous", []),
        ["on its port"],
    ),
    "ranks that are missing at the start": (
        [
            f"RuntimeError: Timed out initializing process group in store based barrier on rank: {rank}, for key: "
            "store_based_barrier_key:1 (world_size=100, worker_count=98, timeout=0:30:00)"
            for rank in range(98)
        ],
        ("rendezvous", []),
        ["ranks 98-99 report no wait"],
    ),
    "argparse": (
        ["usage: fit.py [-h]", "fit.py: error: unrecognized arguments: --rate", torchrun({1: 2, 0: -15})],
        ("rank-crashed", []),
        ["unrecognized arguments: --rate", "command line"],
    ),
    "a script that is not there": (
        ["/env/bin/python3: can't open file '/work/fti.py': [Errno 2]", torchrun({0: 2, 1: 2})],
        ("rank-crashed", []),
        ["fti.py"],
    ),
    "a child's traceback before the parent's exit code": (
        [
            traceback(None, "KeyError: 'vocab'", top="run"),
            "ProcessExitedException: process 1 terminated with exit code 3",
        ],
        ("rank-crashed", []),
        ["KeyError: 'vocab'", "fit.py:30"],
    ),
    "an exception that mp.spawn passes on": (
        ["W0312 03:11:00.1 700 torch/multiprocessing/spawn.py:169] Terminating process 701 via signal SIGTERM"]
        + ["-- Process 1 terminated with the following error:", traceback(None, "KeyError: 'x'", top="_wrap")],
        ("rank-crashed", [1]),
        ["KeyError: 'x'"],
    ),
    "a logged error before an exit": (
        [START, "2025-03-12 03:10:59 ERROR loss is NaN, giving up", torchrun({1: 1, 0: -15})],
        ("rank-crashed", []),
        ["exits with code 1, after `loss is NaN, giving up`"],
    ),
    "C++ before an abort": (
        ["terminate called after throwing an instance of 'std::bad_alloc'", "  what():  std::bad_alloc"]
        + torchrun({1: -6, 0: -15}),
        ("rank-crashed", []),
        ["SIGABRT, after `std::bad_alloc`"],
    ),
    "a kernel's assertion before a vague exception": (
        [ASSERTION, traceback(1, TORN), torchrun({1: 1, 0: -15})],
        ("rank-crashed", [1]),
        ["device-side assert", "index < rows", "CUDA_LAUNCH_BLOCKING"],
    ),
    "the same rank's C++ line before a vague exception": (
        [
            c10(0, "x").replace("ProcessGroupNCCL", "shim") + " disk",
            "[rank1]:[E312 03:10:00.1 shim.cpp:6] out of memory",
        ]
        + traceback(1, "RuntimeError: new_empty() API call failed at ops.h"),
        ("rank-crashed", [1]),
        ["after `out of memory`", "smaller batch"],
    ),
    "a bare Killed": ([START * 60, "Killed", ["saving"] * 50], ("rank-crashed", []), ["SIGKILL", "dmesg"]),
    "Killed after a bar": (["\r 10%|#| 5/50 [00:10<01:30,  2.00s/it]Killed"], ("rank-crashed", []), ["SIGKILL"]),
    "a shell's report": (
        [START, "job.sh: line 9: 4211 Segmentation fault      (core dumped) python fit.py"],
        ("rank-crashed", []),
        ["SIGSEGV"],
    ),
    "status 137": (
        ["srun: error: gpu-b: tasks 2-3: Exited with exit code 137"],
        ("rank-crashed", []),
        ["gpu-b", "KILL"],
    ),
    "a kill that srun follows with a cancellation": (
        [torchrun({1: -9, 0: -15}), CANCELLED],
        ("rank-crashed", [1]),
        ["SIGKILL"],
    ),
    "Slurm's count of kills": (
        [START, "slurmstepd: error: Detected 1 oom_kill event in StepId=77.batch."],
        ("rank-crashed", []),
        ["host ran out of memory"],
    ),
    "wrapped names": (
        [
            traceback(1, "RuntimeError: Expected to have finished reduction in the prior iteration"),
            "[rank1]: Parameters which did not receive grad for rank 1:",
            ["[rank1]: head.bias, head.weight,", "[rank1]: pool.dense.bias", "[rank1]: cleaning up"],
        ],
        ("ddp-unused-parameters", []),
        ["head.bias, head.weight, pool.dense.bias get no"],
    ),
    "no launcher": ([START, traceback(None, "KeyError: 'x'")], ("rank-crashed", []), ["a process dies of `KeyError"]),
    "Hydra": (
        ["Error executing job with overrides: []", traceback(None, "KeyError: 'x'", top="main"), timeout(0)[0][8:]],
        ("rank-crashed", []),
        ["KeyError"],
    ),
    "the same exception from several processes": (
        [[each, each] for each in traceback(None, "KeyError: 'x'")] + torchrun({1: 1, 0: -15}),
        ("rank-crashed", []),
        ["several processes die", "printed 2 times", "fit.py:30"],
    ),
    "another process on the GPU": (
        traceback(1, out_of_memory("Process 7 has 29.00 GiB memory in use. Also, this process has 10.00 GiB in use.")),
        ("rank-crashed", [1]),
        ["other processes seem to hold 29.0 of its GPU's 40.0 GiB", "nvidia-smi"],
    ),
    "its own memory under another pid": (
        traceback(1, out_of_memory("Process 7 has 39.00 GiB memory in use.", "20.00 GiB")),
        ("rank-crashed", [1]),
        ["smaller batch"],
    ),
    "a message that goes on in the next line": (
        [traceback(1, "RuntimeError: Error(s) in loading state_dict for Net:"), '[rank1]: \tMissing key(s): "a.b"'],
        ("rank-crashed", []),
        ['Missing key(s): "a.b"`'],
    ),
    "the exception that was being handled": (
        [traceback(1, "OSError: shard 7 is gone", top="load"), "[rank1]: During handling of the above exception"]
        + traceback(1, "ValueError: empty batch"),
        ("rank-crashed", []),
        ["while handling `OSError: shard 7 is gone`"],
    ),
    "an assertion without words": (
        [line.replace("step(batch)", "assert heads % 4 == 0") for line in traceback(1, "AssertionError")] + ["bye"],
        ("rank-crashed", []),
        ["`AssertionError` at `assert heads % 4 == 0`"],
    ),
    "a checkpoint that another rank could not write": (
        [traceback(3, "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([1])")]
        + [line.replace("last):", "last): (RANK 1)") for line in traceback(3, "OSError: No space left", top="write")],
        ("rank-crashed", [1]),
        ["No space left"],
    ),
    "an exception of the only rank whose output is shown": (
        [traceback(0, "KeyError: 'x'"), torchrun({2: 1, 0: -15, 1: -15})],
        ("rank-crashed", []),
        ["every rank may fail"],
    ),
    "Lightning's words for unused parameters": (
        traceback(1, "RuntimeError: It looks like your LightningModule has parameters that were not used in the loss"),
        ("ddp-unused-parameters", []),
        ["find_unused_parameters"],
    ),
    "a usage error before a run that works": (
        ["fit.py: error: unrecognized arguments: --rate", torchrun({1: 2, 0: -15}), LATER],
        ("rank-crashed", []),
        ["--rate"],
    ),
    "a killed launcher": (["go.sh: line 9: 4211 Killed    torchrun fit.py"], ("rank-crashed", []), ["launcher itself"]),
    "argparse under a program's own name": (
        ["Fit a net: error: unrecognized arguments: --local-rank=0", torchrun({0: 2, 1: 2})],
        ("rank-crashed", []),
        ["--local-rank=0", "command line"],
    ),
    "an exception while the others go on loading": (
        [traceback(None, "KeyError: 'x'"), [f"Map:  {n}%|#| {n}/100 [00:0{n}<00:50, 9.0 examples/s]" for n in range(9)]]
        + torchrun({1: 1, 0: -15}),
        ("rank-crashed", [1]),
        ["KeyError"],
    ),
    "as many tracebacks as workers that exit with 1": (
        [traceback(None, "KeyError: 'x'") * 3, timeout(0)[0][8:], torchrun({1: 1, 2: 1, 3: 1, 0: -6})],
        ("rank-crashed", [1, 2, 3]),
        ["KeyError"],
    ),
    "a DataLoader worker's exception": (
        [traceback(None, "OSError: Caught OSError in DataLoader worker process 3."), "Original Traceback (most recent"]
        + ['  File "/work/data.py", line 12, in __getitem__', "OSError: cannot read 7.jpg", torchrun({1: 1, 0: -15})],
        ("rank-crashed", [1]),
        ["dies of `OSError: cannot read 7.jpg`", "data.py:12", "fit.py:30"],
    ),
    "an error in the file's last line": (
        traceback(None, "RuntimeError: Expected all tensors to be on the same device, but found two", "all_reduce")[:-2]
        + ["RuntimeError: Expected all tensors to be on the same device, but found two"],
        ("rank-crashed", []),
        ["same device"],
    ),
    "a CUDA error that a GPU may cause": (
        traceback(1, "RuntimeError: CUDA error: unknown error"),
        ("rank-crashed", [1]),
        ["Xid"],
    ),
    "the launcher's own exception": (
        [
            line.replace("/work/fit.py", f"{SITE}/accelerate/commands/launch.py")
            for line in traceback(None, "OSError: x")
        ],
        ("rank-crashed", []),
        ["the launcher fails with `OSError: x`"],
    ),
    "srun's own usage": (['srun: error: Invalid numeric value "x" for --ntasks.'], ("rank-crashed", []), ["--ntasks"]),
    "a hidden worker that fails at the same moment": (
        [traceback(0, "KeyError: 'x'"), torchrun({0: 1, 1: 1})],
        ("rank-crashed", []),
        ["every rank may fail"],
    ),
    "a missing module": (
        [traceback(1, "ModuleNotFoundError: No module named 'x'"), torchrun({1: 1, 0: -15})],
        ("rank-crashed", []),
        ["rank 1 dies", "every rank may fail"],
    ),
    "a syntax error, which has no header": (
        ['  File "/work/fit.py", line 7', "    x = = 1", "        ^", "SyntaxError: invalid syntax"],
        ("rank-crashed", []),
        ["SyntaxError", "fit.py:7"],
    ),
    "the log of one rank alone": (
        traceback(1, "KeyError: 'x'"),
        ("rank-crashed", []),
        ["rank 1 dies", "every rank may"],
    ),
    "a chain of exceptions in torchrun's summary": (
        [*torchrun({1: 1, 0: -15})[:-1], "  traceback : Traceback (most recent call last):"]
        + [f"  {line}" for line in traceback(None, out_of_memory(""), top="forward")[1:]]
        + ["  The above exception was the direct cause of the following exception:"]
        + [f"  {line}" for line in traceback(None, "RuntimeError: stage 1 failed")],
        ("rank-crashed", [1]),
        ["`RuntimeError`, after `CUDA out of memory"],
    ),
    "an abort that no launcher reports": (
        [START, "terminate called after throwing an instance of 'c10::Error'", "  what():  index 9 is out of bounds"],
        ("rank-crashed", []),
        ["index 9 is out of bounds"],
    ),
    "an abort for a lost store": (
        [
            "terminate called after throwing an instance of 'c10::DistNetworkError'",
            "  what():  Connection reset by peer",
        ],
        ("rank-exited", []),
        ["loses the store"],
    ),
    "a wait for NCCL's id without a prefix": (
        ["RuntimeError: [5] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via store by key '0'"],
        ("missing-call", []),
        ["group rank 5 waits"],
    ),
    "a start whose failure was caught": ([PORT, traceback(None, NO_GROUP)], ("rendezvous", []), ["port 7001"]),
    "a forgotten breakpoint": (
        [line.replace("step(batch)", "if self.quitting: raise BdbQuit") for line in traceback(1, "bdb.BdbQuit")],
        ("rank-crashed", []),
        ["breakpoint"],
    ),
}
SURVIVED = {
    "a helper's traceback": traceback(None, "KeyError: 'x'"),
    "a caught exception": traceback(None, "KeyError: 'x'", top="load"),
    "a logged error": ["ERROR cannot reach the metrics server"],
    "a killed helper": ["job.sh: line 3: 4100 Killed                  tensorboard"],
    "a helper's usage": ["plot.py: error: unrecognized arguments: --x"],
    "an NCCL error that was retried": last_error(0, "Cuda failure 'out of memory'"),
}


@pytest.mark.parametrize("name", REASONS)
def test_the_reason_is_shown(name):
    lines, finding, words = REASONS[name]
    diagnosis = analyze(lines)
    assert found(diagnosis) == [finding]
    assert [each for each in words if each not in said(diagnosis)] == []


@pytest.mark.parametrize("name", SURVIVED)
@pytest.mark.parametrize("end", [[], torchrun({1: 1, 0: -15})], ids=["no end", "a later exit"])
def test_an_error_that_the_job_went_on_from_is_no_reason(name, end):
    assert found(analyze(SURVIVED[name], LATER, end)) == []


def test_a_kill_after_a_cancellation_is_no_fault():
    assert found(analyze(START, CANCELLED, "job.sh: line 9: 4211 Killed    python fit.py")) == []


def test_a_headline_is_cut_between_words_and_keeps_its_end():
    message = analyze(traceback(0, f"RuntimeError: {'while doing this ' * 30}CUDA error: invalid argument"))
    assert message.findings[0].message.endswith("this CUDA error: invalid argument`")
    assert set(message.findings[0].message.split()[5:-4]) == {"while", "doing", "this", "..."}


def test_torch_from_a_checkout_is_not_the_users_code():
    lines = [line.replace(SITE, "/src/pytorch") for line in traceback(0, "KeyError: 1", "all_reduce")]
    own = [line.replace("/work/fit.py", "/work/torch/fit.py") for line in lines]
    assert [frame.file for frame in analyze(own).findings[0].calls[0].stack.user] == ["/work/torch/fit.py"] * 2


def test_a_traceback_that_is_printed_twice_is_not_one_of_each_failed_rank():
    ends = torchrun({1: 1, 2: 1, 0: -15, 3: -15, 4: -15, 5: -15})
    twice = analyze(START, [traceback(None, "KeyError: 7")] * 2, ends)
    different = analyze(START, [traceback(None, f"KeyError: {key}") for key in (7, 8)], ends)
    assert (found(twice), found(different)) == ([("rank-crashed", [])], [("rank-crashed", [1, 2])])


@pytest.mark.parametrize("clock, culprits", [("03:11:02", []), ("03:11:30", [0])], ids=["at once", "by the launcher"])
def test_the_first_rank_to_be_killed_is_blamed_only_if_the_launcher_killed_the_rest(clock, culprits):
    lines = [torchrun({0: -9, 1: -15})[0], *torchrun({0: -9, 1: -9}, clock=clock)]
    lines.insert(lines.index("[1]:") + 1, f"  time      : 2025-03-12_{clock}")
    assert found(analyze(START, lines)) == [("rank-crashed", culprits)]


def test_a_child_that_is_no_rank_does_not_explain_a_timeout():
    lines = traceback(None, "KeyError: 7", top="_bootstrap")
    lines[3] = f'  File "{SITE}/torch/utils/data/_utils/worker.py", line 9, in _worker_loop'
    assert found(analyze(lines, timeout(1), timeout(2))) == []


def test_other_processes_are_not_suspected_where_the_driver_reports_less_than_torch_holds():
    told = said(analyze(traceback(0, out_of_memory("In all, this process has 0 bytes memory in use.", "37.00 GiB"))))
    assert "smaller batch" in told and "other processes" not in told
