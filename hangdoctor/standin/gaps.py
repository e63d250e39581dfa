"""Tells whether the exception that ends a rank comes from a gap in the stand-ins, and then says so in the recording.

It needs no torch, since importing a GPU-only package may end a script before that has imported torch.
"""

from __future__ import annotations

import atexit
import contextlib
import dis
import importlib
import os
import re
import sys
from collections.abc import Iterator
from types import FunctionType, TracebackType
from typing import Any, NoReturn

from . import imports, unsupported
from .patches import around
from .unsupported import COLLECTIVES, PLAIN, SHRINK, TOO_BIG

ATTENTION = 'use `scaled_dot_product_attention` for the rehearsal, as with `attn_implementation="sdpa"`'
REPORT = "leave that call out of the rehearsal, and please report the gap to hangdoctor"
PACKAGES = {  # a pattern of top-level modules: the feature and the way round
    r"flash_attn\w*": ("flash-attn", ATTENTION),
    r"xformers": ("xFormers", ATTENTION),
    r"transformer_engine\w*": ("Transformer Engine", f"{PLAIN}, as with Megatron's `--transformer-impl local`"),
    r"apex|amp_C|apex_C|fused_\w+_cuda|scaled_\w*softmax_cuda": ("Apex", "use torch's own optimizers and norms"),
    r"deep_ep\w*": ("DeepEP", f"{COLLECTIVES}, such as an all-to-all dispatcher"),
    r"nvshmem\w*|pplx_kernels": ("NVSHMEM", COLLECTIVES),
    r"triton": ("Triton", f"install triton if the job only imports it, or else {PLAIN}"),
    r"pynvml|nvidia_smi": ("NVML", "switch the monitoring of GPUs off for the rehearsal"),
    r"bitsandbytes|cupy|pycuda|mamba_ssm|causal_conv1d\w*|flashinfer|deep_gemm|grouped_gemm": ("`{}`", PLAIN),
}
MESSAGES = {  # a pattern of an exception's text: the feature and the way round
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory": (TOO_BIG, SHRINK),
    r"FlashAttention\d has been toggled on": ("flash-attn", ATTENTION),
    r"Could not run '([\w:.]+)' with arguments from the '\w*(?:CPU|CUDA)' backend": ("the operator `{}`", PLAIN),
    r"\"([^\"]+)\" not implemented for '(Half|BFloat16|ComplexHalf|Float[48]\w+|UInt\d+)'": (
        "the kernel `{}` in {}",
        "use fp32 or bf16 for the rehearsal",
    ),
    r"(?:^Unsupported dtype|FFT doesn't support tensors of type:) (Half|BFloat16)": (
        "an FFT in {}",
        "cast its input to fp32 for the rehearsal",
    ),
    r"\"(\w*cpu\w*)\" not implemented for '(\w+)'": ("the kernel `{}` in {}", "cast its input for the rehearsal"),
    r"Operator (\S+_for_cpu\S*) does not have a sharding strategy": ("the operator `{}` on a DTensor", REPORT),
    r"module 'torch\._C[\w.]*' has no attribute '(_\w*(?:cuda|nccl|cudnn)\w*)'": ("`torch._C.{}`", REPORT),
    r"Tried to instantiate dummy base class (\w+)": ("torch's CUDA class `{}`", REPORT),
    r"(?s)incompatible function arguments.*<_hangdoctor_standin\.\w+\.(\w+) object": ("`{}` in torch's C++", REPORT),
    r"must be (?:a CUDA tensor|on CUDA)|Expected \S+is_cuda\(\) to be true": ("a custom CUDA kernel", PLAIN),
    r"CUDA_HOME (?:does not exist|environment variable is not set)": ("a CUDA extension", PLAIN),
    r"(lib(?:cu|nv|nccl)[\w.-]+): cannot open shared object file": ("the CUDA library `{}`", PLAIN),
    r"No such file or directory: '(nvidia-smi|nvcc)'": ("`{}`", "leave that command out of the rehearsal"),
    r"(?i)not (?:compiled|linked) with (?:support for )?CUDA|compiled without CUDA|without ATen_cuda|no NVIDIA driver"
    r"|No CUDA GPUs are available|no CUDA-capable device|CUDA driver (?:version is insufficient|initialization failed)"
    r"|not been compiled with cu|Storage device not recognized: cuda|accelerator device when none is available"
    r"|requires user mode driver|cufft_\w+: expected 0 <= device_index"
    r"|Distributed package doesn't have NCCL": ("a call that needs CUDA itself", REPORT),
}
WRONG_CALL = re.compile(r"([\w.<>]+)\(\) (?:got an unexpected keyword|got multiple values|takes |missing \d)")
# A launcher raises these for a rank, which has spoken for itself.
OF_CHILDREN = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")
# These are about the job, its files or its peers, even if our code met them.
NEVER_OURS = ("DistError", "SyntaxError", "ImportError", "FileNotFoundError")
# These hand the job's tensors, indices and devices to torch, which judges them.
WRAPPING_MODULES = ("tensors", "factories", "storages", "placement")
OF_BAD_ARGUMENTS = (RuntimeError, IndexError, ValueError, TypeError)
OLDEST_TORCH, NEWEST_TORCH = (2, 9), (2, 16)
_FOLDER = os.path.dirname(__file__) + os.sep
_reported: set[tuple[int, str]] = set()


def watch() -> None:
    @around(sys, "excepthook")
    def _(original: Any, kind: Any, error: BaseException, traceback: Any) -> None:
        examine(error)
        original(kind, error, traceback)

    atexit.register(lambda: examine(getattr(sys, "last_value", None)))  # the job may have replaced that hook
    imports.after("multiprocessing.process", _watch_children)
    imports.after("_hangdoctor_probe.recorder", _watch_probe)


