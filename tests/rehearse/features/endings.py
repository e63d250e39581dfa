"""Ways for a rank to end. Each runs in a child of its own, which is forked from one import of torch."""

import importlib
import inspect
import multiprocessing
import sys
import threading

import torch
import torch.distributed as dist
from torch.utils import cpp_extension


def ones(*shape):
    return torch.ones(shape, device="cuda")


def start_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def ours_graph():
    torch.cuda.CUDAGraph()


def ours_symmetric_memory():
    importlib.import_module("torch.distributed._symmetric_memory").empty(4, device="cuda")


def ours_extension():
    cpp_extension.load("fused", ["fused.cu"], build_directory=".")


def ours_data_parallel():
    torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda())(ones(8, 2))


def ours_missing_package():
    importlib.import_module("deep_ep")


def ours_package_that_a_library_wants():
    try:
        importlib.import_module("transformer_engine.pytorch")
    except ImportError:
        raise RuntimeError("install our extras") from None


def ours_installed_package():
    importlib.import_module("flash_attn").attend(ones(2))


def ours_operator():
    torch.ops.aten._fused_dropout(ones(2), 0.5)


def ours_fft_in_half_precision():
    torch.fft.rfft(ones(4).half())


def ours_storage():
    torch.cuda.FloatStorage(4)


def ours_tensor_on_the_gpu():
    torch.zeros(900 << 30, dtype=torch.uint8, device="cuda")


def ours_tensor_on_the_host():
    torch.empty(1 << 50, dtype=torch.uint8)


def ours_parameter_on_the_host():
    torch.nn.Module().weight = torch.nn.Parameter(torch.empty(1).expand(1 << 45))


def ours_attribute():
    torch.cuda.Event().a_later_method()


def ours_failure_inside():
    torch.cuda.Stream().wait_stream(None)


def ours_logged_and_exited():
    start_group()
    try:
        torch.ops.aten._masked_scale(ones(2), ones(2).byte(), 2.0)
    except RuntimeError:
        sys.exit(1)


def ours_in_a_thread():
    start_group()
    thread = threading.Thread(target=lambda: importlib.import_module("amp_C"))
    thread.start()
    thread.join()


def jobs_shapes():
    ones(2, 3) @ ones(2, 3)


def jobs_shapes_in_half_precision():
    with torch.autocast("cuda"):
        ones(2, 3) @ ones(2, 3)


def jobs_copy():
    ones(2).copy_(ones(3))


def jobs_index():
    ones(2)[5] = 1


def jobs_labels():
    torch.nn.functional.nll_loss(ones(2, 2), ones(2))


def jobs_device():
    ones(2).to("cuda:99")


def jobs_device_name():
    ones(2).to("gpu")


def jobs_argument():
    torch.zeros("two", device="cuda")


def jobs_probability():
    ones(2).bernoulli_(7)


def jobs_hook():
    weight = ones(2).requires_grad_()
    weight.register_hook(lambda gradient: {}["key"])
    weight.sum().backward()


def jobs_import():
    importlib.import_module("a_module_of_the_job")


def jobs_collective():
    start_group()
    dist.all_gather_into_tensor(ones(3), ones(2))


def jobs_optional_package():
    try:
        importlib.import_module("apex")
    except ImportError:
        print("going on without it")
    raise ValueError("the job's own")


for name, ending in list(globals().items()):
    if inspect.isfunction(ending) and name.startswith(("ours_", "jobs_")):
        child = multiprocessing.get_context("fork").Process(target=ending)
        child.start()
        child.join()
        print("ended", name, child.pid, child.exitcode, flush=True)
