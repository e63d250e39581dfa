"""The shortcuts for lines that repeat give the same events as reading every line in full."""

import random
import re

import pytest

from hangdoctor.sources.limits import FRAMES
from hangdoctor.sources.text import block_reader, patterns
from hangdoctor.sources.text.console import read_text
from hangdoctor.sources.text.kernel import KernelLog
from hangdoctor.sources.text.line_reader import LineReader
from tests.unit.foreign import damage, logs, nodes

HEADER, FRAME, SOURCE, *_, ERROR = TRACEBACK = logs.traceback(None, "OSError: no shard 17", top="load")
# Each of these means something to a parser other than that of tracebacks, or changes how a traceback is read.
INTRUDERS = [
    "    raise RuntimeError('Connection closed by peer [10.1.0.4]:4410')",
    "    log('WorkNCCL(SeqNum=1 Watchdog caught collective')",
    "    x.cu:12: kernel: Assertion `index < 5` failed.",
    "    world_size = 8",
    "    40%|####      | 4/10",
    "    raise Stop(7)",
    "    ValueError: indented",
    "        src: 3",
    '  File "/work/fit.py", line 30 in fit',
    '  File "/work/fi',
    "  rank      : 3 (local_rank: 1)",
    "  traceback : Traceback (most recent call last):",
    "  During handling of the above exception, another exception occurred:",
    "  7 ranks have launched up to operation 90",
    "Stop: 7",
    "Error: no such file",
    "Last error:",
    "Exception in thread Thread-3:",
    "Root Cause (first observed failure):",
    "Stack trace of the failed collective:",
    "#0 fit from /work/fit.py:44",
    "=== rank 3 ===",
    "deadlock (proven): ranks 0-1 wait for each other",
    "more: hangdoctor explain wait-cycle",
    "hangdoctor: recording in runs/1",
    "Setting OMP_NUM_THREADS environment variable",
    "Saving checkpoint to step-7",
    "Training complete",
    "step 9 loss 0.25",
    "loaded 12 files",
    "Killed",
    "│ /work/fit.py:30 in fit │",
    "",
]
WHOLE = [
    *logs.stories(1).values(),
    logs.ras_text([1]),
    logs.py_spy(901, *logs.in_call("barrier")),
    logs.faulthandler(("/work/fit.py", "fit")),
    nodes.query(volatile=1),
    nodes.dmesg(nodes.xid(79)),
]
PREFIXES = [
    "",
    "[rank{}]: ",
    "[rank{}]:",
    "{}: ",
    "gpu-{}: ",
    "2025-03-12 03:10:0{} ",
    "0: 2025-03-12T03:10:0{}Z [rank1]: ",
]


@pytest.fixture
def assert_same(monkeypatch):
    def check(data):
        chunks = [data[start : start + 20_000] for start in range(0, len(data), 20_000)]
        fast = read_text("job.log", chunks).log_events
        with monkeypatch.context() as patch:
            patch.setattr(block_reader, "is_plain", lambda body: False)
            patch.setattr(KernelLog, "passes_over", lambda self, texts: False)
            patch.setattr(patterns, "_LONGEST_REMEMBERED", -1)
            assert fast == read_text("job.log", chunks).log_events

    return check


def test_a_traceback_that_repeats_with_other_numbers_is_read_in_one_step(monkeypatch):
    taken = []
    monkeypatch.setattr(LineReader, "feed_frames", lambda self, first, last, *rest: taken.append(rest))
    log = [logs.traceback(rank, f"OSError: no shard {rank + 10}", line=30 + rank) for rank in range(4)]
    read_text("job.log", [logs.text(log).encode()])
    assert [(prefix.rank, inside.frames[-1].line) for prefix, inside in taken] == [(1, 31), (2, 32), (3, 33)]


@pytest.mark.parametrize("intruder", INTRUDERS)
def test_a_line_at_any_place_in_a_traceback(intruder, assert_same):
    places = range(len(TRACEBACK) + 1)
    assert_same(logs.text([[TRACEBACK[:place], intruder, TRACEBACK[place:]] for place in places] * 2).encode())


def test_more_frames_than_are_kept(assert_same):
    deep = [HEADER, [[f'  File "/work/fit.py", line {100 + n}, in f', SOURCE] for n in range(FRAMES - 20)]]
    assert_same(logs.text([deep, deep, ERROR, ERROR] * 3).encode())


@pytest.mark.parametrize("harm", ["no indentation", "interleaved", "run together", "hard wrapped", "docker json", "cr"])
def test_damaged_logs(harm, assert_same):
    assert_same(damage.HARMLESS[harm](logs.text([WHOLE, WHOLE]), random.Random(0)))


@pytest.mark.parametrize("seed", range(30))
def test_a_jumble_of_everything(seed, assert_same):
    draw = random.Random(seed)
    pieces = [*[TRACEBACK] * 12, *draw.sample(INTRUDERS, 8), *draw.sample(WHOLE, 2), HEADER, FRAME, SOURCE]
    prefixes, lines = draw.sample(PREFIXES, 2), []
    for piece in draw.choices(pieces, k=80):
        prefix, writer = draw.choice(prefixes), draw.randrange(3)
        for line in logs.text(piece).splitlines():
            writer = draw.randrange(3) if draw.random() < 0.05 else writer
            lines.append(prefix.format(writer) + re.sub(r"\d$", str(draw.randrange(10)), line))
    assert_same(logs.text(lines).encode())
