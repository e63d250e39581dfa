"""Reads evidence that hangdoctor did not record: logs, dumps, and the archives that hold them.

Every file is recognised by its content and treated as untrusted. One that cannot be read becomes a gap.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import IO

from hangdoctor.model.diagnosis import Gap
from hangdoctor.model.evidence import Evidence
from hangdoctor.model.log_events import Skipped
from hangdoctor.sources import documents, limits, names
from hangdoctor.sources.cluster.digest import Digests
from hangdoctor.sources.files.is_text import is_text
from hangdoctor.sources.files.paths import STANDARD_INPUT, list_files
from hangdoctor.sources.files.unpack import Allowance, PastLimit, Stream, unpack
from hangdoctor.sources.flight import series
from hangdoctor.sources.flight.decoder import Decoded, DumpDecoder, is_dump
from hangdoctor.sources.flight.dump import Dump, read_dump
from hangdoctor.sources.limits import Refused
from hangdoctor.sources.text.console import read_text

# No part can be `..`, so the path stays inside the folder that it is joined to.
_IN_A_RUN = re.compile(r"/(run-\d{8}-\w[\w.-]{0,60}/(?:\w+\.json|(?:logs|sources|probe)(?:/\w[\w.@-]{0,200}){1,4}))\Z")
_OUR_REPORT = re.compile(rb'\{\s*"schema": \d+,\s*"verdict"')  # it quotes the lines that it rests on
_MOST_GAPS = 20
_EXAMPLES = 2
# Source code and notes quote error messages without being evidence of them.
_NOT_LOGS = (".py", ".pyi", ".ipynb", ".sh", ".sbatch", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".rst", ".html")


def read_foreign(
    paths: Sequence[str],
    *,
    skip: Callable[[Path], bool],
    progress: Callable[[int, int], None] | None = None,
    runs_into: Path | None = None,
    digests: Digests | None = None,
) -> Iterator[Evidence]:
    """`skip` says which folders to leave out. `progress` gets the bytes read so far, and those of all files.

    Our own run folders inside archives are unpacked into `runs_into`, and our own digests go to `digests`.
    """
    listing = list_files(paths, skip)
    total, done = sum(size for _, size in listing.files), 0
    with closing(DumpDecoder()) as decoder:
        reading = _Reading(decoder, listing.gaps, runs_into, digests or Digests())
        for path, size in listing.files:
            yield from reading.file(path, partial(_report, progress, done, total))
            done += size
        reading.take(decoder.drain())
    yield from series.evidence(reading.dumps)
    yield reading.leftovers()


def _report(progress: Callable[[int, int], None] | None, before: int, total: int, count: int) -> None:
    if progress:
        progress(before + count, total)


class _Reading:
    def __init__(self, decoder: DumpDecoder, gaps: list[Gap], runs_into: Path | None, digests: Digests) -> None:
        self._runs_into, self._digests = runs_into, digests
        self.dumps: list[Dump] = []
        self._decoder = decoder
        self._gaps = gaps
        self._room = limits.STATEMENTS
        self._skipped = 0
        self._examples: list[str] = []

    def file(self, path: str, progress: Callable[[int], object]) -> Iterator[Evidence]:
        name = "standard input" if path == STANDARD_INPUT else os.fsencode(path).decode(errors="replace")
        try:
            with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else open(path, "rb") as file:
                yield from self._unpacked(name, file, progress, on_disk=path != STANDARD_INPUT and file.seekable())
        except OSError as error:
            self._gaps.append(Gap(f"cannot read {name}: {error.strerror}", "check that you may read it"))
        except PastLimit as refusal:
            self._refused(name, refusal)

    def _unpacked(
        self, name: str, file: IO[bytes], progress: Callable[[int], object], on_disk: bool
    ) -> Iterator[Evidence]:
        size = os.fstat(file.fileno()).st_size if on_disk else 0
        allowance = Allowance(size, lambda: progress(file.tell() if on_disk else allowance.packed_bytes))
        for stream in unpack(
            Stream(name, file.read, allowance.read), allowance, self._damaged, file if on_disk else None
        ):
            try:
                yield from self._stream(stream)
            except PastLimit:
                raise
            except Refused as refusal:
                self._refused(stream.name, refusal)

    def _stream(self, stream: Stream) -> Iterator[Evidence]:
        # Without its NULs and its byte order mark, ASCII text in UTF-16 is plain ASCII.
        head = stream.head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
        if self._runs_into and (ours := _IN_A_RUN.search(stream.name)):
            _copy(stream, self._runs_into / ours[1])
        elif is_dump(head):
            self.take(self._decoder.submit(stream.name, _whole(stream, limits.DUMP_BYTES)))
        elif not is_text(stream.head) or stream.name.endswith(_NOT_LOGS) or _OUR_REPORT.match(head):
            self._skip(stream)
        elif documents.is_document(head):
            yield Evidence(log_events=documents.read_documents(stream.name, _whole(stream, limits.DOCUMENT_BYTES)))
        else:
            chunks = (chunk.replace(b"\0", b"") for chunk in stream.chunks())
            evidence = read_text(stream.name, self._digests.sift(chunks), self._room)
            self._room -= len(evidence.log_events) - 1
            yield evidence

    def take(self, decoded: Iterable[Decoded]) -> None:
        for name, content in decoded:
            try:
                if isinstance(content, str):
                    raise Refused(
                        content, "copy the dump again, in binary mode; a rank that is killed leaves half of one"
                    )
                self.dumps.append(read_dump(name, content))
            except Refused as refusal:
                self._refused(name, refusal)

    def _skip(self, stream: Stream) -> None:
        if stream.head:
            self._skipped += 1
            self._examples = [*self._examples, names.base_name(stream.name)][:_EXAMPLES]

    def _refused(self, name: str, refusal: Refused) -> None:
        self._gaps.append(Gap(f"cannot read {name}: {refusal.reason}", refusal.help))

    def _damaged(self, name: str, reason: str) -> None:
        self._gaps.append(
            Gap(f"{name} was not read to its end: {reason[:200]}", "copy it again, or unpack it yourself")
        )

    def leftovers(self) -> Evidence:
        gaps = list(dict.fromkeys(self._gaps))
        if len(gaps) > _MOST_GAPS:
            gaps[_MOST_GAPS:] = [Gap(f"{len(gaps) - _MOST_GAPS} more files could not be read")]
        skipped = Skipped(self._skipped, tuple(self._examples)) if self._skipped else None
        return Evidence(gaps=tuple(gaps), skipped=skipped)


def _copy(stream: Stream, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target, "wb") as file:
        file.writelines(stream.chunks())


def _whole(stream: Stream, most: int) -> bytes:
    data = stream.read(most + 1)
    if len(data) > most:
        raise Refused(f"it is larger than {most // limits.MIB} MiB", "no real one is; check that it is the right file")
    return data
