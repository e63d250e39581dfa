"""Tells text from checkpoints and other binary files, by their first bytes."""

from __future__ import annotations

import codecs

_BINARY_STARTS = (b"\x93NUMPY", b"\x7fELF", b"PK\x03\x04", b"GGUF", b"PAR1", b"%PDF", b"\x89PNG", b"\x89HDF", b"SQLite")
_NOT_CONTROL = bytes(range(32, 127)) + b"\t\n\r\b\x1b" + bytes(range(128, 256))


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and b"\x02" <= head[1:2] <= b"\x05"


def is_text(head: bytes) -> bool:
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    safetensors = head[4:10] == b'\0\0\0\0{"'
    if safetensors or is_pickle(head) or head.startswith(_BINARY_STARTS):
        return False
    solid = head.replace(b"\0", b"")  # a crashed NFS client leaves holes
    valid = solid.decode(errors="ignore").encode()
    strays = len(solid) - len(valid) + len(valid.translate(None, _NOT_CONTROL))
    return strays < 0.2 * len(solid)
