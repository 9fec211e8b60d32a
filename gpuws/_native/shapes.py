"""The shape of a launch."""

import math
import operator
from typing import Any

from .._errors import Error

Dimensions = tuple[int, int, int]

THREADS = 256
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
MOST_THREADS = 1024
_LARGEST_BLOCK = (MOST_THREADS, MOST_THREADS, 64)
_BLOCKS = {1: (THREADS, 1, 1), 2: (32, 8, 1), 3: (32, 4, 2)}


def _dimensions(name: str, given: Any) -> tuple[Dimensions, int]:
    try:
        lengths = [operator.index(n) for n in (given if isinstance(given, tuple | list) else (given,))]
    except TypeError:
        lengths = []
    if not 1 <= len(lengths) <= 3 or min(lengths) < (name == "block"):
        raise Error(f"{name}= cannot be {given!r:.60}. Give a positive whole number, or up to three as (x, y, z).")
    x, y, z = (*lengths, 1, 1)[:3]
    return (x, y, z), len(lengths)


def _default_block(rank: int, most_threads: int) -> Dimensions:
    x, y, z = _BLOCKS[rank]
    while x * y * z > most_threads:
        x, y, z = (x, y, 1) if z > 1 else (x, y // 2, 1) if y > 1 else (most_threads, 1, 1)
    return x, y, z


def launch_shape(size: Any, grid: Any, block: Any, most_threads: int) -> tuple[Dimensions, Dimensions]:
    if (size is None) == (grid is None):
        raise Error("Give either size=, the number of threads needed, or grid=, the number of blocks.")
    extent, rank = _dimensions("size", size) if grid is None else _dimensions("grid", grid)
    threads = _default_block(rank, most_threads) if block is None else _dimensions("block", block)[0]
    if math.prod(threads) > most_threads or any(map(operator.gt, threads, _LARGEST_BLOCK)):
        raise Error(f"block={block} is too large: this kernel runs at most {most_threads} threads a block, 64 along z.")
    x, y, z = extent if size is None else (-(-n // t) for n, t in zip(extent, threads, strict=True))
    if any(map(operator.gt, (x, y, z), _MOST_BLOCKS)):
        raise Error(f"A grid of {(x, y, z)} blocks passes the limit of {_MOST_BLOCKS}. Let each thread loop.")
    return (x, y, z), threads
