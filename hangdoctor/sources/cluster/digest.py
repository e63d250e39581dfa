"""A digest is a node's excerpt, printed as Base64 lines, so that the console alone is enough to diagnose the job.

Each line stands alone, so prefixes and interleaving do no harm. Consoles are widely read, so credentials are
masked. The excerpts that nodes hand each other are not: their store keys must equal those in the leader's own logs.
"""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hangdoctor.model.cluster import NodeExcerpt
from hangdoctor.model.credentials import mask, mask_source
from hangdoctor.model.diagnosis import Gap
from hangdoctor.probe import wire
from hangdoctor.sources.cluster import codec

MOST_BYTES = 48 << 10
LINE_BYTES = 600  # a pipe takes a line of this size in one piece
MOST_DIGESTS = 20_000
_MARK = b"hangdoctor-digest"
# Version, the whole's checksum, part, parts, data, the line's checksum.
_LINE = re.compile(_MARK + rb" (\d{1,3}) ([0-9a-f]{8}) (\d{1,3})/(\d{1,3}) ([\w-]{1,800}) ([0-9a-f]{8})")
_LONGEST_LINE = 900


def lines(packed: bytes) -> list[str]:
    """The digest of a packed excerpt."""
    if (excerpt := codec.unpack(NodeExcerpt, packed)) is None:
        return []
    packed = codec.pack(_masked(excerpt))
    parts = [packed[start : start + LINE_BYTES] for start in range(0, len(packed), LINE_BYTES)]
    texts = [base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts]
    lead = f"{_MARK.decode()} {codec.VERSION} {zlib.crc32(packed):08x}"
    return [f"{lead} {n}/{len(texts)} {text.decode()} {zlib.crc32(text):08x}" for n, text in enumerate(texts, 1)]


def _masked(excerpt: NodeExcerpt) -> NodeExcerpt:
    texts = tuple(wire.encode(_masked_json(json.loads(text))).decode() for text in excerpt.texts)
    sources = tuple((mask(file), mask_source(text)) for file, text in excerpt.sources)
    return replace(excerpt, texts=texts, sources=sources, store=excerpt.store and mask(excerpt.store))


def _masked_json(value: object) -> object:
    if isinstance(value, dict):
        return {name: _masked_json(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_masked_json(each) for each in value]
    return mask(value) if isinstance(value, str) else value


class Digests:
    """Gathers the lines of digests from any number of texts."""

    def __init__(self) -> None:
        self._parts: dict[tuple[bytes, int], dict[int, bytes]] = {}
        self._newer = False

    def sift(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yields the chunks unchanged, and keeps the digest lines in them."""
        rest = b""
        for chunk in chunks:
            self._take(rest + chunk[:_LONGEST_LINE])
            self._take(chunk)
            rest = (rest + chunk[-_LONGEST_LINE:])[-_LONGEST_LINE:]
            yield chunk

    def _take(self, text: bytes) -> None:
        for version, whole, part, parts, data, checksum in _LINE.findall(text) if _MARK in text else ():
            self._newer |= int(version) > codec.VERSION
            if int(version) <= codec.VERSION and zlib.crc32(data) == int(checksum, 16) and len(data) % 4 != 1:
                if len(self._parts) < MOST_DIGESTS and 1 <= int(part) <= int(parts):
                    self._parts.setdefault((whole, int(parts)), {})[int(part)] = base64.urlsafe_b64decode(data + b"==")

    def newest(self) -> tuple[list[NodeExcerpt], list[Gap]]:
        """Each node's newest excerpt, of the job whose digest came last."""
        unpacked = [
            codec.unpack(NodeExcerpt, b"".join(parts[n] for n in sorted(parts))) if len(parts) == count else None
            for (_, count), parts in self._parts.items()
        ]
        whole = [excerpt for excerpt in unpacked if excerpt]
        gaps = [Gap("a digest was printed by a newer hangdoctor", "upgrade to that release")] * self._newer
        if len(whole) < len(unpacked):
            advice = "pass the logs whole, with no line cut or wrapped"
            gaps.append(Gap(f"{len(unpacked) - len(whole)} of {len(unpacked)} digests lack lines", advice))
        key = next((excerpt.key for excerpt in reversed(whole) if excerpt.key), None)
        ours = sorted((excerpt for excerpt in whole if excerpt.key in (key, None)), key=lambda each: each.serial)
        last = list({excerpt.member.run: excerpt for excerpt in ours}.values())
        # A node that missed the last round may have moved since, so its older excerpt proves nothing.
        newest = max((excerpt.round for excerpt in last), default=0)
        return sorted((e for e in last if e.round == newest or e.final), key=lambda each: each.member.name), gaps
