"""Running a function over a host array in chunks, with upload, compute and download overlapped."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import Error
from .._memory.backend import Array, Layout, layout_of
from .._process import uninterrupted
from .._progress import Progress
from .._units import MiB
from .mover import HostArray, Pair
from .transfers import Copier, Transfer, new_on_host

_CHUNK_BYTES = 256 * MiB
# On the host backend the chunks in flight take RAM in addition to the array.
_HOST_CHUNK_BYTES = 32 * MiB
_PART_OF_FREE_MEMORY = 16  # Six chunks are in flight, and the function needs room too.
_AHEAD = 2
_ABANDON_SECONDS = 5.0


def default_rows(copier: Copier, source: HostArray) -> int:
    backend = copier.backend
    most = _HOST_CHUNK_BYTES if backend.name == "host" else _CHUNK_BYTES
    if source.nbytes > 4 * MiB and (free := backend.state(backend.current_device()).free_bytes) is not None:
        most = min(most, max(free // _PART_OF_FREE_MEMORY, 4 * MiB))
    return max(most * len(source) // max(source.nbytes, 1), 1)


class ChunkedMap:
    """`function` takes a chunk on the device and gives an array that nothing else will write to, or None."""

    def __init__(self, copier: Copier, function: Callable[[Array], Array], source: HostArray, out: Any) -> None:
        self._copier = copier
        self._function = function
        self._source = source
        self._out: HostArray | None = out
        self._uploads: deque[Transfer] = deque()
        self._downloads: deque[Transfer] = deque()

    def run(self, rows: int) -> HostArray | None:
        starts = range(0, max(len(self._source), 1), rows)  # With no rows, one empty chunk tells the result's dtype.
        try:
            with Progress("map_chunks") as progress:
                for start in starts[:_AHEAD]:
                    self._upload(start, rows)
                for number, start in enumerate(starts):
                    chunk = self._uploads[0].result()
                    self._uploads.popleft()
                    # The next upload starts before the function is called, or it would wait for the function's device
                    # work.
                    if number + _AHEAD < len(starts):
                        self._upload(starts[number + _AHEAD], rows)
                    self._download(self._function(chunk), start, len(chunk))
                    while len(self._downloads) > (_AHEAD if number + 1 < len(starts) else 0):
                        self._downloads[0].result()
                        self._downloads.popleft()
                    progress.show(self._source[: start + rows].nbytes, self._source.nbytes)
        finally:
            with uninterrupted(), contextlib.suppress(Exception):  # Nothing should write to `out` after an error.
                for transfer in (*self._uploads, *self._downloads):
                    transfer.result(_ABANDON_SECONDS)
            self._uploads.clear()
            self._downloads.clear()
        return self._out

    def _upload(self, start: int, rows: int) -> None:
        part = self._source[start : start + rows]
        chunk = self._copier.new_on_device(layout_of(part))
        self._uploads.append(self._copier.start([Pair(chunk, part)], True, chunk, share=2))

    def _download(self, result: Array, start: int, rows: int) -> None:
        if result is None and self._out is None:
            return
        if result is None or result.shape[:1] != (rows,):
            given = "None" if result is None else f"the shape {result.shape}"
            raise Error(
                f"The function gave {given} for a chunk of {rows} rows, and must give one row for each. "
                "For a reduction, add to a variable of your own and return None."
            )
        if self._out is None and start == 0:
            self._out = new_on_host(Layout((len(self._source), *result.shape[1:]), result.dtype, "C"))
        out = self._out
        if out is None or (out.shape[1:], layout_of(out).dtype) != (result.shape[1:], result.dtype):
            wanted = "None" if out is None else f"rows of {out.shape[1:]} {out.dtype}"
            raise Error(
                f"The function gave rows of {result.shape[1:]} {result.dtype} at row {start}, where out= or the "
                f"first chunk calls for {wanted}. Make them agree, for instance with .astype()."
            )
        part = np.asarray(out)[start : start + rows]
        self._downloads.append(self._copier.start([Pair(result, part)], False, None, share=2))
