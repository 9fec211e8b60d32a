"""The staging ring: threads copy pieces between ordinary memory and pinned slots while the bus moves others.

One thread copies at a fraction of the bus's rate, and the bus needs pinned memory. So many threads have a
slot each, and the bus serves some while the rest copy.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._errors import Error, OutOfMemory
from .._memory import system
from .._memory.backend import Backend, bytes_at
from .._memory.bus import Bus, host_address
from .._units import KiB, MiB, round_up
from .crew import Crew
from .pinned import PinnedMemory

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]


class Piece(NamedTuple):
    address: int  # On the device.
    nbytes: int
    move: Callable[[Bytes], object]  # For an upload it fills these bytes; for a download it takes them.


# Given the size of the largest piece, it yields runs. One thread takes each run, in order.
Plan: TypeAlias = Callable[[int], Iterator[Iterable[Piece]]]

_MOST_THREADS = 16
_STAGING_BYTES = 120 * MiB
# Passing the GIL and the driver's lock round costs 70 us or more a piece, however many threads there are.
_SMALLEST_PIECE = 2 * MiB
_LARGEST_PIECE = 8 * MiB  # Larger ones leave threads idle for longer at the end of a transfer.
_PIECE_UNIT = 64 * KiB


def move_through(bus: Bus, slot: Bytes, piece: Piece, is_upload: bool) -> None:
    staged = slot[: piece.nbytes]
    ends = piece.address, host_address(staged)
    if is_upload:
        piece.move(staged)
    if not bus.copy_now(*(ends if is_upload else ends[::-1]), piece.nbytes):
        raise Error("The CUDA driver refused the copy. Check that the array's memory has not been freed.")
    if not is_upload:
        piece.move(staged)


def _even_size(total: int, threads: int, most: int) -> int:
    """At most `most`, and such that no thread is left with a last piece while the others stand idle."""
    rounds = -(-total // (threads * (most // _PIECE_UNIT * _PIECE_UNIT)))
    return round_up(-(-total // (threads * rounds)), _PIECE_UNIT)


class Ring:
    """One direction. Transfers take turns on it."""

    def __init__(self, backend: Backend, pinned: PinnedMemory, is_upload: bool) -> None:
        self._bus = backend.bus
        self._pinned = pinned
        self._is_upload = is_upload
        self._crew = Crew("upload" if is_upload else "download")
        self._turn = threading.Lock()
        self._staging: Bytes | None = None

    def trim(self) -> None:
        self._staging = None

    def run(self, plan: Plan, total: int, device: int, watch: Callable[[int], None], share: int = 1) -> None:
        """Move `total` bytes on 1/`share` of the cores. `watch(bytes moved)` may raise to stop it."""
        threads = max(min(_MOST_THREADS, system.cores() // share, total // _SMALLEST_PIECE), 1)
        size = _even_size(total, threads, min(_STAGING_BYTES // threads, _LARGEST_PIECE))
        with self._turn:
            staging = self._stage(threads * size, threads * _PIECE_UNIT) if self._bus.needs_staging else None
            if staging is not None and staging.size < threads * size:
                size = _even_size(total, threads, staging.size // threads)
            runs, taking, moved = plan(size), threading.Lock(), [0] * threads

            def pieces(number: int) -> Iterator[Piece]:
                while True:
                    with taking:
                        run = next(runs, None)
                    if run is None:
                        return
                    for piece in run:
                        if self._crew.is_stopping:
                            return
                        yield piece
                        moved[number] += piece.nbytes

            def work(number: int) -> None:
                self._bus.work_aside(device)
                for piece in pieces(number):
                    if staging is None:
                        piece.move(bytes_at(piece.address, piece.nbytes))
                    else:
                        move_through(self._bus, staging[number * size :][:size], piece, self._is_upload)

            self._crew.run(work, threads, lambda: watch(sum(moved)))

    def _stage(self, wanted: int, least: int) -> Bytes:
        """As much pinned memory as there is room for, up to `wanted`; failing that, pageable memory."""
        staging = self._staging
        # Pinning is slow, so pin twice what is needed, and later transfers will seldom have to pin more.
        size = min(2 * wanted, _STAGING_BYTES)
        while (staging is None or staging.size < min(size, wanted)) and size >= least:
            try:
                staging = self._staging = self._pinned.allocate(size, insist=False)
            except OutOfMemory:
                size //= 2
        return np.empty(wanted, np.uint8) if staging is None or staging.size < least else staging
