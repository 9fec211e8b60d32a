"""The staging ring: threads copy pieces between ordinary memory and pinned slots while the bus moves others.

One thread copies at a fraction of the bus's rate, and the bus needs pinned memory. So many threads have a
slot each, and the bus serves some while the rest copy.
"""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._errors import Error, OutOfMemory
from .._memory import system
from .._memory.backend import Backend, bytes_at
from .._memory.bus import Bus, host_address
from .._process import THREAD_PREFIX, Flag, uninterrupted
from .._units import KiB, MiB, round_up
from .pinned import PinnedMemory

_WATCH_SECONDS = 0.05

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]


class _Job:
    def __init__(self, work: Callable[[int], None], count: int) -> None:
        self.work: Callable[[int], None] | None = work
        self.errors: list[BaseException] = []
        self.stopped = False
        self.over = Flag()
        self.working = list(range(count))

    def take_part(self, number: int) -> None:
        try:
            assert self.work is not None
            self.work(number)
        except BaseException as error:
            self.errors.append(error)
            self.stopped = True

    def leave(self) -> None:
        if self.working.pop() == 0:
            self.work = None  # An idle thread must keep no array alive.
            self.over.set()


class ThreadGroup:
    """Threads that run one function side by side, and that are all out of it before the caller goes on.

    They are daemons: those of `concurrent.futures` are joined at exit before anything can stop them.
    """

    def __init__(self, name: str) -> None:
        self._name = f"{THREAD_PREFIX}{name}"
        self._calls: list[queue.SimpleQueue[_Job]] = []
        self._job: _Job | None = None

    @property
    def is_stopping(self) -> bool:
        """`work` must look at this often."""
        return self._job is None or self._job.stopped

    def run(self, work: Callable[[int], None], count: int, watch: Callable[[], None]) -> None:
        """Run `work(0)` to `work(count - 1)`, calling `watch` meanwhile. One call at a time."""
        job, called = _Job(work, count), False
        try:
            with uninterrupted():
                while len(self._calls) < count:
                    calls: queue.SimpleQueue[_Job] = queue.SimpleQueue()
                    threading.Thread(None, _serve, self._name, (calls, len(self._calls)), daemon=True).start()
                    self._calls.append(calls)
                self._job, called = job, True
                for calls in self._calls[:count]:
                    calls.put(job)
            while not job.over.wait(_WATCH_SECONDS):
                watch()
        finally:
            job.stopped = True
            with uninterrupted():
                if called:
                    job.over.wait()
                self._job = None
                errors, job.errors = job.errors[:1], []
        if errors:
            raise errors.pop()


def _serve(calls: "queue.SimpleQueue[_Job]", number: int) -> None:
    while True:
        job = calls.get()
        job.take_part(number)
        job.leave()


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
        self._threads = ThreadGroup("upload" if is_upload else "download")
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
                        if self._threads.is_stopping:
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

            self._threads.run(work, threads, lambda: watch(sum(moved)))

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
