"""Random programs in which one rank deviates at one line, run under this Python's own line events."""

import contextlib
import functools
import itertools
import random
import sys
from types import SimpleNamespace

import numpy as np

from hangdoctor.analysis.divergence.traced_cause import TracedPaths
from hangdoctor.analysis.matching.history import History
from hangdoctor.model.evidence import CALL, Site, Track
from hangdoctor.model.ops import Signature
from hangdoctor.model.stacks import Frame, Stack
from hangdoctor.model.traces import PointKind, TracePoint
from hangdoctor.probe import branch_lines

FILE = "/job/train.py"


def indented(lines):
    return ["    " + line for line in lines]


class Program:
    """Ranks differ harmlessly all over it, and in the number of their calls at the lines marked `# cause`."""

    def __init__(self, seed):
        self.draw, self.names, self.functions = random.Random(seed), itertools.count(), []
        body = self.block(0, in_loop=True, planted=True)
        main = ["def main():", "    for step in range(4):", *indented(indented(body)), "    call('barrier')"]
        self.text = "\n".join([*self.functions, *main]) + "\n"

    def block(self, depth, in_loop, planted):
        count = self.draw.randint(2, 3)
        at = self.draw.randrange(count) if planted else None
        lines = [line for n in range(count) for line in self.statement(depth + 1, in_loop, n == at)]
        return [*lines, self.call()]

    def call(self):
        return f"call({self.draw.choice('aab')!r})"

    def statement(self, depth, in_loop, planted):
        if depth > 3 or self.draw.random() < 0.4:
            return self.fault(in_loop) if planted else self.harmless(in_loop)
        shape, name = (
            self.draw.choice(["for", "while", "endless", "with", "finally", "if", "def"]),
            f"n{next(self.names)}",
        )
        is_loop = shape in ("for", "while", "endless")
        body = indented(self.block(depth, is_loop or (in_loop and shape != "def"), planted))
        if shape == "def":
            self.functions += [f"def {name}(step):", *body]
        return {
            "for": [f"for {name} in range(2):", *body],
            "while": [f"{name} = 0", f"while {name} < 2:", f"    {name} += 1", *body],
            "endless": [
                f"{name} = 0",
                "while True:",
                f"    {name} += 1",
                f"    if {name} > 2:",
                "        break",
                *body,
            ],
            "with": ["with context():", *body],
            "finally": ["try:", *body, "finally:", "    work()"],
            "if": ["if step % 2:", *body, "else:", "    work()"],
            "def": [f"{name}(step)"],
        }[shape]

    def harmless(self, in_loop):
        return self.draw.choice(
            [
                [self.call()],
                ["if rank == 0:", "    work()"],
                ["for _ in range(rank + 1):", "    work()"],
                ["if (rank and", "        step):", "    call('a')", "else:", "    call('a')"],
                ["try:", "    work(fails=rank)", "except ValueError:", "    work()"],
                ["if step > 99:", "    break" if in_loop else "    return"],
            ]
        )

    def fault(self, in_loop):
        jump = self.draw.choice(["continue", "break", "return"] if in_loop else ["return"])
        return self.draw.choice(
            [
                ["if odd():", f"    {jump}  # cause"],
                ["if odd():", "    work()", f"    {jump}  # cause"],
                [f"if odd(): {jump}  # cause"],
                ["if odd():  # cause", f"    {self.call()}"],
                ["if not odd():  # cause", f"    {self.call()}"],
                ["for _ in range(2 - odd()):  # cause", f"    {self.call()}"],
                ["try:", "    work(fails=odd())", f"    {self.call()}", "except ValueError:  # cause", "    work()"],
                [
                    "try:",
                    "    if odd():",
                    "        raise KeyError",
                    "    call('a')",
                    "except KeyError:  # cause",
                    "    pass",
                ],
            ]
        )


def run(text, rank, odd_at):
    """Each call's op, its stack, and the points before it."""
    calls, points, asked, lines_of = [], [], itertools.count(1), functools.cache(branch_lines.of)

    def on_event(frame, event, _):
        code = frame.f_code
        if code.co_filename != FILE or not lines_of(code):
            return None
        if event in ("call", "return"):
            kind = PointKind.ENTER if event == "call" else PointKind.LEAVE
            points.append(TracePoint(FILE, code.co_name, code.co_firstlineno, kind))
        elif event == "line" and frame.f_lineno in lines_of(code):
            points.append(TracePoint(FILE, code.co_name, frame.f_lineno))
        return on_event

    def call(op):
        frames, frame = [], sys._getframe(1)
        while frame.f_code.co_filename == FILE:
            frames.append(Frame(FILE, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        calls.append((op, Stack(tuple(frames)), tuple(points)))
        points.clear()

    def work(fails=False):
        if fails:
            raise ValueError

    names = {"rank": rank, "call": call, "work": work, "context": contextlib.nullcontext}
    names["odd"] = lambda: next(asked) == odd_at
    exec(compile(text, FILE, "exec"), names)
    before = sys.gettrace()
    sys.settrace(on_event)
    try:
        names["main"]()
    finally:
        sys.settrace(before)
    call("exit")
    return calls


def window(rank, calls):
    """Of a rank that stands in the last of these calls."""
    made = {2 * n + 2: SimpleNamespace(id=2 * n + 2, site=Site(Signature(op, 0), stack), stack=stack, thread=0)
            for n, (op, stack, _) in enumerate(calls)}  # fmt: skip
    history, rows = History(), [(call, row, 0, 0, 0, 0) for row, call in enumerate(made)]
    history.extend(Track("", tuple(each.site for each in made.values()), np.array(rows, CALL)))
    traces, last = SimpleNamespace(untraced=[]), made[2 * len(calls)]
    process = SimpleNamespace(history=history, traces=traces, thread_names={}, call=made.get, world_memberships=[])
    position = SimpleNamespace(process=process, rank=rank, call=last, stack=last.stack)
    points = [(2 * n + 1, each[2]) for n, each in enumerate(calls)]
    return SimpleNamespace(position=position, start=0, rows=np.arange(len(calls) - 1), traces=points)


def marked_line(seed):
    """Empty if nothing is marked, and None if the ranks' calls never disagree."""
    text = Program(seed).text
    usual, odd = run(text, 0, None), run(text, 1, 1 + seed % 2)
    end = next((n + 1 for n, (a, b) in enumerate(zip(usual, odd, strict=False)) if a[0] != b[0]), None)
    if end is None or odd[end - 1][0] == "exit":
        return None
    cause = TracedPaths({FILE: text}, (window(0, usual[:end]), window(1, odd[:end]))).cause()
    return text.split("\n")[cause.mark.line - 1] if cause else ""


def test_the_line_at_which_the_rank_deviated_is_marked():
    lines = {seed: line for seed in range(250) if (line := marked_line(seed)) is not None}

    assert len(lines) > 200
    assert {seed: line for seed, line in lines.items() if not line.endswith("# cause")} == {}
