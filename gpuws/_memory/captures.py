"""Knowing when a CUDA graph is being captured, which any context-wide event or wait would spoil.

The driver answers that only for a given stream, and a thread knows only its own current stream. So the
methods by which CuPy and PyTorch begin and end a capture are wrapped, and every thread can tell.
"""

import functools
import sys
import threading
import weakref
from typing import Any

from .._library_internals import fits
from .._process import THREAD_PREFIX, once, renew_at_fork

# A module, its class, and the methods that begin and end a capture.
_CAPTURERS = {
    "CuPy's graph captures": ("cupy.cuda.stream", "_BaseStream", "begin_capture", "end_capture"),
    "PyTorch's graph captures": ("torch.cuda.graphs", "CUDAGraph", "capture_begin", "capture_end"),
}


def capturing_stream() -> Any:
    """This thread's current stream, of CuPy or PyTorch, if it is capturing."""
    if cupy := sys.modules.get("cupy"):
        stream = cupy.cuda.get_current_stream()
        if stream.ptr and stream.is_capturing():
            return stream
    torch_cuda = sys.modules.get("torch.cuda")
    if torch_cuda and torch_cuda.is_initialized() and torch_cuda.is_current_stream_capturing():
        return torch_cuda.current_stream()
    return None


class Captures:
    """No capture begins while `lock` is held."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.under_way: dict[int, weakref.ref[Any]] = {}  # The streams and graphs that are capturing, by id.
        self.has_seen_any = False
        self._followed: set[type] = set()
        renew_at_fork(self, "lock")

    def _unfollowed(self) -> list[tuple[type, str, str]]:
        unfollowed = []
        for key, (module, name, begin, end) in _CAPTURERS.items():
            kind = getattr(sys.modules.get(module), name, None)
            if kind is not None and kind not in self._followed and fits(key):
                unfollowed.append((kind, begin, end))
        return unfollowed

    def follow_libraries(self) -> None:
        for capturer in self._unfollowed():
            self.follow(*capturer)

    def follow(self, kind: type, begin_name: str, end_name: str) -> None:
        begin, end, under_way = getattr(kind, begin_name), getattr(kind, end_name), self.under_way

        @functools.wraps(begin)
        def noted_begin(capturer: Any, *arguments: Any, **options: Any) -> Any:
            key = id(capturer)
            with self.lock:
                result = begin(capturer, *arguments, **options)
                under_way[key] = weakref.ref(capturer, lambda _: under_way.pop(key, None))
                self.has_seen_any = True
            return result

        @functools.wraps(end)
        def noted_end(capturer: Any, *arguments: Any, **options: Any) -> Any:
            try:
                return end(capturer, *arguments, **options)
            finally:
                under_way.pop(id(capturer), None)

        self._followed.add(kind)
        setattr(kind, end_name, noted_end)
        setattr(kind, begin_name, noted_begin)

    def may_be_under_way(self) -> bool:
        """On any thread. The answer holds for as long as the caller holds `lock`."""
        is_own_thread = threading.current_thread().name.startswith(THREAD_PREFIX)
        if is_own_thread and not all(map(fits, _CAPTURERS)):
            return True  # This release's captures cannot be followed.
        if self._unfollowed():
            if is_own_thread:
                return True  # The library was imported in this cell, and may have begun a capture unseen.
            if capturing_stream() is not None:
                return True
            self.follow_libraries()
        return bool(self.under_way) or capturing_stream() is not None


def of_process() -> Captures:
    return once("captures", Captures)
