"""Walking a large array in pieces, so that a copy of it never exists whole."""

from collections.abc import Iterator
from typing import Any

from .._units import MiB

PIECE_BYTES = 64 * MiB


def piece_indices(shape: tuple[int, ...], nbytes: int, most: int = PIECE_BYTES) -> Iterator[tuple[Any, ...]]:
    """Yield indices that cover an array in C order, at most `most` bytes at a time."""
    if nbytes <= most or not shape:
        yield (...,)
        return
    row_bytes = nbytes // shape[0]
    if row_bytes > most:
        for row in range(shape[0]):
            for rest in piece_indices(shape[1:], row_bytes, most):
                yield (row, *rest)
        return
    rows = most // row_bytes
    for start in range(0, shape[0], rows):
        yield (slice(start, start + rows),)
