"""The rows that measure a job of two torchrun nodes with no shared folder."""

import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.common import spread
from tests.support import jobs, nodes

# The pause lets the supervisors meet, as they have long done in a real job.
BUSY = """
    for _ in range(5000):
        dist.all_reduce(torch.ones(1))
    time.sleep(5)
    dist.barrier()
    open("done", "w").close()
"""


def two_nodes(folder, body):
    own, port = Path(tempfile.mkdtemp(dir=folder)), nodes.free_port()
    script = jobs.script(own, body)
    return own, [nodes.torchrun(node, port, script) for node in range(2)]


def sigterm(folder, pairs):
    seconds = []
    for _ in range(pairs):
        own, commands = two_nodes(folder, BUSY + "    time.sleep(600) if rank else dist.barrier()")
        with nodes.started(own, "run", commands, shared=False) as both:
            jobs.until(lambda own=own: len(list(own.glob("*/done"))) == 2)
            time.sleep(5)
            started = time.monotonic()
            for _, supervisor in both:
                supervisor.terminate()
            jobs.until(lambda own=own: len(list(own.glob("*/runs/*/report.json"))) == 2)
            seconds.append(time.monotonic() - started)
            assert all("hangdoctor-digest" in jobs.finish(*node).err for node in both)
    return f"from SIGTERM to both nodes' digests and reports: {spread(seconds, ' s')}"


def ending(folder, pairs):
    seconds = {"bare": [], "ours": []}
    for name in list(seconds) * pairs:
        own, commands = two_nodes(folder, BUSY)
        wrap = {"bare": lambda _: [], "ours": lambda node: [*jobs.HANGDOCTOR, "run", "--dir", f"runs{node}"]}[name]
        quiet = {"cwd": own, "env": jobs.environment(), "stderr": subprocess.DEVNULL}
        both = [subprocess.Popen([*wrap(node), *command], **quiet) for node, command in enumerate(commands)]
        assert [process.wait() for process in both] == [0, 0]
        seconds[name].append(time.time() - (own / "done").stat().st_mtime)
    return "from the job's last line to its end: " + "; ".join(f"{k} {spread(v, ' s')}" for k, v in seconds.items())
