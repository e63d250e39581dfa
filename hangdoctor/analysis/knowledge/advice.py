"""What to collect next time, and what to change."""

CAPTURE = (
    "put `hangdoctor run` before the launch command, or set TORCH_FR_BUFFER_SIZE=2000 "
    "TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1 TORCH_NCCL_DEBUG_INFO_TEMP_FILE=/shared/dir/rank_ "
    "and pass the dumps; while it hangs, run `hangdoctor attach PID`"
)
FIND_LINE = "put `hangdoctor run` before the launch command to see each rank's line"
SAME_CALLS = "make the same calls in the same order on every rank"
SEND_FIRST = "let one side receive first, or post both calls in one `batch_isend_irecv`"
SAME_SIZES = "pad or reshape so that every rank passes the same size and dtype"
WHERE_IT_IS = "find what keeps it from the call: `hangdoctor attach PID` while it hangs, or `hangdoctor run` next time"
GPU_ERROR = "look for a GPU error there: the ranks' logs, `dmesg` for Xid lines, `nvidia-smi -q`"
NETWORK = (
    "check the hosts' links and GPUs (`ibstat`, `dmesg`, `nvidia-smi -q`), run nccl-tests on the same nodes, "
    "and rerun with NCCL_DEBUG=INFO"
)


_SIGNALS = {
    "SIGKILL": "look for the kernel's out-of-memory killer in `dmesg`, or for a limit of the scheduler",
    "SIGTERM": "find out who sent the signal: a scheduler's pre-emption, or another tool",
    None: "look for that rank's last words in the job's output, and for the out-of-memory killer in `dmesg`",
}
_NATIVE_CRASH = "run with `PYTHONFAULTHANDLER=1` to see the line, and look at the native extension that it calls"


def for_signal(signal: str | None) -> str:
    """For a rank that it killed. None stands for a death of unknown cause."""
    return _SIGNALS.get(signal, _NATIVE_CRASH)


def for_exception(type: str, message: str) -> str:
    """For a rank that died of its own exception."""
    if type.endswith("BdbQuit"):
        return "remove the forgotten breakpoint, or run the job on a terminal"
    return "fix this exception; the other ranks' errors only follow from it"
