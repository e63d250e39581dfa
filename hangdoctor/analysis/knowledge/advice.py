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
NETWORK = (
    "check the hosts' links and GPUs (`ibstat`, `dmesg`, `nvidia-smi -q`), run nccl-tests on the same nodes, "
    "and rerun with NCCL_DEBUG=INFO"
)
