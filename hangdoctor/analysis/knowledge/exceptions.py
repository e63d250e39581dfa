"""Whose fault an exception is: that of the rank which raised it, or that of whatever the rank was waiting for."""

from __future__ import annotations

import re
from enum import Enum, auto

from hangdoctor.analysis.knowledge import stack_patterns
from hangdoctor.model.facts import Raised
from hangdoctor.model.stacks import Stack


class Origin(Enum):
    OWN = auto()
    OWN_CONNECTION = auto()  # its own code lost a connection, such as to a data server, or else to a rank that died
    COMMUNICATION = auto()  # a timeout, a lost peer or an abort in torch.distributed
    SIGNAL = auto()  # it was asked to end
    UNCLEAR = auto()  # ranks that are out of step raise this too, which only a record of their calls can rule out


_OF_A_CHILD = ("ChildFailedError", "ProcessExitedException", "CalledProcessError")
_SIGNAL_TYPES = re.compile(r"KeyboardInterrupt|SystemExit|SignalException")
_COMMUNICATION_TYPES = re.compile(r"Dist(Backend|Network|Store)Error|BrokenPipeError")
_COMMUNICATION = re.compile(
    r"gloo/|Timed out waiting|Broken pipe|NCCL communicator was aborted|NCCL error|Socket Timeout|wait timeout after"
    r"|Application timeout caused pair closure|Operation timed out|Detected mismatch between|monitoredBarrier"
)
_UNCLEAR_TYPES = re.compile(
    r"ChildFailedError|Process(Raised|Exited)Exception|Dist[A-Z]\w*Error|Rendezvous\w*Error"
    r"|Ray\w*Error|Actor\w*Error|WorkerCrashedError|CheckpointException"
)
_UNCLEAR = re.compile(
    r"\bNCCL\b|\bnccl[A-Z]|\b[Gg]loo\b|TCPStore|signal: (?:Terminated|Hangup|Interrupt)|^Aborted|got signal"
    r"|Detected mismatch|DDP expects|finished reduction"
)
_OF_ITS_GPU = re.compile(r"out of memory|CUDA error: |unhandled cuda error")
_NO_GPU = re.compile(
    # A CPU build of torch
    r"not compiled with CUDA|compiled without CUDA|requires CUDA support|have NCCL built in|without ATen_cuda"
    r"|has no attribute '(?:_cuda_|_nccl_|ProcessGroupNCCL)|instantiate dummy base class|NVTX functions not installed"
    r"|accelerator device when none is available|accelerator support(?:: None| is found)|no accelerator device is"
    # A CUDA build
    r"|Found no NVIDIA driver|No CUDA GPUs are available|driver version is insufficient|no GPUs found"
    r"|accelerators available: 0|on a CUDA device but torch\.cuda\.is_available"
    # Lightning and transformers
    r"|CUDAAccelerator` can not run|No supported gpu backend|support bf16/gpu"
)
_CLOSED = re.compile(r"Connection (closed|reset) by")
_LOST_CONTACT = re.compile(r"EOFError|Connection|[Tt]imed out|already in use")


def origin(
    type: str, message: str, stack: Stack | None, *, cause: str | None = None, code: str | None = None
) -> Origin:
    """`cause` is the first exception of its chain, and `code` the line that raised it.

    `type` is the bare name of the class in a recording, and may have its module before it in a log.
    """
    whole = f"{type} {message} {cause or ''}"
    if "peer GPU" in message:  # the memory of a rank that has died is gone from NVLink
        return Origin.COMMUNICATION
    if "more than 1EB" in message:  # an object collective has read another call's data as a size
        return Origin.UNCLEAR
    if _OF_ITS_GPU.search(message):
        return Origin.OWN
    if _SIGNAL_TYPES.search(type):
        return Origin.SIGNAL
    if _COMMUNICATION_TYPES.search(type) or _COMMUNICATION.search(whole):
        return Origin.COMMUNICATION
    in_own_code = _is_from_own_code(stack)
    # torch's C++ raises a RuntimeError, straight into the user's frame.
    if _CLOSED.search(whole) and ("RuntimeError" in whole or not in_own_code):
        return Origin.COMMUNICATION
    from_backend = type == "RuntimeError" and (".wait(" in (code or "") or message.startswith(("[/", "[../")))
    if from_backend or _UNCLEAR_TYPES.search(type) or _UNCLEAR.search(message):
        return Origin.UNCLEAR
    if _LOST_CONTACT.search(f"{type} {message}"):
        return Origin.OWN_CONNECTION if in_own_code else Origin.UNCLEAR
    in_object_call = (stack_patterns.call_in(stack) or "").endswith(("_object", "_object_list"))
    return Origin.UNCLEAR if in_object_call else Origin.OWN


def is_of_a_child(type: str) -> bool:
    """Whether it says no more than that a child process has failed."""
    return type.endswith(_OF_A_CHILD)


def is_passed_on(type: str) -> bool:
    """Whether a launcher raises it for a worker's end, or for a signal that it got."""
    return is_of_a_child(type) or type.endswith("SignalException")


def is_of_its_gpu(message: str) -> bool:
    return bool(_OF_ITS_GPU.search(message))


def wants_a_gpu(error: Raised) -> bool:
    """Whether it says that this machine, or this build of torch, has no GPU at all."""
    return bool(_NO_GPU.search(f"{error.message} {error.cause or ''}"))


def _is_from_own_code(stack: Stack | None) -> bool:
    """Whether it is known to come from neither torch.distributed nor multiprocessing, which link the processes."""
    files = [frame.file for frame in stack.frames[:4]] if stack else []
    return bool(files) and not any("multiprocessing/" in file or "torch/distributed/" in file for file in files)


def of_recorded(error: Raised) -> Origin:
    return origin(error.type, error.message, error.stack, cause=error.cause)


def is_of_communication(error: Raised) -> bool:
    return of_recorded(error) is Origin.COMMUNICATION