def _watch_children(module: Any) -> None:
    @around(module.BaseProcess, "run")
    def _(original: Any, *args: Any) -> None:
        try:
            original(*args)
        except BaseException as error:
            examine(error)
            raise


def _watch_probe(module: Any) -> None:
    """Once a group exists, the probe knows of more endings: a thread's, and an exit from an `except` clause."""

    @around(module.Recorder, "raised")
    def _(original: Any, recorder: Any, error: BaseException, *args: Any, **fields: Any) -> None:
        if "ends" in fields:
            examine(error)
        original(recorder, error, *args, **fields)


def examine(error: BaseException | None) -> None:
    if error is None or type(error).__name__ in OF_CHILDREN or (isinstance(error, SystemExit) and not error.code):
        return
    with contextlib.suppress(Exception):  # the job's own traceback matters more
        links = list(_chain(error))
        if any(isinstance(link, unsupported.UnsupportedFeature) for link in links):
            return  # reported where it was raised
        for link in links:
            gap = gap_behind(link)
            if gap is not None:
                _report(*gap, link)
                return


def examine_again(error: BaseException) -> None:
    """For a process that outlives its failures, as pytest's does."""
    _reported.clear()
    examine(error)


def _report(feature: str, help: str, error: Exception) -> None:
    if (os.getpid(), feature) not in _reported:
        _reported.add((os.getpid(), feature))
        if "_hangdoctor_probe" not in sys.modules:
            importlib.import_module("torch")  # the probe starts with it
        unsupported.report(feature, help, error)


def refuse_torch(torch: Any, error: Exception) -> NoReturn:
    """Ends the import of a torch on which the stand-ins could not be installed."""
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    help = "rehearse with a torch from {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
    if OLDEST_TORCH <= release <= NEWEST_TORCH:
        help = "try another release or build of torch, and please report this to hangdoctor"
    unsupported.refuse(f"the GPUs of torch {torch.__version__} ({_summary(error)})", help)


def _summary(error: Exception) -> str:
    first_line = _text_of(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def _text_of(error: Exception) -> str:
    """Formatting another argument, such as a tensor, could wait for a stream."""
    return str(error) if isinstance(error, OSError) else " ".join(each for each in error.args if isinstance(each, str))


def _chain(error: BaseException) -> Iterator[Exception]:
    """The exception and those that it wraps, the first one first."""
    links: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is each for each in links):
        links.append(link)
        link = link.__cause__ or link.__context__
    return (each for each in reversed(links) if isinstance(each, Exception))


def gap_behind(error: Exception) -> tuple[str, str] | None:
    """The feature and the way round, or None if the job would have raised this on GPUs too."""
    steps = list(_steps(error.__traceback__))
    text = _text_of(error)
    for module in _modules_involved(error, steps):
        for pattern, (feature, help) in PACKAGES.items():
            if re.fullmatch(pattern, module.partition(".")[0]):
                return feature.format(module.partition(".")[0]), help
    for pattern, (feature, help) in MESSAGES.items():
        if found := re.search(pattern, text):
            return feature.format(*found.groups()), help
    if isinstance(error, MemoryError):
        return TOO_BIG, SHRINK
    if _lacks_in_ours(error, text) or _arose_in_ours(error, steps):
        return f"this use of torch ({_summary(error)})", REPORT
    return None


def _steps(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def _module_of(step: TracebackType) -> str:
    return str(step.tb_frame.f_globals.get("__name__"))


def _modules_involved(error: Exception, steps: list[TracebackType]) -> list[str]:
    """The one that could not be imported, and the last outside torch: a package may only have called the job back."""
    missing = [error.name] if isinstance(error, ImportError) and error.name else []
    return [*[_module_of(step) for step in steps if not _is_machinery(step)][-1:], *missing]


def _is_machinery(step: TracebackType) -> bool:
    """Whether the frame is Python's, torch's or hangdoctor's."""
    top = _module_of(step).partition(".")[0]
    return _is_ours(step) or top in ("torch", "_hangdoctor_probe") or top in sys.stdlib_module_names


def _is_ours(step: TracebackType) -> bool:
    return step.tb_frame.f_code.co_filename.startswith(_FOLDER)


def _lacks_in_ours(error: Exception, text: str) -> bool:
    """Whether the job asked one of our classes or functions for an attribute or a parameter that it does not have."""
    defined = [
        each
        for name, module in list(sys.modules.items())
        if name.startswith(f"{__package__}.")
        for each in vars(module).values()
        if isinstance(each, (type, FunctionType)) and each.__module__ == name
    ]
    if isinstance(error, AttributeError):
        return any(each is error.obj or each is type(error.obj) for each in defined)
    called = WRONG_CALL.match(text) if isinstance(error, TypeError) else None
    # The message holds only a name, and a plain one such as `run` is more likely the job's.
    is_distinct = called is not None and ("." in called[1] or called[1].startswith("_"))
    return is_distinct and any(re.match(rf"{each.__name__}[.(]", text) for each in defined)


def _arose_in_ours(error: Exception, steps: list[TracebackType]) -> bool:
    """Not so where our code raises what CUDA or NCCL would, or only passes the job's arguments on to torch."""
    if any(each.__name__ in NEVER_OURS for each in type(error).__mro__):
        return False
    last = next((step for step in reversed(steps) if _is_ours(step) or not _is_machinery(step)), None)
    if last is None or not _is_ours(last):
        return False
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    if instruction == "RAISE_VARARGS":
        return isinstance(error, (AssertionError, NotImplementedError))
    if instruction == "CALL_FUNCTION_EX":  # with `*args`
        return False
    return not (_module_of(last).rpartition(".")[2] in WRAPPING_MODULES and isinstance(error, OF_BAD_ARGUMENTS))
