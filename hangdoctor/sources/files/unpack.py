"""Opens compression and archives by their content, as streams. No member's name is ever used as a path."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, cast

from hangdoctor.sources import limits
from hangdoctor.sources.limits import Refused

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 16 * 1024
_PIECE_BYTES = 256 * 1024
# What the decompressors and the archive readers raise on damaged input.
DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zstd.ZstdError,
)


class PastLimit(Refused):
    """Nothing more is read of the outermost file."""


@dataclass
class UnpackBudget:
    """Counts what is read and unpacked of one file, and raises `PastLimit` when that is too much."""

    size: int  # 0 for a pipe
    on_progress: Callable[[], object]
    packed_bytes: int = 0
    unpacked_bytes: int = 0
    members: int = 0

    def read(self, count: int) -> None:
        self.packed_bytes += count
        self.on_progress()

    def spend(self, count: int) -> None:
        self.unpacked_bytes += count
        self.on_progress()
        by_ratio = limits.UNPACKED_RATIO * max(self.size, self.packed_bytes)
        most = min(max(limits.UNPACKED_FREELY_BYTES, by_ratio), limits.UNPACKED_BYTES)
        if self.unpacked_bytes > most:
            advice = "if it really is a log, unpack it yourself and pass the result"
            raise PastLimit(f"it unpacks to more than {most // limits.MIB} MiB", advice)

    def admit_member(self) -> None:
        self.members += 1
        if self.members > limits.MEMBERS:
            raise PastLimit(f"it holds more than {limits.MEMBERS} files", "unpack it and pass only the logs and dumps")


class Stream:
    """Bytes with a name, whose start can be looked at. Damage ends it early, and is kept in `damage`."""

    def __init__(self, name: str, read: Callable[[int], bytes], count: Callable[[int], None] | None = None) -> None:
        self.name = name.encode(errors="replace").decode()
        self.damage: str | None = None
        self._read, self._count = read, count
        self._unread = b""
        self.head = self._unread = self.read(HEAD_BYTES)

    def read(self, size: int) -> bytes:
        return b"".join(self.read_pieces(size))

    def read_pieces(self, size: int) -> list[bytes]:
        pieces = [self._unread[:size]]
        self._unread = self._unread[size:]
        size -= len(pieces[0])
        while size > 0 and self.damage is None:
            try:
                piece = self._read(min(size, _PIECE_BYTES))
            except DAMAGE as error:
                self.damage = str(error) or type(error).__name__
                break
            if not piece:
                break
            if self._count:
                self._count(len(piece))
            pieces.append(piece)
            size -= len(piece)
        return pieces

    def chunks(self) -> Iterator[bytes]:
        while chunk := self.read(limits.MIB):
            yield chunk


def unpack(
    stream: Stream,
    budget: UnpackBudget,
    damaged: Callable[[str, str], None],
    file: IO[bytes] | None = None,
    depth: int = 0,
) -> Iterator[Stream]:
    """The plain streams inside. Each is valid until the next is asked for. `file` is the stream's, if it can seek."""
    inside = _opener(stream.head)
    if inside is None:
        yield stream
    elif depth >= limits.NESTING:
        damaged(stream.name, f"it is packed more than {limits.NESTING} levels deep")
    else:
        try:
            for name, read in inside(stream, file, damaged):
                budget.admit_member()
                yield from unpack(Stream(name, read, budget.spend), budget, damaged, None, depth + 1)
        except DAMAGE as error:
            stream.damage = stream.damage or str(error) or type(error).__name__
    if stream.damage:
        damaged(stream.name, stream.damage)


ArchiveMembers = Iterator[tuple[str, Callable[[int], bytes]]]
Opener = Callable[[Stream, IO[bytes] | None, Callable[[str, str], None]], ArchiveMembers]


def _opener(head: bytes) -> Opener | None:
    if head.startswith(b"\x1f\x8b\x08"):
        return _compressed(lambda stream: gzip.GzipFile(fileobj=stream, mode="rb").read1)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        return _compressed(lambda stream: zstd.ZstdFile(stream).read1)
    if re.match(rb"BZh[1-9]1AY&SY", head):
        return _compressed(lambda stream: bz2.BZ2File(stream).read1)
    if head.startswith(b"\xfd7zXZ\0"):
        return _compressed(lambda stream: lzma.LZMAFile(stream).read1)
    if head.startswith(b"PK\x03\x04") and not re.search(rb"/data\.pkl|\.npy", head[30:300]):  # torch.save, np.savez
        return _zip
    return _tar if head[257:262] == b"ustar" else None


def _compressed(reader: Callable[[Any], Callable[[int], bytes]]) -> Opener:
    return lambda stream, file, damaged: iter([(stream.name, reader(stream))])


class _TarHeader(tarfile.TarInfo):
    """tarfile holds a long name or an extended header in memory, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:  # the hook that tarfile's source offers to subclasses
        in_memory = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")
        if self.size < 0 or (self.type in in_memory and self.size > limits.LINE_BYTES):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


def _tar(stream: Stream, file: IO[bytes] | None, damaged: Callable[[str, str], None]) -> ArchiveMembers:
    if file:
        file.seek(0)
    source, mode = (file, "r:") if file else (stream, "r|")
    with tarfile.open(fileobj=source, mode=mode, tarinfo=_TarHeader) as archive:  # type: ignore[call-overload]
        while member := archive.next():
            archive.members.clear()
            content = archive.extractfile(member) if member.isreg() and not member.issparse() else None
            yield f"{stream.name}/{member.name}", content.read1 if content else lambda size: b""
            if member.size and not file:
                _read_past(content)


def _read_past(content: IO[bytes] | None) -> None:
    """Left to itself, tarfile steps through all of a claimed size, even after the data has ended."""
    if content is None:
        raise tarfile.ReadError("it holds a sparse file, or one of an unknown type")
    while content.read(_PIECE_BYTES):
        pass


def _zip(stream: Stream, file: IO[bytes] | None, damaged: Callable[[str, str], None]) -> ArchiveMembers:
    with ExitStack() as stack:
        if file is None:  # the index is at the end
            file = stack.enter_context(tempfile.TemporaryFile(prefix="hangdoctor-"))
            shutil.copyfileobj(cast("IO[bytes]", stream), file, _PIECE_BYTES)
        archive = stack.enter_context(zipfile.ZipFile(file))
        for member in archive.infolist():
            name = f"{stream.name}/{member.filename}"
            try:
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("only deflate can be unpacked in bounded memory")
                content = stack.enter_context(archive.open(member))
            except DAMAGE as error:
                damaged(name, "it is encrypted" if member.flag_bits & 1 else str(error))
            else:
                yield name, content.read
