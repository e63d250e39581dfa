"""The advice that the checks of recordings and of logs both give. Advice that only one check gives stands there."""

import re

from hangdoctor.analysis.knowledge import gpu_memory

CAPTURE = (
    "put `hangdoctor run` before the launch command, or set TORCH_FR_BUFFER_SIZE=2000 "
    "TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1 TORCH_NCCL_DEBUG_INFO_TEMP_FILE=/shared/dir/rank_ "
    "and pass the dumps; while it hangs, run `hangdoctor attach PID`"
)
FIND_LINE = "put `hangdoctor run` before the launch command to see each rank's line"
EVEN_BATCHES = "give every rank as many batches (`drop_last=True`, `DistributedSampler`), or wrap the loop in `Join`"
OWN_GPU = (
    'call `torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))` first, put the tensors on that device, '
    "and start no more ranks on a node than it has visible GPUs"
)
PAIR_MESSAGES = "give every send one receive: check the peer's rank, and that both sides count their messages alike"
SAME_GROUPS = "make the same `new_group` calls in the same order on every rank, members or not"
SAME_MODEL = "build the model, and freeze its parameters, by settings that all ranks share, not by a rank's own data"
USE_PARAMETERS = "make every parameter take part in the loss, freeze it, or pass `find_unused_parameters=True`"
SAME_CALLS = "make the same calls in the same order on every rank"
TAKE_TURNS = "let every other rank send first, or post both directions in one `batch_isend_irecv`"
SAME_SIZES = "pad or reshape so that every rank passes the same size and dtype"
WHERE_IT_IS = "find what keeps it from the call: `hangdoctor attach PID` while it hangs, or `hangdoctor run` next time"
GPU_ERROR = "look for a GPU error there: the ranks' logs, `dmesg` for Xid lines, `nvidia-smi -q`"
FAILED_GPU = (
    "that rank's GPU failed, and not the code: restart the job without its node, and pass that node's `dmesg -T` "
    "and `nvidia-smi -q` to see whether it needs repair"
)
DRAIN_NODE = "drain {node} and restart the job without it; give its administrators the output of `nvidia-bug-report.sh`"
RESET_GPU = "have that GPU reset or {node} rebooted; if it recurs, try a newer driver before suspecting the GPU"
CHECK_NVLINK_FABRIC = "several nodes report it, so have the NVLink fabric checked, starting with the first to report"
CHECK_ADAPTER = "check that adapter, its cable and its switch port (`ibstat`, `mlxlink`), and restart without {node}"
NETWORK = (
    "check the hosts' links and GPUs (`ibstat`, `dmesg`, `nvidia-smi -q`), run nccl-tests on the same nodes, "
    "and rerun with NCCL_DEBUG=INFO"
)
HOST_MEMORY = "ask for more host memory, or use less: fewer DataLoader workers, and no copy of the data in each rank"
SHARED_MEMORY = "give the job more shared memory (`--shm-size` or `--ipc=host`), and clear /dev/shm of old files"
REHEARSE = (
    "the job wants a GPU, and torch has none here: `hangdoctor rehearse` runs it unchanged on stand-in GPUs; "
    "if this machine should have one, check `nvidia-smi` and that torch is a CUDA build"
)
ON_STAND_INS = "it ran on stand-in GPUs: if it does not fail like this on real ones, please report that"


_SIGNALS = {
    "SIGKILL": "look for the kernel's out-of-memory killer in `dmesg`, or for a limit of the scheduler",
    "SIGBUS": "look for a full /dev/shm (`--shm-size`), or for a memory-mapped file that was cut short or lost",
    "SIGTERM": "find out who sent the signal: a scheduler's pre-emption, or another tool",
    None: "look for that rank's last words in the job's output, and for the out-of-memory killer in `dmesg`",
}
_FAILED_GPU_WORDS = ("uncorrectable ECC", "ECC_UNCORRECTABLE", "fallen off the bus", "GPU is lost")
_FAILED_NVLINK = (
    "an NVLink failed, and not the code; every GPU on it can raise this, so pass the nodes' `dmesg -T` "
    "to see which GPU and node it was"
)
_LOST_PEER_GPU = "look for a rank that died before this one; if none did, pass the nodes' `dmesg -T` to check the GPUs"
_NATIVE_CRASH = "run with `PYTHONFAULTHANDLER=1` to see the line, and look at the native extension that it calls"
_BY_MESSAGE = (
    (r"DataLoader worker.*Killed|DefaultCPUAllocator|Cannot allocate memory", HOST_MEMORY),
    (r"out of shared memory|insufficient shared memory|unable to write to file </torch_", SHARED_MEMORY),
    (r"out of memory", "lower that rank's memory use: a smaller batch, shorter sequences or activation checkpointing"),
    (
        r"CUDA calloc|ALLOC_FAILED",
        "leave some of the GPU's memory free for NCCL and cuBLAS; `nvidia-smi` shows who has it",
    ),
    (
        r"No space left|quota exceeded|Not enough disk space|PytorchStreamWriter failed|unexpected pos \d",
        "free space where it writes, or write elsewhere; `df -h` and `quota` show what is full",
    ),
    (r"^StopIteration", "an iterator ran out: if it is the data, provide enough for all steps, or start it again"),
    (r"worker died or was killed", _SIGNALS[None]),
    (r"invalid device ordinal|busy or unavailable", OWN_GPU),
    (
        r"CUDA error: (?:unknown error|unspecified launch failure|the launch timed out)",
        "a failing GPU or driver gives this, as does a faulty kernel: pass that node's `dmesg -T` to look for an Xid, "
        "and if there is none, rerun with CUDA_LAUNCH_BLOCKING=1",
    ),
    (
        r"illegal memory access|device-side assert",
        "rerun with CUDA_LAUNCH_BLOCKING=1 to see the kernel's own line: a GPU's error surfaces at some later call",
    ),
)


def for_signal(signal: str | None) -> str:
    """For a rank that it killed. None stands for a death of unknown cause."""
    return _SIGNALS.get(signal, _NATIVE_CRASH)


def for_exception(type: str, message: str) -> str:
    """For a rank that died of its own exception. `type` is empty for an error that was only logged."""
    if type.endswith("BdbQuit"):
        return "remove the forgotten breakpoint, or run the job on a terminal"
    if any(words in message for words in _FAILED_GPU_WORDS):
        return FAILED_GPU
    if "peer GPU memory" in message:
        return _LOST_PEER_GPU
    if "uncorrectable NVLink" in message or "NVLINK_UNCORRECTABLE" in message:
        return _FAILED_NVLINK
    if gpu_memory.held_by_others(message):
        return (
            "free that GPU of the other processes, which `nvidia-smi` lists: another job, what is left of an earlier "
            "one, or ranks of this one that use the wrong device"
        )
    general = f"fix this {'exception' if type else 'error'}; the other ranks' errors only follow from it"
    return next((help for words, help in _BY_MESSAGE if re.search(words, f"{type}: {message}")), general)


def for_threads(group: str = "a Gloo group") -> str:
    return f"communicate from one thread, fix the order with a queue or a join, or give the helper {group} of its own"
