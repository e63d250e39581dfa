"""Feeds mutated evidence to `analyze` and the reports, and stops at nothing but the clock.

    python -m benchmarks.fuzz_readers [--seconds 300] [--seed 0] [--keep DIR] [READER...]

A failure is a traceback, more than 10 s of CPU for one input, or a peak above 500 MB. Its input is kept.
"""

import argparse
import copy
import gzip
import json
import pickle
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from hangdoctor import api
from hangdoctor.errors import EvidenceError
from hangdoctor.sources.text.console import PATTERNS
from tests.unit.foreign import damage, dumps, logs, messages

CPU_S, PEAK_MB = 10, 500
NUMBERS = [
    b"0",
    b"1",
    b"2",
    b"-1",
    b"007",
    b"999999",
    b"4294967296",
    b"9" * 19,
    b"9" * 5000,
    "٣".encode(),
    "²".encode(),
    b"",
]
VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**62,
    2**70,
    1e400,
    "",
    "0",
    "[]",
    "[1, 1]",
    "\ud800",
    [],
    [[]],
    [[-1, 2**40]],
    {},
]
WORDS = [pattern.cue.encode() for pattern in PATTERNS] + [
    b"[rank1]: ",
    b"\r",
    b"\n",
    b"\x1b[",
    b"\0",
    b"Traceback (most recent call last):\n",
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4, 12))):
        at, length = rng.randrange(len(data) + 1), rng.choice((1, 2, 8, 60, 400))
        choice = rng.randrange(7)
        if choice == 0:
            del data[at : at + length]
        elif choice == 1:
            data[at:at] = data[at : at + length] * rng.choice((1, 2, 20, 300))
        elif choice == 2:
            data[at : at + 1] = rng.randbytes(rng.choice((1, 1, 4)))
        elif choice == 3:
            data[at:at] = rng.choice(WORDS)
        elif choice == 4 and (lines := data.split(b"\n")):
            lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
            data = bytearray(b"\n".join(lines))
        elif number := re.compile(rb"\d+").search(bytes(data), at):
            data[number.start() : number.end()] = rng.choice(NUMBERS)
    return bytes(data[: 1 << 20])


def reshaped(value, rng):
    """A copy with one part dropped, or replaced by a value of another type or size."""
    top = [copy.deepcopy(value)]
    holder, key = top, 0
    while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.9:
        holder, key = (
            holder[key],
            rng.choice(list(holder[key]) if isinstance(holder[key], dict) else range(len(holder[key]))),
        )
    if holder is not top and rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(VALUES)
    return top[0]


def _text(seeds):
    def make(rng):
        text = logs.text([rng.choice(seeds) for _ in range(rng.choice((1, 1, 2, 3)))])
        spoil = rng.choice([*damage.LOSSY.values(), *list(damage.HARMLESS.values())[:20]])
        return {
            "rank1.log": mutated(
                spoil(text, rng) if rng.random() < 0.4 and text.count("\n") > 2 else text.encode(), rng
            )
        }

    return make


def _documents(rng):
    frame = {"name": "recv", "filename": logs.C10D, "line": 3, "locals": [{"name": "src", "arg": True, "repr": "1"}]}
    thread = {"pid": 9, "thread_name": "MainThread", "active": False, "owns_gil": False, "frames": [frame]}
    process = {"pid": 9, "world_size": 2, "job": "a:1", "state": "", "uses_gpu": False, "changed": False, "woke": False}
    processes = [process | {"rank": rank, "unreadable": None, "threads": [thread]} for rank in (0, 1)]
    attached = {"hangdoctor_attach": 1, "host": "a", "watched_s": 5, "processes": processes}
    ras = json.loads(logs.ras_json([{0: 5, 1: 5, 2: rng.choice((4, None))}, {1: 3, 2: 2}]))
    seed = rng.choice([[thread], attached, ras, ras])
    made = [json.dumps(reshaped(seed, rng), indent=1).encode() for _ in range(2)]
    return {"a.json": made[0], "b.json": mutated(made[1], rng) if rng.random() < 0.3 else made[1]}


