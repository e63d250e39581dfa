"""A launcher for tests: `python -c "$(cat fork_ranks.py)" N script.py [ARGS]`.

It imports torch once and forks the ranks, which is several times as quick as torchrun. Like torchrun, it ends the other
ranks when one fails. It is passed as text so that its frames count as Python's own, and not as the user's.
"""

import gc
import os
import re
import runpy
import signal
import socket
import sys
import time


def main():
    size, script = int(sys.argv[1]), sys.argv[2]
    gc.disable()  # looking through torch's objects takes much of a short job's time, while it starts and as it ends
    import torch.distributed

    with open(script) as source:
        if re.search("optim|DistributedDataParallel|fsdp", source.read()):
            import torch._dynamo  # noqa: F401 (each rank would import it otherwise)
    gc.freeze()
    gc.enable()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(size))
    pids = set()
    for rank in range(size):
        pid = os.fork()
        if pid == 0:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            sys.argv = sys.argv[2:]
            sys.path[0] = os.path.dirname(os.path.abspath(script))
            return script
        pids.add(pid)
    failed = False
    while pids:
        pid, status = os.wait()
        pids.discard(pid)
        if status and not failed:
            failed = True
            time.sleep(0.1)
            for other in pids:
                os.kill(other, signal.SIGTERM)
    os._exit(int(failed))


if __name__ == "__main__":
    # Freeing a DDP model joins Gloo's threads under the GIL, which deadlocks if one still needs it to free its last
    # call. So the script's globals live on until those threads have had their turn.
    kept = runpy.run_path(main(), run_name="__main__")
    time.sleep(0.05)
