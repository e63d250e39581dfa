"""NCCL's watchdog ends most hangs. Its abort is a symptom, and the report is that of the stall."""

import hangdoctor
from tests.support import jobs

# As under torchrun, the watchdog aborts the communicator first, which frees the hosts for a moment.
WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    "TORCH_FR_DUMP_TEMP_FILE": "trace_rank_",
}
LOOP = """
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        parent = os.getppid()
        while os.getppid() == parent:  # it must not outlive its rank
            time.sleep(0.5)
for step in range(10):
    x = torch.ones(8, device=device)
    if rank == 1 and step == 3:
        {accident}
    dist.all_reduce(x)
    x.sum().item()
"""


def ended(gpusim, folder, accident, timeout_s):
    """The result of a job that `run` never warns of. A post-mortem must say the same."""
    script = gpusim.script(folder, LOOP.format(accident=accident), init=f"timeout=timedelta(seconds={timeout_s})")
    result = gpusim.run(folder, jobs.ranks(2, script), "--warn-after", "1h", env=WATCHDOG)

    assert (result.code, result.report["job"]["ended"]) == (1, "exited"), result.err
    messages = [finding.message for finding in hangdoctor.analyze(result.run).findings]
    assert messages == [finding["message"] for finding in result.report["findings"]]
    return result


def test_a_stuck_rank_is_named_with_its_dataloader_worker(gpusim, tmp_path):
    result = ended(gpusim, tmp_path, "next(iter(torch.utils.data.DataLoader(Slow(), num_workers=1)))", 10)

    assert (result.first["kind"], result.first["culprits"]) == ("rank-stuck", [1]), result.err
    assert "time.sleep(0.5)" in result.lines()


def test_a_dead_gpu_stays_transport(gpusim, tmp_path):
    result = ended(gpusim, tmp_path, "torch.cuda._sleep(10**18)", 10)

    assert (result.first["kind"], result.first["culprits"]) == ("transport", []), result.err
    assert "NVML shows nothing wrong with the GPUs of ranks 0-1" in result.err


def test_an_abort_in_native_code_is_a_crash_even_in_a_stall(gpusim, tmp_path):
    result = ended(gpusim, tmp_path, "time.sleep(6), os.abort()", 600)

    assert (result.first["kind"], result.first["culprits"]) == ("rank-crashed", [1]), result.err
    assert "SIGABRT" in result.first["message"]
