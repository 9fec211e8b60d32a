"""Writing a large file at the disk's own rate: past the page cache, with several writes under way at once."""

import collections
import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Protocol

import numpy as np

from .._memory import system
from .._memory.backend import Array
from .._process import THREAD_PREFIX
from .._units import MiB
from .mover import HostArray

_SMALLEST_DIRECT = 64 * MiB  # A smaller file is synced quickly anyway, and is worth having in the cache.
_BUFFER_BYTES = 16 * MiB
_WRITES_AT_ONCE = 8
_BUFFERS = 16  # Writes tend to end together, so as many again must be ready to start.


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> object: ...


Fetch = Callable[[Array, HostArray], object]  # Copies an array, on the device or not, to the host.


def write_bytes(sink: Sink, source: Array, fetch: Fetch, on_written: Callable[[memoryview], None]) -> None:
    """Write a 1-D array of bytes. `on_written` sees each piece, in order."""
    if isinstance(sink, _DirectWriter):
        sink.write_fetched(source, fetch, on_written)
        return
    staging = np.empty(min(source.nbytes, _BUFFER_BYTES), np.uint8)
    for start in range(0, source.nbytes, _BUFFER_BYTES):
        piece = source[start : start + _BUFFER_BYTES]
        fetch(piece, staged := staging[: piece.nbytes])
        sink.write(staged.data)
        on_written(staged.data)


def _write_all(descriptor: int, buffer: memoryview, offset: int) -> memoryview:
    """Returns the buffer, which may then be filled again."""
    written = 0
    while written < len(buffer):
        written += os.pwrite(descriptor, buffer[written:], offset + written)
    return buffer


def _new_buffer() -> memoryview:
    return memoryview(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE))


def _set_direct(descriptor: int, is_direct: bool) -> None:
    import fcntl  # Windows has none.

    direct = getattr(os, "O_DIRECT", 0)
    with contextlib.suppress(OSError):  # Some file systems do not offer it, and then the cache is used.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, direct if is_direct else 0)


class _DirectWriter:
    """Direct writes must be whole pages from aligned memory, so the data is gathered in mapped buffers."""

    def __init__(self, descriptor: int, threads: ThreadPoolExecutor, nbytes: int) -> None:
        self._descriptor = descriptor
        self._threads = threads
        # Each gives a buffer: at first a new one, whose pages would take this thread longer to fault in than to fill.
        count = min(nbytes // _BUFFER_BYTES + 1, _BUFFERS)
        self._under_way = collections.deque(threads.submit(_new_buffer) for _ in range(count))
        self._buffer = self._under_way.popleft().result()
        self._filled = 0
        self._offset = 0

    def write(self, data: bytes | memoryview, /) -> None:
        self.write_fetched(np.frombuffer(data, np.uint8), lambda piece, out: np.copyto(out, piece), lambda piece: None)

    def write_fetched(self, rest: Array, fetch: Fetch, on_written: Callable[[memoryview], None]) -> None:
        """Straight into the buffers. With one more copy, this thread would be slower than a fast disk."""
        while count := min(rest.nbytes, _BUFFER_BYTES - self._filled):
            room = self._buffer[self._filled : self._filled + count]
            fetch(rest[:count], np.frombuffer(room, np.uint8))
            on_written(room)
            rest, self._filled = rest[count:], self._filled + count
            if self._filled == _BUFFER_BYTES:
                self._send()

    def _send(self) -> None:
        self._under_way.append(self._threads.submit(_write_all, self._descriptor, self._buffer, self._offset))
        self._offset, self._filled = self._offset + _BUFFER_BYTES, 0
        self._buffer = self._under_way.popleft().result()

    def finish(self) -> None:
        for written in self._under_way:
            written.result()
        _set_direct(self._descriptor, False)
        _write_all(self._descriptor, self._buffer[: self._filled], self._offset)


@contextlib.contextmanager
def fast_writes(file: IO[bytes], nbytes: int) -> Iterator[Sink]:
    """Something through which to write all of an empty file, which will have at least `nbytes`."""
    if nbytes < _SMALLEST_DIRECT or sys.platform != "linux":
        yield file
        return
    # Writes that lengthen a file go one at a time. `posix_fallocate` would write zeros where this call only fails.
    system.libc().fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(nbytes))
    _set_direct(file.fileno(), True)
    with ThreadPoolExecutor(_WRITES_AT_ONCE, f"{THREAD_PREFIX}writer") as threads:
        writer = _DirectWriter(file.fileno(), threads, nbytes)
        yield writer
        writer.finish()
