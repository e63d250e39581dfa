"""Tells text from other bytes, and hands it on as UTF-8."""

from __future__ import annotations

import codecs
from collections.abc import Iterator

from hangdoctor.sources.files.unpack import Stream

CHUNK_BYTES = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_PRINTABLE = bytes(range(32, 127)) + b"\t\n\r\b\x1b"
_BINARY_STARTS = (b"\x93NUMPY", b"\x7fELF", b"PK\x03\x04", b"GGUF", b"PAR1", b"%PDF", b"\x89PNG", b"\x89HDF", b"SQLite")


def encoding_of(head: bytes) -> str | None:
    """None where these are not the first bytes of a text."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    safetensors = head[4:10] == b'\0\0\0\0{"'
    pickle = head[:1] == b"\x80" and b"\x02" <= head[1:2] <= b"\x05"
    if safetensors or pickle or head.startswith(_BINARY_STARTS):
        return None
    for name, letters, zeros in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if zeros.count(0) > 0.7 * len(zeros) and len(letters.translate(None, _PRINTABLE)) < 0.3 * len(letters):
            return name
    solid = head.replace(b"\0", b"")  # a crashed NFS client leaves holes
    odd = solid.decode(errors="ignore").encode()
    strays = len(solid) - len(odd) + len(odd.translate(None, _PRINTABLE + bytes(range(128, 256))))
    return "utf-8" if strays < 0.2 * len(solid) else None


def utf8_chunks(stream: Stream, encoding: str) -> Iterator[bytes]:
    decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)(errors="ignore")
    while chunk := stream.read(CHUNK_BYTES):
        yield decoder.decode(chunk).encode(errors="ignore") if decoder else chunk
