"""What the probe learns from torch's own NCCL backend, and when it keeps its hands off."""

import contextlib

import pytest

from hangdoctor.analysis.matching import completion
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.errors import HangdoctorError
from hangdoctor.rundir import Run
from hangdoctor.sources.recording import reader
from tests.support import jobs

STAND = "time.sleep(1000)\n"
EVERY_KIND = """
x = torch.ones(8, device=device)
def every_kind():
    dist.all_reduce(x)
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
    for work in dist.batch_isend_irecv([dist.P2POp(op, x.clone(), 1 - rank) for op in (dist.isend, dist.irecv)]):
        work.wait()
    dist.all_gather([torch.ones(1 + n, device=device) for n in range(2)], torch.ones(1 + rank, device=device))
"""


def rank_0(folder):
    replay = Replay()
    for run in (folder / "runs").glob("run-*"):
        with contextlib.suppress(HangdoctorError, OSError):  # it is only being made
            for evidence in reader.read(Run(run)):
                replay.advance(evidence)
    return next((world.process(0) for world in replay.registry.worlds), None)


def states_once(gpusim, folder, script, ready, **env):
    """The completion of rank 0's calls, as soon as its log is ready."""
    supervisor = gpusim.start(folder, "run", jobs.ranks(2, script), env=env)

    def states():
        assert supervisor.poll() is None, (folder / "err.txt").read_text()
        process = rank_0(folder)
        calls = process.calls(range(process.history.size)) if process else []
        return calls and ready(process, calls) and [completion.of(call).value for call in calls]

    return jobs.until(states)


def test_every_kind_of_call_is_seen_done_and_pending(gpusim, tmp_path):
    body = f"{EVERY_KIND}every_kind()\nx.sum().item()\ntorch.cuda._sleep(10**18)\nevery_kind()\n{STAND}"
    script = gpusim.script(tmp_path, body)
    states = states_once(gpusim, tmp_path, script, lambda _, calls: calls[9:] and completion.is_pending(calls[9]))

    assert states == ["done"] * 5 + ["pending"] * 5


def test_a_group_of_two_backends_is_followed_on_each(gpusim, tmp_path):
    body = f"""
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl")
x = torch.ones(8, device="cuda")
dist.broadcast(torch.zeros(1), 0)
dist.all_reduce(x)
x.sum().item()
torch.cuda._sleep(10**18)
dist.all_reduce(x)
dist.broadcast(torch.zeros(1), 0)
{STAND}"""
    script = gpusim.script(tmp_path, body, started=False)
    states = states_once(gpusim, tmp_path, script, lambda _, calls: len(calls) == 4 and completion.is_pending(calls[2]))

    assert states == ["done", "done", "pending", "done"]


def test_without_the_recorder_only_barriers_and_synchronising_show_completion(gpusim, tmp_path):
    body = f"""
x = torch.ones(8, device=device)
dist.all_reduce(x)
torch.cuda.synchronize()
dist.barrier()
dist.all_reduce(x)
x.sum().item()
{STAND}"""
    off = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}

    def ready(process, calls):
        return len(calls) == 3 and "Flight Recorder is off" in str(process.completions.reason)

    assert states_once(gpusim, tmp_path, gpusim.script(tmp_path, body), ready, **off) == ["done", "done", "unknown"]


def test_the_recorder_of_a_rocm_build_is_never_read(gpusim, tmp_path):
    body = f"""
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
x = torch.ones(8, device="cuda")
torch.version.hip = "7.0"
dist.init_process_group("nccl")
dist.all_reduce(x)
{STAND}"""
    script = gpusim.script(tmp_path, body, started=False)

    assert states_once(gpusim, tmp_path, script, lambda process, _: process.completions.reason) == ["unknown"]


def test_the_job_does_not_see_that_the_recorder_is_turned_on(gpusim, tmp_path):
    body = """
dist.barrier()
os.system("env | grep _BUFFER_SIZE")
dist.destroy_process_group()
"""
    result = gpusim.check(tmp_path, jobs.ranks(2, gpusim.script(tmp_path, body)))

    assert (result.code, "_BUFFER_SIZE" in result.out) == (0, False), result.err


def test_no_event_is_queried_while_a_graph_is_captured(gpusim, tmp_path):
    body = """
x = torch.ones(8, device=device)
dist.all_reduce(x)
graph = torch.cuda.CUDAGraph()
with torch.cuda.stream(torch.cuda.Stream()):
    graph.capture_begin()
    x += 1
    time.sleep(1000)
"""

    def ready(process, _):
        return "captures CUDA graphs" in str(process.completions.reason)

    assert len(states_once(gpusim, tmp_path, gpusim.script(tmp_path, body), ready)) == 1


def test_gloo_pairs_a_cuda_tensor_with_a_cpu_one(gpusim, tmp_path):
    body = """
dist.all_reduce(torch.ones(4, device="cuda" if rank else "cpu"))
dist.barrier()
dist.destroy_process_group()
"""
    result = gpusim.check(tmp_path, jobs.ranks(2, jobs.script(tmp_path, body)))

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err


@pytest.mark.parametrize("covered, kinds", [(True, []), (False, ["unwaited-work"])])
def test_a_later_synchronous_call_covers_one_that_is_never_waited_for(gpusim, tmp_path, covered, kinds):
    body = f"""
dist.all_reduce(torch.ones(4, device=device), async_op=True)
{"dist.barrier()" * covered}
dist.destroy_process_group()
"""
    result = gpusim.check(tmp_path, jobs.ranks(2, gpusim.script(tmp_path, body)))

    assert [finding["kind"] for finding in result.report["findings"]] == kinds, result.err


def test_autograds_caller_is_looked_up_once_in_each_backward_pass(gpusim, tmp_path):
    body = """
layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4))).to(device)
for parameter in layers.parameters():
    parameter.register_hook(lambda gradient: dist.all_reduce(gradient))
lookups = []
sys.addaudithook(lambda event, _: event == "sys._current_frames" and lookups.append(threading.get_native_id()))
for step in range(3):
    lookups.clear()
    layers(torch.ones(8, device=device)).sum().backward()
if rank == 0:
    print(min(lookups.count(thread) for thread in lookups))
dist.destroy_process_group()
"""
    result = gpusim.check(tmp_path, jobs.ranks(2, gpusim.script(tmp_path, body)))
    process = rank_0(tmp_path)
    lines = {call.stack.user[-1].line for call in process.calls(range(process.history.size))}

    assert (result.code, result.out) == (0, "1\n"), result.err
    assert ["backward()" in (tmp_path / "job.py").read_text().splitlines()[line - 1] for line in lines] == [True]
