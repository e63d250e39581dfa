"""What the stand-ins lack is named with its way round, and the job's own errors stay the job's."""

import os
import sys
from pathlib import Path

import pytest

from hangdoctor.model import facts
from hangdoctor.rundir import Run
from hangdoctor.sources.recording import reader
from tests.support import jobs

ENDINGS = Path(__file__).with_name("features") / "endings.py"
TOO_BIG = "a model that does not fit in this machine's memory"
FEATURES = {
    "ours_graph": "CUDA graphs",
    "ours_symmetric_memory": "symmetric memory and NVSHMEM",
    "ours_extension": "the CUDA extension `fused`",
    "ours_data_parallel": "`nn.DataParallel`",
    "ours_missing_package": "DeepEP",
    "ours_package_that_a_library_wants": "Transformer Engine",
    "ours_installed_package": "flash-attn",
    "ours_operator": "the operator `aten::_fused_dropout`",
    "ours_fft_in_half_precision": "an FFT in Half",
    "ours_storage": "a call that needs CUDA itself",
    "ours_tensor_on_the_gpu": TOO_BIG,
    "ours_tensor_on_the_host": TOO_BIG,
    "ours_parameter_on_the_host": TOO_BIG,
    "ours_attribute": "this use of torch (AttributeError: 'CudaEvent' object has no attribute 'a_later_method')",
    "ours_failure_inside": "this use of torch (AttributeError: 'NoneType' object has no attribute 'queue')",
    "ours_logged_and_exited": "the operator `aten::_masked_scale`",
    "ours_in_a_thread": "Apex",
}


def rehearse(folder, command, **more):
    return jobs.finish(folder, jobs.start(folder, "rehearse", command, **more))


def limits(result):
    assert (result.code, result.report["findings"]) == (3, []), result.err
    return [{**gap["unsupported"], "help": gap["help"]} for gap in result.report["gaps"] if gap["unsupported"]]


def test_each_gap_is_named_at_the_jobs_line_and_no_error_of_the_job_is(tmp_path):
    (tmp_path / "flash_attn.py").write_text("def attend(tensor):\n    raise RuntimeError('invalid device function')\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = rehearse(tmp_path, [sys.executable, str(ENDINGS)], env=jobs.environment(PYTHONPATH=path))
    ended = [line.split()[1:] for line in result.out.splitlines() if line.startswith("ended ")]
    assert len(ended) == 30 and [name for name, _, code in ended if code != "1"] == ["ours_in_a_thread"], result.err

    recorded = [fact for evidence in reader.read(Run(result.run)) for fact in evidence.facts]
    name_of_pid = {int(pid): name for name, pid, _ in ended}
    names = {fact.process: name_of_pid.get(fact.pid) for fact in recorded if isinstance(fact, facts.Started)}
    refusals = [fact for fact in recorded if isinstance(fact, facts.FeatureRefused)]
    named = sorted((names[fact.process], fact.feature) for fact in refusals)
    assert named == sorted(FEATURES.items()), result.err
    assert all(fact.help and str(ENDINGS) in [frame.file for frame in fact.stack.frames] for fact in refusals)


def test_a_package_that_ends_the_script_before_it_imports_torch_is_no_crash(tmp_path):
    (tmp_path / "job.py").write_text("import os\nimport flash_attn_2_cuda\nimport torch\n")
    [limit] = limits(rehearse(tmp_path, [sys.executable, "job.py"]))
    assert (limit["feature"], limit["line"]) == ("flash-attn", 2) and "scaled_dot_product_attention" in limit["help"]


def test_a_gap_under_spawn_is_no_crash_though_a_peer_waits(tmp_path):
    body = """
        def main(rank):
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            values = torch.ones(2, device="cuda")
            if rank == 1:
                torch.ops.aten._fused_dropout(values, 0.5)
            dist.all_reduce(values)

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """
    [limit] = limits(rehearse(tmp_path, [sys.executable, str(jobs.script(tmp_path, body, started=False))]))
    assert limit["feature"] == "the operator `aten::_fused_dropout`"


def test_a_torch_on_which_the_stand_ins_cannot_be_installed_is_named(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys\n"
        "def alter(event, details):\n"
        "    if event == 'exec' and getattr(details[0], 'co_filename', '').endswith('standin/devices.py'):\n"
        "        sys.modules['torch'].__version__ = '3.0.0'\n"
        "        del sys.modules['torch'].cuda.nvtx\n"
        "sys.addaudithook(alter)\n"
        "import torch\n"
    )
    [limit] = limits(rehearse(tmp_path, [sys.executable, "job.py"]))
    assert limit["feature"].startswith("the GPUs of torch 3.0.0 (AttributeError") and "2.9 to 2.16" in limit["help"]


@pytest.mark.usefixtures("gpusim")  # only for its CUDA build, which brings Triton
def test_a_triton_kernel_may_be_defined_and_is_refused_at_its_launch(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, triton, triton.language as tl\n"
        "@triton.jit\n"
        "def fill(pointer):\n"
        "    tl.store(pointer, 1.0)\n"
        "fill[(1,)](torch.zeros(1, device='cuda'))\n"
    )
    [limit] = limits(rehearse(tmp_path, [sys.executable, "job.py"]))
    assert (limit["feature"], limit["line"]) == ("a Triton kernel", 5)
