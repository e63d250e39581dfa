"""What happens to a log on its way to us. Each takes the text and a seeded `random.Random`, and gives bytes."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import textwrap
import zipfile

from hangdoctor.sources.files.unpack import zstd


def _each(change):
    return lambda text, random: "".join(change(line, random) + "\n" for line in text.splitlines()).encode()


def _prefixed(prefix):
    return _each(lambda line, random: prefix + line)


def _wrapped(text, random, pad=False):
    width = random.randrange(60, 150)
    pieces = [line[start : start + width] for line in text.splitlines() for start in range(0, len(line) or 1, width)]
    return "".join((piece.ljust(width) if pad else piece) + "\n" for piece in pieces).encode()


def _strays(text, random):
    data = bytearray(text.encode())
    for _ in range(len(data) // 200):
        data.insert(random.randrange(1, len(data)), random.choice(b"\x00\x07\xfe\xff\xc0"))
    return bytes(data)


def _interleaved(text, random):
    """Shuffles the ranks' adjacent lines, keeping each rank's in order."""
    lines, queues = [], {}
    for line in [*text.splitlines(), ""]:
        if rank := re.match(r"\[rank\d+\]", line):
            queues.setdefault(rank[0], []).append(line)
            continue
        while queues:
            rank = random.choice(sorted(queues))
            lines.append(queues[rank].pop(0))
            queues = {rank: queue for rank, queue in queues.items() if queue}
        lines.append(line)
    return "\n".join(lines).encode()


def _run_together(text, random):
    return re.sub(r"\n(?=\[rank)", lambda _: random.choice(["\n", ""]), text).encode()


def tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


_BAR = "\r 40%|████      | 4/10 [00:08<00:12,  2.0s/it]"
# After these the diagnosis is the same.
HARMLESS = {
    "crlf": lambda text, random: text.replace("\n", "\r\n").encode(),
    "cr": lambda text, random: text.replace("\n", "\r").encode(),
    "bom": lambda text, random: text.encode("utf-8-sig"),
    "utf-16": lambda text, random: text.encode("utf-16"),
    "utf-16 without a bom": lambda text, random: text.encode("utf-16-be"),
    "colours": _each(lambda line, random: re.sub(r"\d+", "\x1b[1;36m\\g<0>\x1b[0m", line)),
    "progress bars": _each(lambda line, random: _BAR * random.randrange(3) * line.startswith("[rank") + line),
    "stray bytes": _strays,
    "no indentation": _each(lambda line, random: line.lstrip()),
    "double spacing": _each(lambda line, random: line + "\n"),
    "torchrun": _each(lambda line, random: re.sub(r"^\[rank(\d+)\]", r"[default\1]:\g<0>", line)),
    "srun": _prefixed(" 0: "),
    "mpirun": _prefixed("[1,0]<stderr>:"),
    "pdsh": _prefixed("gpu017: "),
    "ray": _prefixed("\x1b[36m(Trainer pid=41, ip=10.1.0.4)\x1b[0m "),
    "kubectl": _prefixed("[pod/fit-0/main] 2025-03-12T03:10:00.123456789Z "),
    "docker json": _each(lambda line, random: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "interleaved": _interleaved,
    "run together": _run_together,
    "hard wrapped": _wrapped,
    "gzip": lambda text, random: gzip.compress(text.encode()),
    "zstd": lambda text, random: zstd.compress(text.encode()),
    "bzip2": lambda text, random: bz2.compress(text.encode()),
    "xz": lambda text, random: lzma.compress(text.encode()),
    "zip": lambda text, random: zipped({"logs/a": text.encode()}),
    "tar": lambda text, random: tar({"logs/a": text.encode()}),
    "zip in tar.gz": lambda text, random: tar({"a": zipped({"b": text.encode()})}, "w:gz"),
}
# After these it may say less.
LOSSY = {
    "padded": lambda text, random: _wrapped(text, random, pad=True),
    "word wrapped": _each(lambda line, random: "\n".join(textwrap.wrap(line, 79))),
    "reversed": lambda text, random: "\n".join(reversed(text.splitlines())).encode(),
    "cut head": lambda text, random: text[random.randrange(len(text) - 1) :].encode(),
    "cut tail": lambda text, random: text[: random.randrange(1, len(text))].encode(),
    "head by lines": lambda text, random: "\n".join(
        text.splitlines()[random.randrange(text.count("\n") - 1) :]
    ).encode(),
    "tail by lines": lambda text, random: "\n".join(
        text.splitlines()[: random.randrange(1, text.count("\n"))]
    ).encode(),
}
