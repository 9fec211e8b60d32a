"""The wrapper that sends CuPy's failed allocations to the reclaim ladder."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from .._errors import hide_own_frames
from .._library_internals import fits

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation

Allocator = Callable[[int], Any]


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY


class AllocatorHook:
    """`reclaim(attempt, nbytes)` makes room and returns what `attempt` gives, or raises."""

    def __init__(self, reclaim: Callable[[Callable[[], Any], int], Any]) -> None:
        self._reclaim = reclaim
        self._wrapper: Allocator | None = None
        self._wrapped: Allocator | None = None

    def users_allocator(self) -> Allocator | None:
        cuda = sys.modules.get("cupy.cuda")
        current = cuda.get_allocator() if cuda is not None and hasattr(cuda, "get_allocator") else None
        return self._wrapped if current is self._wrapper else current

    def set_enabled(self, enabled: bool) -> None:
        """Wrap whichever allocator is set now, or unwrap it. Neither initialises CUDA nor imports CuPy."""
        cupy = sys.modules.get("cupy")
        if cupy is None or not hasattr(cupy, "get_default_memory_pool") or not fits("CuPy's allocator"):
            return
        current = cupy.cuda.get_allocator()
        if enabled == (current is self._wrapper):
            return
        wrapper = self._wrap(current) if enabled else None
        # CuPy refuses this inside `using_allocator`. The next cell or declaration tries again.
        with contextlib.suppress(ValueError):
            cupy.cuda.set_allocator(wrapper or self._wrapped)
            self._wrapper, self._wrapped = wrapper, current if enabled else None

    def _wrap(self, allocate: Allocator) -> Allocator:
        def attempt(nbytes: int) -> Any:
            try:
                return allocate(nbytes)
            except RuntimeError as error:
                if _is_out_of_memory(error):
                    raise MemoryError(str(error)) from None
                raise

        def allocate_or_reclaim(nbytes: int) -> Any:
            try:
                return allocate(nbytes)
            except Exception as error:
                # The user may have built a newer allocator on top of this one.
                if not _is_out_of_memory(error) or self._wrapper is not allocate_or_reclaim:
                    raise
            try:
                return self._reclaim(lambda: attempt(nbytes), nbytes)
            except BaseException as error:
                hide_own_frames(error)
                raise

        return allocate_or_reclaim
