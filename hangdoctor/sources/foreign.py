"""Reads evidence that hangdoctor did not record: logs, dumps, and the archives that hold them.

Every file is recognised by its content and treated as untrusted. One that cannot be read becomes a gap.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from hangdoctor.model.diagnosis import Gap, Note
from hangdoctor.model.evidence import Evidence
from hangdoctor.rundir import Run
from hangdoctor.sources import json_documents, limits, names
from hangdoctor.sources.cluster.digest import Digests
from hangdoctor.sources.files.archived_runs import ArchivedRuns
from hangdoctor.sources.files.is_text import is_text
from hangdoctor.sources.files.paths import NEVER_EVIDENCE, STANDARD_INPUT, FileWalker
from hangdoctor.sources.files.unpack import PastLimit, Stream, UnpackBudget, unpack
from hangdoctor.sources.flight import series
from hangdoctor.sources.flight.decoder import Decoded, DumpDecoder, is_dump
from hangdoctor.sources.flight.dump import Dump, read_dump
from hangdoctor.sources.limits import Refused
from hangdoctor.sources.text.console import read_text

_OUR_REPORT = re.compile(rb'\{\s*"schema": \d+,\s*"verdict"')  # it quotes the lines that it rests on
_MOST_GAPS = 20
_EXAMPLES = 2
# Source code and notes quote error messages without being evidence of them.
_NOT_LOGS = (".py", ".pyi", ".ipynb", ".sh", ".sbatch", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".rst", ".html")


class ForeignReader:
    """Call `read`, then `finish`, then `close`. Our own evidence that it meets goes to `archived` and `digests`."""

    def __init__(self, progress: Callable[[int, int], None] | None = None) -> None:
        self.archived, self.digests = ArchivedRuns(), Digests()
        self._progress = progress or (lambda done, total: None)
        self._done_bytes = self._total_bytes = 0
        self._gaps: list[Gap] = []
        self._walker = FileWalker(self._unreadable)
        self._decoder = DumpDecoder()
        self._dumps: list[Dump] = []
        self._room = limits.LOG_EVENTS
        self._skipped: list[str] = []

    def read(self, paths: Sequence[str]) -> Iterator[Evidence]:
        """What the text files state. Run folders are left out, and so is a file that was read before."""
        files = [file for path in paths for file in self._walker.files(path)]
        self._total_bytes += sum(size for _, size in files)
        for path, size in files:
            yield from self._file(path)
            for member in self.archived.end_archive(path):
                yield from self._file(str(member), counted=False)
            self._done_bytes += size
        self._take_dumps(self._decoder.drain())

    def read_saved(self, runs: Sequence[Run], last_call_ns: Mapping[int, int]) -> Iterator[Evidence]:
        """The dumps and RAS answers in these run folders. `last_call_ns` has each rank's newest recorded call.

        A dump is saved at a stall. If its rank has made a call since, that stall passed, and the dump is left out.
        """
        given = len(self._dumps)
        yield from self.read([str(path) for run in runs for path in run.nccl_files()])
        saved = self._dumps[given:]
        self._dumps[given:] = [dump for dump in saved if (dump.last_ns or 0) >= last_call_ns.get(dump.rank, 0)]

    def finish(self) -> Iterator[Evidence]:
        """What the dumps state, now that they can be sorted into jobs, and which files were not read."""
        yield from series.evidence(self._dumps)
        gaps = list(dict.fromkeys(self._gaps))
        if len(gaps) > _MOST_GAPS:
            gaps[_MOST_GAPS:] = [Gap(f"{len(gaps) - _MOST_GAPS} more files could not be read")]
        files = "1 file that holds" if len(self._skipped) == 1 else f"{len(self._skipped)} files that hold"
        skipped = Note(f"skipped {files} no evidence, such as {', '.join(self._skipped[:_EXAMPLES])}")
        yield Evidence(gaps=tuple(gaps), notes=(skipped,) if self._skipped else ())

    def close(self) -> None:
        self._decoder.close()
        self.archived.close()

    def _file(self, path: str, *, counted: bool = True) -> Iterator[Evidence]:
        piped = path == STANDARD_INPUT
        name = "standard input" if piped else os.fsencode(path).decode(errors="replace")
        name = self.archived.names.get(Path(path), name)
        try:
            with nullcontext(sys.stdin.buffer) if piped else open(path, "rb") as file:
                yield from self._unpacked(name, file, on_disk=not piped and file.seekable(), counted=counted)
        except OSError as error:
            self._gaps.append(Gap(f"cannot read {name}: {error.strerror}", "check that you may read it"))
        except PastLimit as refusal:
            self._refused(name, refusal)

    def _unpacked(self, name: str, file: IO[bytes], *, on_disk: bool, counted: bool) -> Iterator[Evidence]:
        def report_progress() -> None:
            if counted:
                position = file.tell() if on_disk else budget.packed_bytes
                self._progress(self._done_bytes + position, self._total_bytes)

        budget = UnpackBudget(os.fstat(file.fileno()).st_size if on_disk else 0, report_progress)
        outer = Stream(name, file.read, budget.read)
        for stream in unpack(outer, budget, self._damaged, file if on_disk else None):
            member = stream.name.removeprefix(outer.name)
            if member and (NEVER_EVIDENCE.intersection(member.split("/")) or self.archived.put_aside(stream)):
                continue
            try:
                yield from self._stream(stream)
            except PastLimit:
                raise
            except Refused as refusal:
                self._refused(stream.name, refusal)

    def _stream(self, stream: Stream) -> Iterator[Evidence]:
        # Without its NULs and its byte order mark, ASCII text in UTF-16 is plain ASCII.
        head = stream.head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
        if is_dump(head):
            self._take_dumps(self._decoder.submit(stream.name, _whole(stream, limits.DUMP_BYTES)))
        elif not is_text(stream.head) or stream.name.endswith(_NOT_LOGS) or _OUR_REPORT.match(head):
            if stream.head:
                self._skipped.append(names.base_name(stream.name))
        elif json_documents.is_document(head):
            data = b"".join(_whole(stream, limits.DOCUMENT_BYTES))
            yield Evidence(log_events=json_documents.read_documents(stream.name, data))
        else:
            chunks = (chunk.replace(b"\0", b"") for chunk in stream.chunks())
            evidence = read_text(stream.name, self.digests.sift(chunks), self._room)
            self._room -= len(evidence.log_events) - 1
            yield evidence

    def _take_dumps(self, decoded: Iterable[Decoded]) -> None:
        advice = "copy the dump again, in binary mode; a rank that is killed leaves half of one"
        for name, content in decoded:
            try:
                if isinstance(content, str):
                    raise Refused(content, advice)
                self._dumps.append(read_dump(name, content))
            except Refused as refusal:
                self._refused(name, refusal)

    def _unreadable(self, path: str, error: OSError) -> None:
        self._gaps.append(Gap(f"cannot read {path}: {error.strerror}", "check that it exists and that you may read it"))

    def _refused(self, name: str, refusal: Refused) -> None:
        self._gaps.append(Gap(f"cannot read {name}: {refusal.reason}", refusal.help))

    def _damaged(self, name: str, reason: str) -> None:
        message = f"{name} was not read to its end: {reason[:200]}"
        self._gaps.append(Gap(message, "copy it again, or unpack it yourself"))


def _whole(stream: Stream, most: int) -> list[bytes]:
    pieces = stream.read_pieces(most + 1)
    if sum(map(len, pieces)) > most:
        raise Refused(f"it is larger than {most // limits.MIB} MiB", "no real one is; check that it is the right file")
    return pieces