def _dumps(rng):
    groups = {"0": range(3), "1": [0, 2]}
    ops = [
        ("all_reduce", "0"),
        ("broadcast", "0"),
        ("send 0->1", "0"),
        ("recv 1<-0", "0"),
        ("coalesced", "0"),
        ("all_gather", "1"),
    ]
    options = {
        "backend": rng.choice(("nccl", "gloo", "nccl2")),
        "start": rng.choice((0, 50)),
        "version": rng.choice(("2.1", "2.10")),
    }
    files = {}
    for rank in range(3):
        calls = [
            dumps.call(*rng.choice(ops[: 5 if rank == 1 else 6]), done=number < 2) for number in range(rng.randrange(6))
        ]
        content = dumps.dump(rank, calls, groups, active_only=rng.random() < 0.3, **options)
        content = reshaped(content, rng) if rng.random() < 0.4 else content
        data = pickle.dumps(content, rng.choice((2, 4))) if rng.random() < 0.6 else json.dumps(content).encode()
        files[f"trace_{rank}"] = mutated(data, rng) if rng.random() < 0.25 else data
    return files


def _archives(rng):
    data = logs.text(logs.stories(1)["raises"]).encode()
    packers = [
        lambda data, pack=pack: pack(data.decode("latin-1"), rng) for pack in list(damage.HARMLESS.values())[20:]
    ]
    nesting = [
        gzip.compress,
        lambda data: damage.tar({"d/" + "n" * rng.choice((3, 150)): data, "e": b"x"}),
        lambda data: damage.zipped({"z": data}),
    ]
    data = rng.choice(packers)(data)
    for _ in range(rng.randrange(3)):
        data = rng.choice(nesting)(mutated(data, rng) if rng.random() < 0.5 else data)
    return {"packed": mutated(data, rng) if rng.random() < 0.7 else data}


READERS = {
    "console": _text([*logs.stories(1).values(), *(lines for lines, _, _ in messages.FAULTS.values())]),
    "nccl": _text(
        [
            logs.stories(2)["traced"],
            messages.SPLITS,
            messages.exchange("Send", "Send"),
            messages.exchange("Send", "Recv", 6),
        ]
    ),
    "stacks": _text(
        [
            ["== rank 1 ==", *logs.py_spy(5, *logs.in_call("recv"))],
            logs.py_spy(6),
            logs.faulthandler((logs.C10D, "barrier")),
        ]
    ),
    "ras": _text([logs.ras_text([2, 5]), logs.ras_text([1]), messages.RAS_DEAD]),
    "documents": _documents,
    "dumps": _dumps,
    "archives": _archives,
}


def _too_slow(*_):
    raise SystemError(f"more than {CPU_S} s of CPU")


def attempt(files):
    """What went wrong, if anything did."""
    signal.setitimer(signal.ITIMER_PROF, CPU_S)
    try:
        diagnosis = logs.analyze_files(files)
        for format in ("text", "json"):
            api.render(diagnosis, format).encode()
    except EvidenceError:
        pass
    except Exception:
        return traceback.format_exc()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def peak_mb():
    return max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) // 1024


def fuzz(reader, seconds, seed, keep):
    rng, deadline, inputs, failures = random.Random(seed), time.monotonic() + seconds, 0, set()
    while time.monotonic() < deadline:
        files, before = READERS[reader](rng), peak_mb()
        inputs += 1
        failure = attempt(files) or (f"a peak of {peak_mb()} MB\n" if peak_mb() > max(before, PEAK_MB) else None)
        place = failure and tuple(re.findall(r'File ".*", line \d+', failure)[-1:])
        if failure and place not in failures:
            failures.add(place)
            folder = keep / f"{reader}-{seed}-{inputs}"
            folder.mkdir(parents=True, exist_ok=True)
            for name, data in files.items():
                (folder / name).write_bytes(data)
            print(folder, failure[-900:], sep="\n", flush=True)
    print(f"{reader}: {inputs} inputs in {seconds:g} s, {len(failures)} failures, peak {peak_mb()} MB", flush=True)
    return len(failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("readers", nargs="*", metavar="READER", help=", ".join(READERS))
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path(tempfile.gettempdir(), "hangdoctor-fuzz"))
    options = parser.parse_args()
    signal.signal(signal.SIGPROF, _too_slow)
    failures = [fuzz(reader, options.seconds, options.seed, options.keep) for reader in options.readers or READERS]
    sys.exit(any(failures))


if __name__ == "__main__":
    main()
