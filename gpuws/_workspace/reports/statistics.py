"""A summary of the values in an array or a model, computed where they live and a piece at a time."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from ..._errors import Error
from ..._memory.backend import Array, piece_indices
from ..._memory.dtypes import is_bfloat16

_BINS = 32
_MAP_SIDE = 64
_WORKING_BYTES = 32  # For each element of a piece: its float64 copy and the temporaries made from that.


@dataclass(frozen=True, slots=True)
class HeatMap:
    """Evenly spaced elements of one plane: `array[index]`."""

    index: str
    values: list[list[float]]


@dataclass(frozen=True, slots=True)
class Statistics:
    """All but the counts are of the finite values, and of magnitudes if those are complex."""

    nans: int
    infinities: int
    minimum: float | None
    maximum: float | None
    mean: float | None
    histogram: list[int]  # Equal bins from the minimum to the maximum.
    heat_map: HeatMap | None
    of_magnitudes: bool


def summarise(arrays: Sequence[Array], xp: ModuleType) -> Statistics:
    """Of all their elements together. Call while their devices are idle."""
    for array in arrays:
        if array.dtype.kind not in "biufc" and not is_bfloat16(array.dtype):
            raise Error(f"There are no statistics for the dtype {array.dtype}.")
    with _own_pool(xp), np.errstate(all="ignore"):
        return _summarise([array.reshape(1) if array.ndim == 0 else array for array in arrays], xp)


def _module_of(array: Array, xp: ModuleType) -> ModuleType:
    """An object on a GPU may have some of its buffers on the host."""
    return np if isinstance(array, np.ndarray) else xp


def _on_device_of(array: Array) -> Any:
    return contextlib.nullcontext() if isinstance(array, np.ndarray) else array.device


@contextlib.contextmanager
def _own_pool(xp: ModuleType) -> Iterator[None]:
    """A look at an array must neither grow the user's cache nor park other arrays to make room."""
    if xp is np:
        yield
        return
    pool = xp.cuda.MemoryPool()
    try:
        with xp.cuda.using_allocator(pool.malloc):
            yield
    finally:
        pool.free_all_blocks()


def _summarise(arrays: list[Array], xp: ModuleType) -> Statistics:
    kinds, size = {array.dtype.kind for array in arrays}, sum(array.size for array in arrays)
    is_whole, is_complex = kinds <= set("biu"), "c" in kinds
    nans, finite, share = 0, 0, 0.0
    low, high = math.inf, -math.inf
    for piece in _pieces(arrays):
        module = _module_of(piece, xp)
        with _on_device_of(piece):
            values = _as_floats(piece, module).ravel()
            total = float(values.sum()) / size
            if not math.isfinite(total):
                nans += int(module.isnan(values).sum())
                values = values[module.isfinite(values)]
                total = float((values / size).sum())  # Divided first, in case it was the sum that overflowed.
            if values.size:
                exact = piece if piece.dtype.kind in "iu" else values  # float64 rounds a large integer.
                low, high = min(low, exact.min().item()), max(high, exact.max().item())
                finite, share = finite + values.size, share + total
    infinities = size - finite - nans
    if not finite:
        return Statistics(nans, infinities, None, None, None, [], None, is_complex)
    low, high = (int(low), int(high)) if is_whole else (float(low), float(high))
    bins = min(int(high - low) + 1, _BINS) if is_whole else _BINS
    histogram = _histogram(arrays, xp, float(low), float(high), bins) or [finite]
    with _on_device_of(arrays[0]):
        heat_map = _heat_map(arrays[0], _module_of(arrays[0], xp)) if len(arrays) == 1 else None
    return Statistics(nans, infinities, low, high, share * (size / finite), histogram, heat_map, is_complex)


def _pieces(arrays: list[Array]) -> Iterator[Array]:
    for array in (array.T if array.flags.f_contiguous else array for array in arrays if array.size):
        for index in piece_indices(array.shape, array.size * _WORKING_BYTES):
            yield array[index]


def _as_floats(piece: Array, xp: ModuleType) -> Array:
    """A float64 copy, which the caller may overwrite."""
    if is_bfloat16(piece.dtype):  # It is the upper half of a float32.
        piece = (piece.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    elif piece.dtype.kind == "c":
        piece = xp.abs(piece)
    return piece.astype(np.float64, order="C")


def _histogram(arrays: list[Array], xp: ModuleType, low: float, high: float, bins: int) -> list[int]:
    """Empty if all the values are equal."""
    half_range = high / 2 - low / 2  # The whole range may overflow.
    if not half_range:
        return []
    counts = np.zeros(bins, np.int64)
    for piece in _pieces(arrays):
        module = _module_of(piece, xp)
        with _on_device_of(piece):
            values = _as_floats(piece, module).ravel()
            if not math.isfinite(float(values.sum())):
                values = values[module.isfinite(values)]
            if values.size:
                values /= 2
                values -= low / 2
                values /= half_range
                values *= bins
                counts += module.bincount(values.astype(np.int32).clip(0, bins - 1), minlength=bins).tolist()
    return list(counts.tolist())


def _heat_map(array: Array, xp: ModuleType) -> HeatMap | None:
    """Along the two longest axes, so that an image shows whichever axis holds its channels."""
    axes = sorted(range(array.ndim), key=lambda axis: (array.shape[axis], axis))[-2:]
    if len(axes) < 2 or array.shape[axes[0]] < 2:
        return None
    steps = {axis: -(-array.shape[axis] // _MAP_SIDE) for axis in axes}
    index = tuple(slice(None, None, steps[axis]) if axis in steps else 0 for axis in range(array.ndim))
    words = ("0" if isinstance(part, int) else ":" if part.step == 1 else f"::{part.step}" for part in index)
    return HeatMap(f"[{', '.join(words)}]", _as_floats(array[index], xp).tolist())
