"""Uploads and downloads of whole arrays: each goes directly or through a ring, whichever is faster."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._errors import Error
from .._memory.backend import Array, Backend, piece_indices, wait_until
from .._memory.bus import host_address
from .._progress import Progress
from .._units import MiB
from .pinned import PinnedMemory
from .ring import Bytes, Piece, Plan, Ring, move_through

HostArray: TypeAlias = np.ndarray[Any, Any]

# For uploads and for downloads. Up to here, waking a ring's threads costs more than it gains.
LARGEST_DIRECT = {True: 16 * MiB, False: 31 * MiB}
_UNSTAGED_PIECE = 2 * MiB  # It stays in the cache between the read and the copy.
_PINNED_STEP = 256 * MiB  # Ctrl-C is heard between steps.


class Readable(Protocol):
    """An array that is not in memory and is read a piece at a time, as one in a file is."""

    @property
    def nbytes(self) -> int: ...

    def runs(self, address: int, most: int) -> Iterator[Iterable[Piece]]:
        """Pieces of at most `most` bytes that fill the memory at `address`. Those of one run go in order."""

    def verify(self) -> None:
        """Called when every piece has been read. Raises if the source was damaged or has changed."""


class Pair(NamedTuple):
    """Two arrays of one shape and dtype, byte order apart. That on the device is contiguous, in either order."""

    on_device: Array
    on_host: HostArray | Readable


def _is_bytewise(on_device: Array, on_host: HostArray | Readable) -> bool:
    """Whether the two hold the same bytes in the same order."""
    if not isinstance(on_host, np.ndarray) or not on_host.dtype.isnative:
        return False
    return on_host.flags.c_contiguous if on_device.flags.c_contiguous else on_host.flags.f_contiguous


def _fill(part: HostArray, staged: Bytes) -> None:
    np.copyto(np.ndarray(part.shape, part.dtype.newbyteorder("="), staged), part)


def _drain(part: HostArray, staged: Bytes) -> None:
    np.copyto(part, np.ndarray(part.shape, part.dtype.newbyteorder("="), staged))


def _runs_of(array: HostArray, address: int, most: int, move: Callable[..., None]) -> Iterator[Iterable[Piece]]:
    # Viewed as bytes, the array splits into equal pieces whatever its shape, and NumPy frees the GIL to copy it
    # whatever its dtype.
    if array.flags.c_contiguous:
        array = array.reshape(-1).view(np.uint8) if array.dtype.isnative else array.reshape(-1)
    for index in piece_indices(array.shape, array.nbytes, most):
        part = array[index]
        yield (Piece(address, part.nbytes, functools.partial(move, part)),)
        address += part.nbytes


class Mover:
    """Every transfer comes after the work on the caller's current stream, and is over when it returns."""

    def __init__(self, backend: Backend, pinned: PinnedMemory) -> None:
        self.backend = backend
        self.rings = {is_upload: Ring(backend, pinned, is_upload) for is_upload in (True, False)}
        self.is_closing = False
        self._bus = backend.bus
        # Buffers are reused, because faulting in fresh pages would cost more than the copy.
        self._spare_buffers: list[Bytes] = []

    def trim(self) -> None:
        for ring in self.rings.values():
            ring.trim()

    def upload(self, pairs: Sequence[Pair], label: str | None = None, share: int = 1) -> None:
        """All on one device, which is current. With a `label`, a long one shows its progress."""
        self._move(pairs, True, label, share)
        for _, source in pairs:
            if not isinstance(source, np.ndarray):
                source.verify()

    def download(self, pairs: Sequence[Pair], share: int = 1) -> None:
        self._move(pairs, False, None, share)

    def _move(self, pairs: Sequence[Pair], is_upload: bool, label: str | None, share: int) -> None:
        pairs = [pair for pair in pairs if pair.on_device.size]
        is_small = sum(pair.on_device.nbytes for pair in pairs) <= LARGEST_DIRECT[is_upload]
        rest = [pair for pair in pairs if not self._move_directly(pair, is_upload, is_small)]
        if not rest:
            return
        plan: Plan = functools.partial(self._runs, rest, _fill if is_upload else _drain)
        if is_small:
            return self._move_unstaged(plan, is_upload)
        total, device = sum(pair.on_device.nbytes for pair in rest), self._bus.device_of(rest[0].on_device)
        self.wait_for(self._bus.stream_fence().passed)
        with Progress(label) as progress:

            def watch(done: int) -> None:
                self._require_open()
                progress.show(done, total)

            self.rings[is_upload].run(plan, total, device, watch, share)

    def _move_unstaged(self, plan: Plan, is_upload: bool) -> None:
        try:
            buffer = self._spare_buffers.pop()
        except IndexError:
            buffer = np.empty(_UNSTAGED_PIECE, np.uint8)
        for run in plan(_UNSTAGED_PIECE):
            for piece in run:
                move_through(self._bus, buffer, piece, is_upload)
        self._spare_buffers[:] = [buffer]

    def wait_for(self, has_passed: Callable[[], bool]) -> None:
        wait_until(lambda: self.is_closing or has_passed(), math.inf)
        self._require_open()

    def _require_open(self) -> None:
        if self.is_closing:
            raise Error("The transfer was abandoned, as the process is ending.")

    def _move_directly(self, pair: Pair, is_upload: bool, is_small: bool) -> bool:
        on_device, on_host = pair
        if not _is_bytewise(on_device, on_host):
            return False
        assert isinstance(on_host, np.ndarray)
        there, here, nbytes = self._bus.address_of(on_device), host_address(on_host), on_host.nbytes
        if not (is_small or self._bus.is_locked(here, nbytes)):
            return False
        target, source = (there, here) if is_upload else (here, there)
        for start in range(0, nbytes, _PINNED_STEP):
            if start:
                self._require_open()
            if not self._bus.copy_now(target + start, source + start, min(nbytes - start, _PINNED_STEP)):
                return False
        return True

    def _runs(self, pairs: list[Pair], move: Callable[..., None], most: int) -> Iterator[Iterable[Piece]]:
        for on_device, on_host in pairs:
            address = self._bus.address_of(on_device)
            if isinstance(on_host, np.ndarray):
                yield from _runs_of(on_host if on_device.flags.c_contiguous else on_host.T, address, most, move)
            else:
                yield from on_host.runs(address, most)
