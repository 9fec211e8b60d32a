"""The staging ring: threads copy pieces between ordinary memory and pinned slots while the bus moves others.

One thread copies at a fraction of the bus's rate, and the bus needs pinned memory. So each thread has
two slots, and works on one while the other is in flight.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._errors import OutOfMemory
from .._memory import system
from .._memory.backend import Backend, bytes_at
from .._memory.bus import CopyQueue, host_address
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


class Tuning(NamedTuple):
    threads: int
    staging_bytes: int
    slots_per_thread: int


TUNING = Tuning(15, 120 * MiB, 1)
# Passing the GIL and the driver's lock round costs over 100 us a piece, however many threads there are.
_SMALLEST_PIECE = 2 * MiB
_LARGEST_PIECE = 16 * MiB
_PIECE_UNIT = 64 * KiB


class _Slot(NamedTuple):
    memory: Bytes
    address: int
    queue: CopyQueue


class Ring:
    """One direction. Transfers take turns on it."""

    def __init__(self, backend: Backend, pinned: PinnedMemory, is_upload: bool) -> None:
        self.tuning = TUNING
        self._bus = backend.bus
        self._pinned = pinned
        self._is_upload = is_upload
        self._crew = Crew("upload" if is_upload else "download")
        self._turn = threading.Lock()
        self._staging: Bytes | None = None
        self._queues: dict[tuple[int, int], list[CopyQueue]] = {}  # By device and thread.

    def trim(self) -> None:
        self._staging = None

    def run(self, plan: Plan, total: int, device: int, watch: Callable[[int], None], share: int = 1) -> None:
        """Move `total` bytes on 1/`share` of the cores. `watch(bytes moved)` may raise to stop it."""
        tuning = self.tuning
        threads = max(min(tuning.threads, system.cores() // share, total // _SMALLEST_PIECE), 1)
        slots = threads * tuning.slots_per_thread
        size = min(round_up(-(-total // slots), _PIECE_UNIT), tuning.staging_bytes // slots, _LARGEST_PIECE)
        with self._turn:
            staging = self._stage(slots * size, slots * _PIECE_UNIT) if self._bus.needs_staging else None
            size = (size if staging is None else min(size, staging.size // slots)) // _PIECE_UNIT * _PIECE_UNIT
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
                if staging is None:
                    for piece in pieces(number):
                        piece.move(bytes_at(piece.address, piece.nbytes))
                else:
                    own = staging[: slots * size].reshape(threads, -1, size)[number]
                    self._through(self._slots(own, device, number), pieces(number))

            self._crew.run(work, threads, lambda: watch(sum(moved)))

    def _stage(self, wanted: int, least: int) -> Bytes:
        """As much pinned memory as there is room for, up to `wanted`; failing that, pageable memory."""
        staging = self._staging
        size = min(2 * wanted, self.tuning.staging_bytes)  # Few transfers should have to pin more.
        while (staging is None or staging.size < min(size, wanted)) and size >= least:
            try:
                staging = self._staging = self._pinned.allocate(size, insist=False)
            except OutOfMemory:
                size //= 2
        return np.empty(wanted, np.uint8) if staging is None or staging.size < least else staging

    def _slots(self, memory: Bytes, device: int, number: int) -> list[_Slot]:
        self._bus.work_aside(device)
        queues = self._queues.setdefault((device, number), [])
        queues += [self._bus.new_queue() for _ in range(len(memory) - len(queues))]
        return [_Slot(row, host_address(row), queue) for row, queue in zip(memory, queues, strict=False)]

    def _through(self, slots: list[_Slot], pieces: Iterator[Piece]) -> None:
        try:
            (_upload if self._is_upload else _download)(slots, pieces)
        finally:
            for slot in slots:
                slot.queue.wait()


def _upload(slots: list[_Slot], pieces: Iterator[Piece]) -> None:
    for count, piece in enumerate(pieces):
        slot = slots[count % len(slots)]
        if count >= len(slots):
            slot.queue.wait()
        piece.move(slot.memory[: piece.nbytes])
        slot.queue.copy(piece.address, slot.address, piece.nbytes)


def _download(slots: list[_Slot], pieces: Iterator[Piece]) -> None:
    in_flight: deque[tuple[_Slot, Piece]] = deque()

    def take_oldest() -> None:
        slot, piece = in_flight.popleft()
        slot.queue.wait()
        piece.move(slot.memory[: piece.nbytes])

    for count, piece in enumerate(pieces):
        slot = slots[count % len(slots)]
        slot.queue.copy(slot.address, piece.address, piece.nbytes)
        in_flight.append((slot, piece))
        if len(in_flight) == len(slots):
            take_oldest()
    while in_flight:
        take_oldest()
