"""Endless logs of handled exceptions, in several shapes. Each function yields one traceback after another, as lines."""

import itertools
import random
from datetime import datetime, timedelta

from tests.unit.foreign import logs

RANKS = 64
_OWN = [
    ("/work/fit.py", "run_epoch", "loss = step(model, next(batches))"),
    ("/work/fit.py", "step", "out = model(**batch)"),
    ("/work/data/shards.py", "__getitem__", "sample = self.decode(self.store.read(key))"),
    ("/work/data/store.py", "read", "return self.client.get(key, timeout=self.timeout_s)"),
    ("/work/model/blocks.py", "forward", "hidden = hidden + self.attention(self.norm(hidden), mask)"),
]
_INSTALLED = [
    (f"{logs.SITE}/torch/nn/modules/module.py", "_wrapped_call_impl", "return self._call_impl(*args, **kwargs)"),
    (f"{logs.SITE}/torch/nn/modules/module.py", "_call_impl", "return forward_call(*args, **kwargs)"),
    (f"{logs.SITE}/torch/utils/data/dataloader.py", "__next__", "data = self._next_data()"),
    (f"{logs.SITE}/torch/utils/_contextlib.py", "decorate_context", "return func(*args, **kwargs)"),
    (f"{logs.SITE}/urllib3/connectionpool.py", "urlopen", "response = self._make_request("),
    (f"{logs.SITE}/PIL/Image.py", "open", "raise UnidentifiedImageError(msg)"),
]
_ERRORS = [
    "OSError: [Errno 5] Input/output error: '/data/shard-{0:05d}.tar'",
    "KeyError: 'sample_{0}'",
    "ValueError: expected {0} tokens, got {1}",
    "PIL.UnidentifiedImageError: cannot identify image file <_io.BytesIO object at 0x7f{0:05x}{1:05x}>",
    "urllib3.exceptions.ReadTimeoutError: HTTPSConnectionPool(host='store', port=443): Read timed out. (try {0})",
    "RuntimeError: stack expects each tensor to be equal size, but got [{0}] at entry 0 and [{1}] at entry 1",
]
_CHAINED = ["", "During handling of the above exception, another exception occurred:", ""]


def _frames(draw):
    lines = ["Traceback (most recent call last):"]
    for file, function, source in [draw.choice(_OWN), *draw.choices(_OWN + _INSTALLED, k=draw.randint(2, 16))]:
        lines += [f'  File "{file}", line {draw.randint(10, 2000)}, in {function}', f"    {source}"]
        lines += ["    " + "^" * len(source)] if draw.random() < 0.5 else []
    return lines


def short():
    """Six short lines, always the same: the most tracebacks in a megabyte."""
    return itertools.repeat(logs.traceback(None, "OSError: retrying", top="load"))


def varied():
    """Forty stacks of 3 to 17 frames, and messages whose numbers never repeat. One in five is chained to another."""
    draw = random.Random(0)
    stacks = [_frames(draw) for _ in range(40)]

    def one():
        return [*draw.choice(stacks), draw.choice(_ERRORS).format(draw.randrange(10**6), draw.randrange(10**6))]

    while True:
        yield [*one(), *_CHAINED, *one()] if draw.random() < 0.2 else one()


def ranked():
    draw = random.Random(1)
    for lines in varied():
        rank = draw.randrange(RANKS)
        yield [f"[rank{rank}]: {line}" for line in lines]


def stamped():
    """As `kubectl logs --timestamps` gives them: no two lines are equal."""
    times = (datetime(2025, 3, 11) + timedelta(microseconds=137 * count) for count in itertools.count())
    for lines in ranked():
        yield [f"{next(times).isoformat(timespec='microseconds')}Z {line}" for line in lines]


def interleaved():
    """Four tracebacks at a time are printed into each other, line by line."""
    source = varied()
    while True:
        four = [[f"[rank{rank}]: {line}" for line in next(source)] for rank in range(4)]
        yield [line for turn in itertools.zip_longest(*four) for line in turn if line]


SHAPES = {shape.__name__: shape for shape in (short, varied, ranked, stamped, interleaved)}
