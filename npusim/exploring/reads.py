"""What racing accesses read, so that a witness can show wrong values which the program never prints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from npurt import Place, Site, Span, regions, sites

_KEPT_READS = 256
_KEPT_BYTES = 1 << 16


class Read(NamedTuple):
    """A digest of all that an access read, and its first bytes."""

    place: Place
    digest: int
    start: bytes


class ReadLog:
    """`reads` has the same key for the same access in any run of the program."""

    def __init__(self) -> None:
        self.reads: dict[object, Read] = {}

    def add(self, access: object, site: Site, spans: Sequence[Span]) -> None:
        if len(self.reads) >= _KEPT_READS:
            return
        for number, span in enumerate(spans):
            data = _bytes_of(span)
            digest = xxhash.xxh3_64_intdigest(data)
            self.reads[access, number] = Read(sites.place(site), digest, data[:_KEPT_BYTES])


def _bytes_of(span: Span) -> bytes:
    data = span.allocation.bytes()
    base = span.allocation.address
    starts, ends = regions.runs(span.region)
    runs = zip(starts.tolist(), ends.tolist(), strict=True)
    return b"".join(data[start - base : end - base].tobytes() for start, end in runs)
