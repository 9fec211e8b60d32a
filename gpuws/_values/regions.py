"""The stretch of memory that one array or storage covers, and the means to view it as bytes."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._errors import Error
from .._memory.backend import Array, bytes_at

SMALL_BYTES = 1024  # Less than this is not worth a place in the workspace.


class Region:
    """Adapters put one in a reduction wherever memory belongs. On loading, it becomes a 1-D uint8 array.

    Each adapter has a subclass. This one describes memory whose holder cannot be pointed elsewhere.
    """

    __slots__ = ("address", "device", "holder", "nbytes")

    may_lie_in_skeleton = False  # If it is small and on the host.
    is_rebuilt_to_move = False  # Nothing writes to it, so a holder that is built on a copy is as good as this one.

    def __init__(self, holder: Any, address: int, nbytes: int, device: int | None) -> None:
        self.holder, self.address, self.nbytes, self.device = holder, address, nbytes, device

    def alignment(self) -> int:
        return 16

    def layout(self) -> tuple[str, tuple[int, ...]] | None:
        """The dtype and shape of the holder, if it covers the region in C order."""
        return None

    def has_gaps(self) -> bool:
        """Whether some of its bytes lie between the holder's elements, and so belong to another array."""
        return False

    def whole(self) -> tuple[int, int]:
        """The address and size of the array that the holder is a view of, or else its own."""
        return self.address, self.nbytes

    def wait(self) -> None:
        """Wait for work that the holder's library has queued where the backend cannot see it."""


class Elements(NamedTuple):
    """What an array is to a fingerprint. `read` gives a NumPy or CuPy array with the same elements."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Array]


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """How many bytes of a strided array lie before its first element, and how many it spans in all."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + itemsize


def view_bytes(address: int, nbytes: int, device: int | None, owner: object) -> Array:
    """A writable uint8 view that keeps `owner` alive."""
    if device is None:
        return bytes_at(address, nbytes, owner)
    cupy = sys.modules.get("cupy")
    if cupy is None:
        raise Error("It has memory on a GPU, which the host backend cannot reach. Install CuPy, or move it to the CPU.")
    memory = cupy.cuda.UnownedMemory(address, nbytes, owner, device)
    return cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))


def place_of(memory: Array) -> tuple[int, int | None]:
    """The address and device of a NumPy or CuPy array."""
    if isinstance(memory, np.ndarray):
        return memory.__array_interface__["data"][0], None
    return memory.data.ptr, memory.data.device_id


def part_of(memory: Array, offset: int, nbytes: int) -> Array:
    return memory if nbytes == memory.nbytes else memory[offset : offset + nbytes]
