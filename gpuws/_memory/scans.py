"""One read of some memory, which gives its checksum and tells whether its numbers are finite."""

from typing import NamedTuple

import numpy as np
import xxhash

from .._units import KiB

FINITE, INFINITE, NAN = 0, 1, 2  # The worst that some memory holds.

_PIECE_BYTES = 512 * KiB  # It stays in the processor's cache.

Bytes = np.ndarray[tuple[int], np.dtype[np.uint8]]


class FloatFormat(NamedTuple):
    """Numbers are told by their bits, whichever library they belong to."""

    itemsize: int
    infinity: int  # Without its sign, a number's bits are above this for a NaN, and below it for a finite one.


FORMATS = {
    "float16": FloatFormat(2, 0x7C00),
    "bfloat16": FloatFormat(2, 0x7F80),
    "float32": FloatFormat(4, 0x7F80_0000),
    "complex64": FloatFormat(4, 0x7F80_0000),
    "float64": FloatFormat(8, 0x7FF0 << 48),
    "complex128": FloatFormat(8, 0x7FF0 << 48),
    "float8_e5m2": FloatFormat(1, 0x7C),
    "float8_e4m3fn": FloatFormat(1, 0x7F),  # It has no infinity, and this is its one NaN.
}


class Scan(NamedTuple):
    address: int
    nbytes: int
    format: FloatFormat | None = None  # Without one, the memory counts as finite.


class Scanned(NamedTuple):
    checksum: int
    worst: int


def scan_on_host(memory: Bytes, format: FloatFormat | None) -> Scanned:
    if format is None:
        return Scanned(xxhash.xxh3_64_intdigest(memory.data), FINITE)
    digest, largest = xxhash.xxh3_64(), 0
    without_sign = np.dtype(f"u{format.itemsize}").type((1 << 8 * format.itemsize - 1) - 1)
    for start in range(0, len(memory), _PIECE_BYTES):
        piece = memory[start : start + _PIECE_BYTES]
        digest.update(piece.data)
        largest = max(largest, int((piece.view(without_sign.dtype) & without_sign).max()))
    worst = FINITE if largest < format.infinity else INFINITE if largest == format.infinity else NAN
    return Scanned(digest.intdigest(), worst)
