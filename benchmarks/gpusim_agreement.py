"""Does a rehearsal hang exactly where torch's real NCCL backend does on gpusim, and does it then say why?

Generates programs of two ranks with streams, events, waits and host stops, whose lines are then shuffled a little. Each
runs bare on gpusim, and under `rehearse`. It needs a CUDA build.
usage: python -m benchmarks.gpusim_agreement [PROGRAMS]
"""

import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpusim import build
from tests.support import jobs
from tests.support.simulated import STARTED

HUNG_AFTER_S = 6
AT_ONCE = 3
SET_UP = """
groups = [dist.new_group() for _ in range(3)]
main, side, event, works = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Event(), {}
x = [torch.ones(4, device=device) for _ in range(8)]
for group in groups:
    dist.all_reduce(x[0], group=group)
    for sender in (0, 1):
        dist.send(x[0], 1 - rank, group) if rank == sender else dist.recv(x[0], 1 - rank, group)
torch.cuda.synchronize()
open(f"ready{rank}", "w")
"""
BETWEEN_CALLS = (
    "x[7].sum().item()",
    "x[7].cpu()",
    "x[7].mul(2)",
    "torch.ones(1).to(device)",
    "torch.cuda.synchronize()",
    "side.synchronize()",
    "event.record()",
    "event.wait()",
    "event.synchronize()",
    "main.wait_stream(side)",
    "side.wait_stream(main)",
)


def lines_of(rank, calls, choose):
    """The rank's part of those calls, in an order that may differ from the other rank's."""
    order = list(enumerate(calls))
    place = choose.randrange(len(order) - 1)
    if rank == 1:
        order[place : place + 2] = order[place + 1], order[place]
    lines, unwaited = [], []
    for number, (group, sender) in order:
        on = f"x[{number}], group=groups[{group}]"
        message = f"isend({on}, dst={1 - rank})" if sender == rank else f"irecv({on}, src={1 - rank})"
        lines.append(f"works[{number}] = dist.{f'all_reduce({on}, async_op=True)' if sender is None else message}")
        unwaited.append(number)
        while unwaited and choose.random() < 0.7:
            lines.append(f"works[{unwaited.pop()}].wait()")
        lines += choose.sample(BETWEEN_CALLS, choose.randrange(3))
    lines += [f"works[{number}].wait()" for number in unwaited]
    return [f"with torch.cuda.stream(side): {line}" if choose.random() < 0.4 else line for line in lines]


def program(seed):
    choose = random.Random(seed)
    calls = [(choose.randrange(3), choose.choice((None, None, None, None, 0, 1))) for _ in range(choose.randint(2, 5))]
    text = STARTED.format(options=choose.choice(("", ", device_id=device"))) + SET_UP
    for rank in (0, 1):
        text += f"if rank == {rank}:\n" + "".join(f"    {line}\n" for line in lines_of(rank, calls, choose))
    return text + "torch.cuda.synchronize()\ndist.destroy_process_group()\n"


def on_gpusim(folder, script):
    environment = jobs.environment(**build.variables())
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(jobs.ranks(2, script), cwd=folder, env=environment, **quiet)
    try:
        jobs.until(lambda: process.poll() is not None or len(list(folder.glob("ready*"))) == 2)
        return "crashes" if process.wait(HUNG_AFTER_S) else "passes"
    except subprocess.TimeoutExpired:
        return "hangs"
    finally:
        jobs.end(process)


def compare(seed):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script = jobs.script(folder, program(seed), started=False)
        real = on_gpusim(folder, script)
        options = ("--ranks", "2", "--confirm", "0", "--timeout", "20")
        result = jobs.finish(folder, jobs.start(folder, "rehearse", [str(script)], *options))
    rehearsed = {"deadlock": "hangs", "exited": "passes"}.get(result.report["job"]["ended"], "hangs unproven")
    rehearsed = "crashes" if result.report["job"]["exit_code"] else rehearsed
    said_always = any("hangs always" in detail for each in result.report["findings"] for detail in each["details"])
    if rehearsed != real or (real == "passes" and said_always) or (real == "hangs" and not result.report["findings"]):
        print(f"seed {seed}: on gpusim it {real}, and rehearsed it {rehearsed}:\n{result.err}", flush=True)
        return "disagree"
    return "at risk" if real == "passes" and result.report["findings"] else real


def main(count):
    with ThreadPoolExecutor(AT_ONCE) as pool:
        totals = Counter(pool.map(compare, range(count)))
    passing = f"{totals['passes'] + totals['at risk']} pass ({totals['at risk']} with a prediction)"
    print(f"{count} programs: {passing}, {totals['hangs']} hang, {totals['disagree']} disagree")
    return bool(totals["disagree"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100))
